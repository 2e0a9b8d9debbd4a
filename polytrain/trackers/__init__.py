"""Trackers, which receive a run's numbers and pictures. Pass them to the Trainer in `hooks`.

A run with `out` always has `JSONL`, and `TensorBoard` if its package is installed.
"""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING

from polytrain.state import RunState
from polytrain.trackers.base import Tracker
from polytrain.trackers.files import CSV, JSONL, FileTracker, TextLog, require_log_or_nothing
from polytrain.trackers.mlperf import MLPerf
from polytrain.trackers.plots import PictureFiles
from polytrain.trackers.progress import progress_display
from polytrain.trackers.tensorboard import TensorBoard
from polytrain.utils.lazy import names_of

if TYPE_CHECKING:
    from polytrain.integrations.trackers.clearml import ClearML
    from polytrain.integrations.trackers.mlflow import MLflow
    from polytrain.integrations.trackers.wandb import WandB

__all__ = ["CSV", "JSONL", "ClearML", "MLPerf", "MLflow", "TensorBoard", "Tracker", "WandB"]
__getattr__ = names_of(
    "polytrain.integrations.trackers", (), {"ClearML": "clearml", "MLflow": "mlflow", "WandB": "wandb"}
)


def with_defaults(given: Sequence[Tracker], state: RunState) -> list[Tracker]:
    """The given trackers, and those that every run with a folder has."""
    for tracker in given:
        if isinstance(tracker, FileTracker) and tracker.path is not None and tracker.first_bytes is not None:
            require_log_or_nothing(tracker.path, tracker.first_bytes, tracker)
    defaults: list[type[Tracker]] = []
    if state.folder is not None:
        defaults += [JSONL, TextLog]
        defaults += [
            kind
            for kind, package in ((TensorBoard, "tensorboard"), (PictureFiles, "PIL"))
            if find_spec(package)
        ]
    # One that was given without a path of its own would write the same file.
    replaced = {type(tracker) for tracker in given if isinstance(tracker, FileTracker) and tracker.path is None}
    added = [kind() for kind in defaults if kind not in replaced]
    return [*added, *given, *([progress_display()] if state.trainer.progress else [])]
