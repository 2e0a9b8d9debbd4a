"""Reports a run to ClearML."""

import math
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from polytrain.errors import PolytrainError
from polytrain.metrics import Matrix
from polytrain.protocols import Tracker
from polytrain.runs.record import plain
from polytrain.state import RunState

# ClearML patches each of these unless it is named. Detecting the repository calls its update server, offline too.
_NOT_PATCHED = (
    "detect_repository", "catboost", "fastai", "gradio", "hydra", "joblib", "lightgbm", "matplotlib", "megengine",
    "pytorch", "scikit", "tensorboard", "tensorflow", "tfdefines", "xgboost",
)  # fmt: skip


class ClearML(Tracker):
    """Scalars, pictures, labelled confusion matrices, the configuration and, with `checkpoints`, the latest one.

    It reports to the current task if there is one, and else makes its own.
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

        self._owns_task = Task.current_task() is None
        self.task = Task.current_task() or Task.init(
            project_name=self.project,
            task_name=self.name or (state.out.name if state.out else "run"),
            reuse_last_task_id=False,
            auto_connect_arg_parser=False,
            auto_connect_frameworks=dict.fromkeys(_NOT_PATCHED, False),
            auto_resource_monitoring=False,
            auto_connect_streams=False,
        )
        self.task.set_configuration_object("polytrain", config_dict=plain(state.config))
        self._logger = self.task.get_logger()
        if self._owns_task:
            for line in state.history:
                self.log_scalars(line)

    def log_scalars(self, line: Mapping[str, float]) -> None:
        for key, value in line.items():
            if key != "step" and math.isfinite(value):
                # `val/iou/road` is the series `val/road` of the plot `iou`.
                first, *rest = key.split("/", 2)
                title, series = (rest[0], "/".join([first, *rest[1:]])) if rest else (key, key)
                self._logger.report_scalar(title, series, value, int(line["step"]))

    def log_image(self, step: int, name: str, image: np.ndarray) -> None:
        self._logger.report_image(name, name, step, image=image)

    def log_matrix(self, step: int, name: str, matrix: Matrix) -> None:
        labels = list(matrix.labels)
        self._logger.report_confusion_matrix(
            name, name, matrix.counts, step, "predicted", "true", labels, labels, yaxis_reversed=True
        )

    def log_checkpoint(self, step: int, location: str) -> None:
        if self.checkpoints:
            # One on an object store is linked. A local one is sent before the next save can delete it.
            artifact = location if "://" in location else Path(location)
            self.task.upload_artifact("checkpoint", artifact, metadata={"step": step}, wait_on_upload=True)

    def close(self) -> None:
        if self._owns_task:
            self.task.close()
        else:
            self.task.flush()
