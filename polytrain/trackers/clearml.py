"""Reports a run to ClearML."""

import math
import os
import signal
import sys
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from polytrain.errors import PolytrainError, printable
from polytrain.metrics import Matrix
from polytrain.runs.record import plain
from polytrain.state import RunState
from polytrain.trackers.base import Tracker
from polytrain.utils.signals import SIGNALS

# ClearML patches each of these unless it is named. Detecting the repository calls its update server, offline too.
_NOT_PATCHED = (
    "detect_repository", "catboost", "fastai", "gradio", "hydra", "joblib", "lightgbm", "matplotlib", "megengine",
    "pytorch", "scikit", "tensorboard", "tensorflow", "tfdefines", "xgboost",
)  # fmt: skip


class ClearML(Tracker):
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
        if find_spec("clearml") is None:
            raise PolytrainError(
                'ClearML is not installed. Run `pip install ".[clearml]"` in polytrain\'s folder.'
            )
        self.project, self.name, self.checkpoints = project, name, checkpoints

    def start(self, state: RunState) -> None:
        from clearml import Task

        self._state, self._owns_task = state, Task.current_task() is None
        self.task = Task.current_task() or self._new_task(self.name or (state.out.name if state.out else "run"))
        self.task.set_configuration_object("polytrain", config_dict=plain(state.config))
        self._logger = self.task.get_logger()
        if self._owns_task:
            for line in state.history:
                self.log_scalars(line)

    def _new_task(self, name: str) -> Any:
        from clearml import Task

        # It would reseed Python, NumPy and both frameworks, and on SIGTERM close the task before the run is saved.
        Task.set_random_seed(None)
        handlers = {number: signal.getsignal(number) for number in SIGNALS}
        task = Task.init(
            project_name=self.project,
            task_name=printable(name),
            reuse_last_task_id=False,
            auto_connect_arg_parser=False,
            auto_connect_frameworks=dict.fromkeys(_NOT_PATCHED, False),
            auto_resource_monitoring=False,
            auto_connect_streams=False,
        )
        for number, handler in handlers.items():
            if handler not in (None, signal.SIG_DFL, signal.getsignal(number)):
                signal.signal(number, handler)
        return task

    def log_scalars(self, line: Mapping[str, float]) -> None:
        for key, value in line.items():
            if key != "step" and math.isfinite(value):
                # `val/iou/road` is the series `val/road` of the plot `iou`.
                first, *rest = printable(key).split("/", 2)
                title, series = (rest[0], "/".join([first, *rest[1:]])) if rest else (first, first)
                self._logger.report_scalar(title, series, value, int(line["step"]))

    def log_image(self, step: int, name: str, image: np.ndarray) -> None:
        self._logger.report_image(printable(name), printable(name), step, image=image)

    def log_matrix(self, step: int, name: str, matrix: Matrix) -> None:
        name, labels = printable(name), [printable(str(label)) for label in matrix.labels]
        self._logger.report_confusion_matrix(
            name, name, matrix.counts, step, "predicted", "true", labels, labels, yaxis_reversed=True
        )

    def log_checkpoint(self, step: int, location: str) -> None:
        if self.checkpoints:
            # One on an object store is linked. A local one is sent before the next save can delete it.
            artifact = Path(location) if os.path.lexists(location) else location
            self.task.upload_artifact("checkpoint", artifact, metadata={"step": step}, wait_on_upload=True)

    def close(self) -> None:
        if not self._owns_task:
            self.task.flush()
            return
        # Closing marks a task as completed, and ClearML ends a process whose open task changes its status.
        self.task.close()
        if self._state.status == "failed":
            self.task.mark_failed(status_message=printable(str(sys.exception() or "")), force=True)
        elif self._state.status not in ("finished", "stopped"):
            self.task.mark_stopped(force=True)
