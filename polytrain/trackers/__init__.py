"""Trackers, which receive a run's numbers and pictures. Pass them to the Trainer in `hooks`.

A run with `out` always has `JSONL` and `TensorBoard`.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from polytrain.state import RunState
from polytrain.trackers.base import Tracker
from polytrain.trackers.files import CSV, JSONL, FileTracker, TextLog, require_log_or_nothing
from polytrain.trackers.mlperf import MLPerf
from polytrain.trackers.plots import Pictures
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


def for_run(given: Sequence[Tracker], state: RunState, progress: bool) -> list[Tracker]:
    """The given trackers, and those that every run with a folder has."""
    for tracker in given:
        if isinstance(tracker, FileTracker) and tracker.path is not None and tracker.first_bytes is not None:
            require_log_or_nothing(tracker.path, tracker.first_bytes, tracker)
    standard = [JSONL(), TensorBoard(), TextLog(), Pictures()] if state.out is not None else []
    # One that was given without a path of its own would write the same file.
    replaced = {type(tracker) for tracker in given if getattr(tracker, "path", None) is None}
    trackers = [*(tracker for tracker in standard if type(tracker) not in replaced), *given]
    return [*trackers, progress_display()] if progress else trackers
