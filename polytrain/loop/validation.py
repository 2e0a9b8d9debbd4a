"""The evaluations of one `fit`, and what a signal has left undone of them."""

from __future__ import annotations

import time
from typing import Any

from polytrain.data.iterables.source import IterableSource
from polytrain.data.loading import generators
from polytrain.distributed.cancellation import NEVER, Cancellation, Cancelled
from polytrain.distributed.replicas import own_weights
from polytrain.errors import PolytrainError
from polytrain.evaluation import preflight, scoring
from polytrain.hooks.base import Hook
from polytrain.loop.async_metrics import Arrival, AsyncMetrics, Evaluated
from polytrain.loop.context import FitContext
from polytrain.state import Due, RunState
from polytrain.utils.background import in_thread


class Evaluations(Hook):
    """A hook, so that checkpoints hold what is left undone. All processes make the same calls."""

    def __init__(self, fit: FitContext, earlier: Evaluations | None) -> None:
        self._fit, self._state = fit, fit.state
        self.async_metrics = AsyncMetrics(fit.state)
        self.missed: dict[str, Any] | None = earlier.missed if earlier else None
        """How the evaluation of the current step came to be due, if it was cut short."""
        self._unscored: Evaluated | None = earlier._unscored if earlier else None
        self._checks: dict[str, scoring.TargetCheck] = {}
        self.catches_up: bool = False
        """Whether this `fit` began with something undone."""

    @property
    def is_unfinished(self) -> bool:
        return self.missed is not None or self._unscored is not None

    @property
    def awaited_step(self) -> int | None:
        return self.async_metrics.step if self._unscored is None else self._unscored.step

    def preflight(self, phase: str | None) -> None:
        strategy, program = self._fit.strategy, self._fit.program
        for name, source in self._fit.validation.items():
            runs_once = isinstance(source, IterableSource) and source.runs_once and not source.is_endless
            if runs_once and self._fit.options.eval_every is not None:
                raise PolytrainError(
                    f"{source.reading.name} is an iterator, which only the first evaluation could read. Pass an object "
                    "whose __iter__ starts afresh."
                )
            self._checks[name] = preflight.try_source(strategy, program, source, phase, training=False)
            preflight.dry_run(strategy, program, source, phase)

    def on_start(self, state: RunState) -> None:
        self.catches_up, missed, self.missed = self.is_unfinished, self.missed, None
        if missed is not None and not missed["is_closing"]:
            state.request_evaluation()
        if missed is not None and missed["stop"] is not None:
            state.request_stop(missed["stop"])

    def evaluate(self, due: Due) -> None:
        state, hooks = self._state, self._fit.hooks
        # Scores reach the hooks in the order of their steps.
        if self._unscored is None:
            self._allow_cancelling(due)
            sources = generators.in_use()
            random_states = generators.states(sources)
            started = time.perf_counter()
            try:
                with hooks.evaluating(state, may_cancel=self._fit.takes_signals):
                    values, jobs = self._score(state.phase)
                    # At the run's end there is nothing to do meanwhile.
                    if jobs and state.should_stop:
                        values, jobs = values | self._computed(jobs), {}
            except Cancelled:
                generators.set_states(sources, random_states)
            else:
                # A longer run would not evaluate here, and a pass over a DataLoader draws from the shuffle's generator.
                if state.is_closing_evaluation:
                    generators.set_states(sources, random_states)
                self._report(values, jobs)
                state.eval_seconds += time.perf_counter() - started
                return
        # A time limit ends one call of fit, and not the run.
        self.missed = {
            "is_closing": state.is_closing_evaluation,
            "stop": None if due.pause else due.stop,
        }

    def _allow_cancelling(self, due: Due) -> None:
        state = self._state
        if due.signal:
            state.requests.signal = due.signal
        may_cancel = self._fit.takes_signals
        state.cancellation = (
            Cancellation(state.strategy, lambda: bool(state.requests.signal)) if may_cancel else NEVER
        )

    def _score(self, phase: str | None) -> tuple[dict[str, Any], scoring.Deferred]:
        fit = self._fit
        values: dict[str, Any] = {}
        jobs: scoring.Deferred = {}
        for name, source in fit.validation.items():
            deferred: scoring.Deferred = {}
            scores = scoring.evaluate(
                fit.strategy,
                fit.program,
                source,
                phase,
                self._checks[name],
                deferred,
                self._state.cancellation,
            )
            values |= {f"{name}/{key}": score for key, score in scores.items()}
            jobs |= {f"{name}/{key}".removesuffix("/"): job for key, job in deferred.items()}
        return values, jobs

    def _computed(self, jobs: scoring.Deferred) -> dict[str, Any]:
        self._state.cancellation.wait_for(future := in_thread(lambda: scoring.computed(jobs)))
        return future.result()

    def _report(self, values: dict[str, Any], jobs: scoring.Deferred) -> None:
        state, fit = self._state, self._fit
        weights = own_weights(fit.strategy) if jobs and fit.takes_signals else {}
        state.evaluated_step = state.step
        # A hook may watch these, and their line is written only afterwards.
        state.metrics.update(fit.statistics.means())
        fit.hooks.after_eval(state, self._fit.logger.add(values))
        if jobs:
            self.async_metrics.start(
                jobs, Evaluated(state.step, state.epoch, state.phase, dict(state.metrics), weights)
            )
        else:
            fit.hooks.after_score(state, state.step, state.metrics)

    def collect_scores(self, due: Due) -> Due:
        """Log scores that have come from the background, and return `due` with what hooks then ask for.

        The next evaluation waits for them, and so does a later checkpoint, unless a signal cuts the wait short.
        """
        state = self._state
        if self.awaited_step is None or (self._unscored is not None and due.signal):
            return due
        self._allow_cancelling(due)
        try:
            wait = state.should_stop or due.evaluate or due.save
            arrival = (
                self.async_metrics.collect(wait)
                if self._unscored is None
                else self._score_again(self._unscored)
            )
        except Cancelled:
            self._unscored = self._unscored or self.async_metrics.abandon()
        else:
            if arrival is None:
                return due
            (step, epoch, _, earlier, _), values = arrival
            self._unscored = None
            self._fit.hooks.after_score(state, step, earlier | self._fit.logger.write_late(step, epoch, values))
        return self._fit.triggers.agree(due)

    def _score_again(self, evaluated: Evaluated) -> Arrival:
        strategy = self._fit.strategy
        current = own_weights(strategy)
        strategy.set_weights(evaluated.weights)
        try:
            with generators.borrowed():
                return evaluated, self._computed(self._score(evaluated.phase)[1])
        finally:
            strategy.set_weights(current)

    def state_dict(self) -> dict[str, Any]:
        unscored = self._unscored and self._unscored._asdict()
        return {"missed": self.missed, "unscored": unscored} if self.is_unfinished else {}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.missed = saved.get("missed")
        self._unscored = (
            Evaluated(**saved["unscored"]) if saved.get("unscored") and self._fit.validation else None
        )
