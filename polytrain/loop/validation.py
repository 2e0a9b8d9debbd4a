"""The evaluations of one `fit`, and what a signal has left undone of them."""

import time
from concurrent.futures import Future
from typing import NamedTuple, TypedDict

import numpy as np

from polytrain.data.loading import generators
from polytrain.distributed.cancellation import NEVER, Cancellation, Cancelled
from polytrain.distributed.replicas import on_chief
from polytrain.errors import PolytrainError, RunFailed
from polytrain.evaluation import preflight, scoring, tally
from polytrain.hooks.base import Hook, HookState
from polytrain.hooks.runner import HookRunner
from polytrain.loop.logger import Scores
from polytrain.loop.plan import FitPlan
from polytrain.loop.run import Run
from polytrain.state import Due, RunState
from polytrain.utils.background import in_thread


class _Evaluated(NamedTuple):
    """The run as it stood at an evaluation whose scores are computed in the background."""

    step: int
    epoch: int
    phase: str | None
    metrics: dict[str, float]
    weights: dict[str, np.ndarray]
    """With these, a resumed run can get scores that a signal did not wait for."""


class _Missed(TypedDict):
    """How an evaluation that was cut short came to be due."""

    is_closing: bool
    stop: str | None


class Evaluations(Hook):
    """A hook, so that checkpoints hold what is left undone. All processes make the same calls."""

    def __init__(self, run: Run, plan: FitPlan, hooks: HookRunner, may_cancel: bool) -> None:
        self._run, self._plan, self._state = run, plan, run.state
        self._hooks, self._may_cancel = hooks, may_cancel
        self._checks: dict[str, scoring.TargetCheck] = {}
        self._awaited: _Evaluated | None = None
        self._scoring: Future[Scores] | None = None
        """The chief's work on the scores of `_awaited`."""
        self._unscored: _Evaluated | None = None
        """One whose scores a signal did not wait for."""
        self._missed: _Missed | None = None
        self.load_state_dict(run.unfinished_evaluation)

    @property
    def was_cut_short(self) -> bool:
        return self._missed is not None

    @property
    def is_scoring(self) -> bool:
        return self._awaited is not None

    @property
    def is_unfinished(self) -> bool:
        return self._missed is not None or self._unscored is not None

    @property
    def awaited_step(self) -> int | None:
        evaluated = self._unscored or self._awaited
        return None if evaluated is None else evaluated.step

    def preflight(self) -> None:
        strategy, program = self._run.strategy, self._run.program
        phase = self._plan.schedule.phase(self._state.step)
        for name, source in self._plan.validation.items():
            if source.runs_once and not source.is_endless and self._plan.options.eval_every is not None:
                raise PolytrainError(
                    f"{source.reading.name} is an iterator, which only the first evaluation could read. Pass an object "
                    "whose __iter__ starts afresh."
                )
            self._checks[name] = preflight.try_source(strategy, program, source, phase, training=False)
            preflight.dry_run(strategy, program, source, phase)

    def on_start(self, state: RunState) -> None:
        self.began_unfinished, missed, self._missed = self.is_unfinished, self._missed, None
        if missed is not None and not missed["is_closing"]:
            state.request_evaluation()
        if missed is not None and missed["stop"] is not None:
            state.request_stop(missed["stop"])

    def evaluate(self, due: Due) -> None:
        # Scores reach the hooks in the order of their steps.
        if self._unscored is not None or not self._try_evaluation(due):
            # A time limit ends one call of fit, and not the run.
            self._missed = {
                "is_closing": self._state.is_closing_evaluation,
                "stop": None if due.pause else due.stop,
            }

    def _try_evaluation(self, due: Due) -> bool:
        state = self._state
        self._allow_cancelling(due)
        sources = generators.in_use()
        random_states, started = generators.states(sources), time.perf_counter()
        try:
            with self._hooks.evaluating(self._may_cancel):
                values, jobs = self._score(state.phase)
                # At the run's end there is nothing to do meanwhile.
                if jobs and state.should_stop:
                    values, jobs = {**values, **self._computed(jobs)}, {}
        except Cancelled:
            generators.set_states(sources, random_states)
            return False
        # A longer run would not evaluate here, and a pass over a DataLoader draws from the shuffle's generator.
        if state.is_closing_evaluation:
            generators.set_states(sources, random_states)
        self._report(values, jobs)
        state.eval_seconds += time.perf_counter() - started
        return True

    def _allow_cancelling(self, due: Due) -> None:
        state = self._state
        if due.signal:
            state.requests.signal = due.signal
        state.cancellation = (
            Cancellation(state.strategy, lambda: bool(state.requests.signal)) if self._may_cancel else NEVER
        )

    def _score(self, phase: str | None) -> tuple[Scores, tally.DeferredMetrics]:
        run = self._run
        values: Scores = {}
        jobs: tally.DeferredMetrics = {}
        for name, source in self._plan.validation.items():
            deferred: tally.DeferredMetrics = {}
            scores = scoring.evaluate(
                run.strategy, run.program, source, phase, self._checks[name], deferred, run.state.cancellation
            )
            values = {**values, **{f"{name}/{key}": score for key, score in scores.items()}}
            jobs |= {f"{name}/{key}".removesuffix("/"): job for key, job in deferred.items()}
        return values, jobs

    def _computed(self, jobs: tally.DeferredMetrics) -> Scores:
        self._state.cancellation.wait_for(future := in_thread(lambda: tally.computed(jobs)))
        return future.result()

    def _report(self, values: Scores, jobs: tally.DeferredMetrics) -> None:
        state = self._state
        weights = state.strategy.weight_shards() if jobs and self._may_cancel else {}
        state.evaluated_step = state.step
        # A hook may watch these, and their line is written only afterwards.
        state.metrics.update(self._run.statistics.means())
        numbers = self._run.logger.add(values)
        for hook in self._hooks:
            hook.after_eval(state, numbers)
        if jobs:
            self._awaited = _Evaluated(state.step, state.epoch, state.phase, dict(state.metrics), weights)
            self._scoring = in_thread(lambda: tally.computed(jobs)) if state.is_chief else None
        else:
            for hook in self._hooks:
                hook.after_score(state, state.step, state.metrics)

    def collect_scores(self, due: Due) -> Due:
        """Log scores that have come from the background, and return `due` with what hooks then ask for.

        The next evaluation waits for them, and so does a later checkpoint, unless a signal cuts the wait short.
        """
        state, evaluated = self._state, self._unscored or self._awaited
        if evaluated is None or (self._unscored is not None and due.signal):
            return due
        self._allow_cancelling(due)
        try:
            if self._unscored is None and (state.should_stop or due.evaluate or due.save):
                state.cancellation.wait_for(self._scoring)
            values = self._score_again(evaluated) if self._unscored else on_chief(state.strategy, self._arrived)
        except Cancelled:
            self._unscored, self._awaited = evaluated, None
            return self._plan.triggers.agree(due)
        if values is None:
            return due
        self._unscored = self._awaited = None
        metrics = evaluated.metrics | self._run.logger.write_late(evaluated.step, evaluated.epoch, values)
        for hook in self._hooks:
            hook.after_score(state, evaluated.step, metrics)
        return self._plan.triggers.agree(due)

    def _arrived(self) -> Scores | None:
        if self._scoring is None or not self._scoring.done():
            return None
        if error := self._scoring.exception():
            raise RunFailed(
                f"The scorer of step {self.awaited_step} failed in the background: {error} Resume the run, with "
                "background scoring off to see the whole error."
            ) from error
        return self._scoring.result()

    def _score_again(self, evaluated: _Evaluated) -> Scores:
        strategy = self._run.strategy
        current = strategy.weight_shards()
        strategy.set_weights(evaluated.weights)
        try:
            with generators.left_unchanged():
                return self._computed(self._score(evaluated.phase)[1])
        finally:
            strategy.set_weights(current)

    def close(self) -> None:
        self._run.unfinished_evaluation = self.state_dict()

    def state_dict(self) -> HookState:
        unscored = self._unscored and self._unscored._asdict()
        return {"missed": self._missed, "unscored": unscored} if self.is_unfinished else {}

    def load_state_dict(self, saved: HookState) -> None:
        self._missed = saved.get("missed")
        unscored = saved.get("unscored") if self._plan.validation else None
        self._unscored = _Evaluated(**unscored) if unscored else None
