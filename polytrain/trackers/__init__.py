"""Where a run's numbers and pictures go. Pass more of them as `Trainer(hooks=[...])`."""

from collections.abc import Sequence

from polytrain.protocols import Tracker
from polytrain.state import RunState
from polytrain.trackers.clearml import ClearML
from polytrain.trackers.files import CSV, JSONL, TextLog
from polytrain.trackers.mlperf import MLPerf
from polytrain.trackers.plots import Pictures
from polytrain.trackers.progress import progress_display
from polytrain.trackers.tensorboard import TensorBoard

__all__ = ["CSV", "JSONL", "ClearML", "MLPerf", "TensorBoard", "Tracker"]


def for_run(given: Sequence[Tracker], state: RunState, progress: bool) -> list[Tracker]:
    """The given trackers, and those that every run with a folder has."""
    standard = [JSONL(), TensorBoard(), TextLog(), Pictures()] if state.out is not None else []
    # One that was given without a path of its own would write the same file.
    replaced = {type(tracker) for tracker in given if getattr(tracker, "path", None) is None}
    trackers = [*(tracker for tracker in standard if type(tracker) not in replaced), *given]
    return [*trackers, progress_display()] if progress else trackers
