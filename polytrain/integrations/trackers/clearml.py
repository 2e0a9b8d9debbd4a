"""Reports a run to ClearML."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from polytrain.errors import printable, without_credentials
from polytrain.integrations.trackers.relay import ServiceTracker
from polytrain.metrics.figures import Matrix
from polytrain.state import RunState
from polytrain.storage.values import plain

if TYPE_CHECKING:
    from clearml import Task

# ClearML patches each of these unless it is named. Detecting the repository calls its update server, offline too.
_NOT_PATCHED = (
    "detect_repository", "catboost", "fastai", "gradio", "hydra", "joblib", "lightgbm", "matplotlib", "megengine",
    "pytorch", "scikit", "tensorboard", "tensorflow", "tfdefines", "xgboost",
)  # fmt: skip


class ClearML(ServiceTracker):
    """Reports a run's scalars, pictures, confusion matrices and configuration to ClearML. It needs the extra
    `clearml`.

    It reports to ClearML's current task if there is one. Otherwise it makes a task, and marks that as
    completed, failed or stopped when the run ends.

    Args:
        project: The project in which the task is made.
        name: The task's name. By default it is that of the run's folder.
        checkpoints: Whether the latest checkpoint is attached to the task. A local one is uploaded, and one on
            an object store is linked.
    """

    def __init__(
        self, project: str = "polytrain", name: str | None = None, *, checkpoints: bool = True
    ) -> None:
        super().__init__("clearml", name)
        self.project, self.checkpoints = project, checkpoints
        self._is_open = False

    def start(self, state: RunState) -> None:
        from clearml import Task
        from clearml.backend_api import Session

        self._state, self._server = state, None if Task.is_offline() else Session.get_api_server_host()
        if not self._is_open:
            self._owns_task = Task.current_task() is None
            self.task = Task.current_task() or self._new_task(self._run_name(state) or "run")
            self._is_open = True
        # ClearML adds this to the iterations of a task that goes on, but a resumed run counts on by itself.
        self._offset = self.task.get_initial_iteration() if state.step or not Task.running_locally() else 0
        self.task.set_configuration_object("polytrain", config_dict=plain(state.config))
        self._logger = self.task.get_logger()
        if self._owns_task:
            for line in state.history:
                self.log_scalars(line)

    def _new_task(self, name: str) -> "Task":
        from clearml import Task

        # It would reseed Python, NumPy and both frameworks.
        Task.set_random_seed(None)
        # Its reporter would be forked in the middle of training, and take ten seconds to close.
        Task._report_subprocess_enabled = False
        return Task.init(
            project_name=self.project,
            task_name=name,
            reuse_last_task_id=False,
            auto_connect_arg_parser=False,
            auto_connect_frameworks=dict.fromkeys(_NOT_PATCHED, False),
            auto_resource_monitoring=False,
            auto_connect_streams=False,
        )

    def log_scalars(self, line: Mapping[str, float]) -> None:
        for key, value in line.items():
            if key != "step" and math.isfinite(value):
                # `val/iou/road` is the series `val/road` of the plot `iou`.
                first, *rest = printable(key).split("/", 2)
                title, series = (rest[0], "/".join([first, *rest[1:]])) if rest else (first, first)
                self._logger.report_scalar(title, series, value, int(line["step"]) - self._offset)

    def log_image(self, step: int, name: str, image: np.ndarray) -> None:
        self._logger.report_image(printable(name), printable(name), step - self._offset, image=image)

    def log_matrix(self, step: int, name: str, matrix: Matrix) -> None:
        name, labels = printable(name), [printable(str(label)) for label in matrix.labels]
        iteration = step - self._offset
        self._logger.report_confusion_matrix(
            name, name, matrix.counts, iteration, "predicted", "true", labels, labels, yaxis_reversed=True
        )

    def log_checkpoint(self, step: int, location: str) -> None:
        if self.checkpoints:
            # One on an object store is linked.
            artifact = Path(location) if os.path.lexists(location) else without_credentials(location)
            self.task.upload_artifact("checkpoint", artifact, metadata={"step": step}, wait_on_upload=True)

    def close(self) -> None:
        if not self._is_open:
            return
        self._is_open = False
        if not self._owns_task:
            self.task.flush()
            return
        # Closing marks a task as completed, and ClearML ends a process whose open task changes its status.
        self.task.close()
        if self._state.status == "failed":
            self.task.mark_failed(status_message=printable(self._state.error or ""), force=True)
        elif self._state.status not in ("finished", "stopped"):
            self.task.mark_stopped(force=True)
