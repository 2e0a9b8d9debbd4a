"""Decides what is due after a step, and gives every replica the same answer."""

import time

from polytrain.hooks.base import FitOptions
from polytrain.state import Due, RunState
from polytrain.utils.durations import Duration, Interval, to_seconds

# Processes compare their requests about this often, so that a signal is answered soon however rare the logs are.
_VOTE_SECONDS = 1.0
# The values of steps that were not read pile up on the device.
_MOST_UNREAD_STEPS = 1000
_NOTHING = Due()


class Triggers:
    def __init__(
        self,
        state: RunState,
        options: FitOptions,
        eval_every: Duration | None,
        checkpoint_every: Duration | None,
    ) -> None:
        self._strategy, self._state = state.strategy, state
        self._steps, self._epochs = options.steps, options.epochs
        self.save_seconds = (
            None if checkpoint_every is None else to_seconds(checkpoint_every, "checkpoint_every")
        )
        self._log = Interval(options.log_every, state.steps_per_epoch, "log_every")
        self._evaluate = self._interval(eval_every, "eval_every")
        self._save = self._interval(checkpoint_every if self.save_seconds is None else None, "checkpoint_every")
        self._next_vote = 0
        self._last_vote = (state.step, time.monotonic())

    def _interval(self, every: Duration | None, option: str) -> Interval | None:
        return None if every is None else Interval(every, self._state.steps_per_epoch, option)

    def last_step(self) -> int | None:
        state, ends = self._state, [] if self._steps is None else [self._steps]
        if self._epochs is not None and state.steps_per_epoch is not None:
            ends.append(state.step + (self._epochs - state.epoch) * state.steps_per_epoch - state.position)
        return max(min(ends), state.step) if ends else None

    def at_start(self) -> Due:
        due = self.agree(Due(finish=self.is_finished()))
        due.evaluate &= self._state.evaluated_step != self._state.step
        due.log = False
        return due

    def after_step(self, was_read: bool) -> Due | None:
        """What is due, or None if the next step can follow at once."""
        state = self._state
        now = state.step, state.epoch, state.position
        log = self._log.is_due(*now)
        evaluate = self._evaluate is not None and self._evaluate.is_due(*now)
        save = self._save is not None and self._save.is_due(*now)
        finish = self.is_finished()
        if log or evaluate or save or finish or was_read or state.step % _MOST_UNREAD_STEPS == 0:
            return self.agree(Due(log=log, evaluate=evaluate, save=save, finish=finish))
        must_vote = (
            state.requests != _NOTHING if self._strategy.processes == 1 else state.step >= self._next_vote
        )
        return due if must_vote and (due := self.agree(Due())) != _NOTHING else None

    def after_epoch(self, due: Due) -> Due:
        """`due`, with what an epoch makes due whose end was found only after its last step had been dealt with."""
        now = None, self._state.epoch, 0
        log, evaluate, save = (
            every is not None and every.is_due(*now) for every in (self._log, self._evaluate, self._save)
        )
        due = self.agree(due | Due(log=log, evaluate=evaluate, save=save, finish=self.is_finished()))
        if not evaluate and self._state.evaluated_step == self._state.step:
            due.evaluate = due.log = False
        return due

    def agree(self, due: Due) -> Due:
        """`due`, with what any replica has requested. All processes call this at the same steps."""
        state = self._state
        # Swapped and not cleared, as a signal handler may add a request at any moment.
        requested, state.requests = state.requests, Due()
        votes = self._strategy.gather((requested, self._steps_until_next_vote()))
        self._next_vote = state.step + votes[0][1]
        for requests, _ in reversed(votes):
            due |= requests
        ends = due.finish or due.stop is not None
        if ends:
            state.is_closing_evaluation |= not due.evaluate
            due.evaluate = due.log = True
        state.should_stop = ends or due.signal is not None
        return due

    def is_finished(self) -> bool:
        return (self._steps is not None and self._state.step >= self._steps) or (
            self._epochs is not None and self._state.epoch >= self._epochs
        )

    def _steps_until_next_vote(self) -> int:
        (step, then), now = self._last_vote, time.monotonic()
        if self._state.step <= step:
            return max(1, self._next_vote - self._state.step)
        self._last_vote = (self._state.step, now)
        return max(1, int(_VOTE_SECONDS * (self._state.step - step) / max(now - then, 1e-6)))
