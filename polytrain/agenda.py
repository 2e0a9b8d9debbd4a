"""Decides what is due after a step, and gives every replica the same answer."""

import time
from typing import Any

from polytrain.durations import Duration, Interval
from polytrain.protocols import Strategy
from polytrain.state import RunState

# Processes compare their requests about this often, so that a signal is answered soon however rare the logs are.
_VOTE_SECONDS = 1.0
# The values of steps that were not read pile up on the device.
_MOST_UNREAD_STEPS = 1000


class Agenda:
    """What is due is a dict, with any of the keys read, log, evaluate, save, stop, interrupt and finish."""

    def __init__(
        self,
        strategy: Strategy,
        state: RunState,
        *,
        steps: int | None,
        epochs: int | None,
        log_every: Duration,
        eval_every: Duration | None,
    ) -> None:
        self._strategy, self._state = strategy, state
        self._steps, self._epochs = steps, epochs
        self._intervals: dict[str, Interval] = {}
        self.add("log", log_every, "log_every")
        if eval_every is not None:
            self.add("evaluate", eval_every, "eval_every")
        self._next_vote = 0
        self._last_vote = (state.step, time.monotonic())

    def add(self, duty: str, every: Duration, option: str) -> None:
        self._intervals[duty] = Interval(every, self._state.steps_per_epoch, option)

    def last_step(self) -> int | None:
        state, ends = self._state, [] if self._steps is None else [self._steps]
        if self._epochs is not None and state.steps_per_epoch is not None:
            ends.append(state.step + (self._epochs - state.epoch) * state.steps_per_epoch - state.position)
        return max(min(ends), state.step) if ends else None

    def at_start(self) -> dict[str, Any]:
        due = self.agree({"finish": True} if self._is_finished() else {})
        if self._state.evaluated_step == self._state.step:
            due.pop("evaluate", None)
        due.pop("log", None)
        return due

    def after_step(self, was_read: bool) -> dict[str, Any]:
        state = self._state
        due: dict[str, Any] = {}
        for name, interval in self._intervals.items():
            if interval.is_due(state.step, state.epoch, state.position):
                due[name] = True
        if was_read or state.step % _MOST_UNREAD_STEPS == 0:
            due["read"] = True
        if self._is_finished():
            due["finish"] = True
        must_vote = state.requests if self._strategy.processes == 1 else state.step >= self._next_vote
        return self.agree(due) if due or must_vote else due

    def agree(self, due: dict[str, Any]) -> dict[str, Any]:
        """`due`, with what any replica has requested. All processes call this at the same steps."""
        state = self._state
        # Taken one by one, as a signal handler may add a request at any moment.
        own = {name: state.requests.pop(name) for name in list(state.requests)}
        votes = self._strategy.gather((own, self._steps_until_next_vote()))
        self._next_vote = state.step + votes[0][1]
        for requests, _ in reversed(votes):
            due |= requests
        if "stop" in due or "finish" in due:
            state.is_closing_evaluation |= "evaluate" not in due
            due |= {"evaluate": True, "log": True}
        state.should_stop = "stop" in due or "finish" in due or "interrupt" in due
        return due

    def _is_finished(self) -> bool:
        return (self._steps is not None and self._state.step >= self._steps) or (
            self._epochs is not None and self._state.epoch >= self._epochs
        )

    def _steps_until_next_vote(self) -> int:
        (step, then), now = self._last_vote, time.monotonic()
        if self._state.step <= step:
            return max(1, self._next_vote - self._state.step)
        self._last_vote = (self._state.step, now)
        return max(1, int(_VOTE_SECONDS * (self._state.step - step) / max(now - then, 1e-6)))
