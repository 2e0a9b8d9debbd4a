"""What goes on from one call of a Trainer to the next."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from polytrain.checkpoint.checked import CheckedStore
from polytrain.data.loading import fingerprints
from polytrain.data.loading.source import BatchSource
from polytrain.distributed import watchdog
from polytrain.distributed.replicas import share_buffers, share_start
from polytrain.errors import without_credentials
from polytrain.evaluation.data_sources import open_data
from polytrain.hooks.base import FitOptions, Hook, HookState
from polytrain.hooks.checkpoints import Checkpoints
from polytrain.hooks.guards import HangGuard
from polytrain.hooks.runner import HookRunner, averaged_weights, claim, find, replace_averaged
from polytrain.loop.logger import Logger
from polytrain.loop.plan import FitPlan
from polytrain.loop.step_statistics import StepStatistics
from polytrain.runs import record, redaction
from polytrain.runs.folder import RunStart
from polytrain.scheduling.optimizer_settings import GivenSettings
from polytrain.state import Due, RunState, Status, Trainer
from polytrain.step.strategies.capabilities import FullStrategy
from polytrain.step.strategies.model_scope import ModelScope
from polytrain.storage import values
from polytrain.utils.tree import Tree


class Run:
    def __init__(self, trainer: Trainer, strategy: FullStrategy) -> None:
        self.strategy, self.program = strategy, trainer.program
        self.replicas = strategy.processes * strategy.local_replicas
        watchdog.start(strategy)
        if self.program.is_built:
            share_start(strategy, self.program)
        self.state = RunState(trainer, strategy, phase=next(iter(trainer.phases), None))
        self.logger = self.state.logger = Logger(self.state)
        self.statistics = StepStatistics(strategy, self.program)
        self.given_settings = GivenSettings(self.program)
        self.model_scope = ModelScope(strategy, self.program)
        self.example: Tree = None
        """A batch of the inputs that `fit` or `predict` last had."""
        self.last_plan: FitPlan | None = None
        self.checkpoints: Checkpoints | None = None
        self.unfinished_evaluation: HookState = {}
        self.starts: set[RunStart] = set()
        """The starts in the run's folder that this Trainer made, or went on from."""
        self._trained: dict[str, np.ndarray] = {}
        """The trained weights, while the model holds an average in their place."""

    def watching(self, hooks: Iterable[Hook]) -> AbstractContextManager[None]:
        """Surrounds a call that all processes make, so that they fail together."""
        guard = next((hook for hook in hooks if isinstance(hook, HangGuard)), HangGuard())
        # The engine's own timeout names no process.
        seconds = guard.timeout or 0.9 * self.strategy.timeout
        return watchdog.watching(self.strategy, self.record_failure, seconds)

    def open_data(self, data: object, name: str, batch_size: int | None, **options: Any) -> BatchSource:
        with self.model_scope.building():
            return open_data(self.strategy, self.program, self.state.phase, data, name, batch_size, **options)

    def training_data(self, data: object, options: FitOptions) -> BatchSource:
        """The last `fit`'s loader, if this one is given it too, goes on with the same pass."""
        last, state = self.last_plan, self.state
        if (
            last is not None
            and not options.overwrite
            and options.resume in (False, True)
            and options.batch_size == last.options.batch_size
            and last.train.goes_on(data, state.epoch, state.position)
        ):
            return last.train
        drop_last = options.drop_last or self.strategy.static_shapes
        order = {"shuffle": options.shuffle, "drop_last": drop_last, "epoch": state.epoch}
        return self.open_data(data, "The training data", options.batch_size, **order)

    def begin_fit(self, plan: FitPlan, hooks: HookRunner) -> None:
        """Take up the run where the last `fit` left it."""
        state, last, train = self.state, self.last_plan, plan.train
        self.example = train.example
        self.strategy.set_weights(self._trained)
        self._trained = {}
        has_other_data = last is not None and last.identity != plan.identity
        if has_other_data or (last is not None and state.status is Status.FAILED):
            self.statistics.forget_skips(state)
        if has_other_data and state.position:
            state.end_epoch()
        is_saved = plan.store is not None
        train.begin_fit(last.train if last else None, state.position, is_saved, plan.has_user_hooks)
        state.should_stop, state.requests, state.due = False, Due(), Due()
        state.evaluated_step, state.is_closing_evaluation = None, False
        state.validation_names = tuple(plan.validation)
        state.config = record.recorded(state.trainer.config or plan.config())
        if plan.uses_checkpoints:
            given = state.trainer.description.fingerprints
            plan.fingerprints = (
                {name: source.fingerprint for name, source in plan.sources.items()} if given is None else given
            )
        for source in plan.sources.values():
            source.mark()
        if (checkpoints := find(hooks, Checkpoints)) is not None:
            if self.checkpoints not in (None, checkpoints):
                checkpoints.load_state_dict(self.checkpoints.state_dict())
            self.checkpoints = checkpoints

    def validates_otherwise(self, plan: FitPlan) -> bool:
        """Whether a validation set has other samples than the last `fit`'s of that name."""
        before = self.last_plan.fingerprints if self.last_plan else {}
        return any(
            fingerprints.differ(before.get(name), plan.fingerprints.get(name)) for name in plan.validation
        )

    def end_fit(self, hooks: HookRunner) -> None:
        """Leave the model with the weights that were scored, the same on all replicas."""
        if averaged := averaged_weights(hooks.state_dict()):
            self._trained = self.strategy.weight_shards(list(averaged))
            self.strategy.set_weights(averaged)
        share_buffers(self.strategy, self.program)

    def note_loaded(self, weights: Mapping[str, np.ndarray]) -> None:
        """The next `fit` starts from these, and so does a moving average."""
        self._trained = {name: array for name, array in self._trained.items() if name not in weights}
        if self.last_plan is not None:
            claim(hooks := self.last_plan.options.hooks, self.state.trainer)
            replace_averaged(hooks, weights)

    def recorded_error(self, error: BaseException | str) -> str:
        cause = str(error) or type(error).__name__
        return redaction.redacted_error(cause, values.plain(self.state.trainer.config))

    def record_failure(self, error: BaseException | str) -> None:
        self.write_summary(Status.FAILED, error=self.recorded_error(error))

    def write_summary(self, status: str, **details: object) -> None:
        state = self.state
        if state.folder is None or not state.folder.is_claimed:
            return
        if status is Status.STOPPED:
            details["reason"] = state.due.stop
        if (store := state.trainer.checkpoint) is not None:
            details["checkpoint_store"] = without_credentials(CheckedStore(store).name)
        if self.checkpoints is not None and self.checkpoints.best_step is not None:
            details["best_step"] = self.checkpoints.best_step
        position = {"status": status, "step": state.step, "epoch": state.epoch}
        record.write_summary(state.folder, position | details | {"metrics": state.metrics})
