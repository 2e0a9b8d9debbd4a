"""The metrics of an evaluation that are computed while training goes on."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from polytrain.distributed.replicas import on_chief
from polytrain.errors import RunFailed
from polytrain.evaluation import flat_values
from polytrain.state import RunState


class Arrival(NamedTuple):
    step: int
    epoch: int
    earlier: dict[str, float]
    """The run's metrics as they stood at that step."""
    values: dict[str, Any]


class LateScores:
    """One evaluation at a time, on the chief. All processes make the same calls."""

    def __init__(self, state: RunState) -> None:
        self._state = state
        self.step: int | None = None
        """The step whose scores are awaited."""

    def start(self, jobs: Mapping[str, Callable[[], Any]]) -> None:
        from polytrain.background import in_thread

        state = self._state
        self.step, self._epoch, self._earlier = state.step, state.epoch, dict(state.metrics)
        if state.is_chief:
            self._future = in_thread(lambda: flat_values("", {key: job() for key, job in jobs.items()}))

    def collect(self, wait: bool) -> Arrival | None:
        assert self.step is not None
        values = on_chief(self._state.trainer.strategy, lambda: self._result(wait))
        if values is None:
            return None
        step, self.step = self.step, None
        return Arrival(step, self._epoch, self._earlier, values)

    def _result(self, wait: bool) -> dict[str, Any] | None:
        if not wait and not self._future.done():
            return None
        if error := self._future.exception():
            raise RunFailed(
                f"The scorer of step {self.step} failed in the background: {error}\nResume the run, with background "
                "scoring off to see the whole error."
            ) from error
        return self._future.result()
