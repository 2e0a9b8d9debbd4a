"""The metrics of an evaluation that are computed while training goes on."""

from typing import Any, NamedTuple

import numpy as np

from polytrain.distributed.replicas import on_chief
from polytrain.errors import RunFailed
from polytrain.evaluation.scoring import Deferred, computed
from polytrain.state import RunState
from polytrain.utils.background import in_thread


class Evaluated(NamedTuple):
    """The run as it stood at an evaluation."""

    step: int
    epoch: int
    phase: str | None
    metrics: dict[str, float]
    weights: dict[str, np.ndarray]
    """With these, a resumed run can get scores that a signal did not wait for."""


Arrival = tuple[Evaluated, dict[str, Any]]


class AsyncMetrics:
    """One evaluation at a time, on the chief. All processes make the same calls."""

    def __init__(self, state: RunState) -> None:
        self._state = state
        self._awaited: Evaluated | None = None

    @property
    def step(self) -> int | None:
        """The step whose scores are awaited."""
        return None if self._awaited is None else self._awaited.step

    def start(self, jobs: Deferred, evaluated: Evaluated) -> None:
        self._awaited = evaluated
        if self._state.is_chief:
            self._future = in_thread(lambda: computed(jobs))

    def collect(self, wait: bool) -> Arrival | None:
        if wait:
            self._state.cancellation.wait_for(self._future if self._state.is_chief else None)
        values = on_chief(self._state.strategy, self._result)
        return None if values is None else (self.abandon(), values)

    def abandon(self) -> Evaluated:
        awaited, self._awaited = self._awaited, None
        assert awaited is not None
        return awaited

    def _result(self) -> dict[str, Any] | None:
        if not self._future.done():
            return None
        if error := self._future.exception():
            raise RunFailed(
                f"The scorer of step {self.step} failed in the background: {error} Resume the run, with background "
                "scoring off to see the whole error."
            ) from error
        return self._future.result()
