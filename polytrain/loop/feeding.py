"""Takes the training batches from their source, each when the loop needs it."""

import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, closing

from polytrain.data.loading.batch import Batch
from polytrain.data.loading.sample_weights import ClassWeights
from polytrain.data.loading.source import BatchSource
from polytrain.errors import PolytrainError
from polytrain.evaluation import preflight
from polytrain.loop.interrupts import CtrlC
from polytrain.loop.plan import FitPlan
from polytrain.state import RunState


def preparation(
    state: RunState, source: BatchSource, class_weight: Mapping[int, float] | None, phase: str | None
) -> Callable[[Batch], Batch]:
    """Tries the model on the data. Gives a function that checks a batch's targets, and adds their class weights."""
    strategy, program, weights = state.strategy, state.trainer.program, None
    check_targets = preflight.try_source(strategy, program, source, phase, training=True)
    if class_weight is not None and (first := source.first_shard(training=True)):
        if program.step is not None:
            raise PolytrainError("A step of your own computes its own losses. Weigh the classes there.")
        first = preflight.probeable(strategy, program, first, phase)
        weights = ClassWeights(class_weight, program.dtype, strategy.probe(first.inputs, phase))
        weights.added_to(first)

    def prepare(batch: Batch) -> Batch:
        for micro_batch in batch.shards:
            for shard in micro_batch:
                check_targets(shard.targets)
        if weights is None:
            return batch
        return batch._replace(shards=[list(map(weights.added_to, shards)) for shards in batch.shards])

    return prepare


class Feed:
    """A loader of the user's own shows that its epoch has ended only when it is asked for another batch."""

    def __init__(self, state: RunState, plan: FitPlan, ctrl_c: CtrlC) -> None:
        self._state, self._source, self._ctrl_c = state, plan.train, ctrl_c
        self._prepare = preparation(
            state, plan.train, plan.options.class_weight, plan.schedule.phase(state.step)
        )
        self._waiting: Batch | None = None
        self.has_failed = False
        """Whether a signal has ended the loader's workers too. Several processes could not agree on that in time."""

    def reading(self) -> AbstractContextManager[object]:
        """From where the run stands now."""
        self._batches = self._source.epochs(self._state.step, self._state.epoch, self._state.position)
        return closing(self._batches)

    def next(self) -> Batch | None:
        """None if the epoch has ended, or if the loader has failed."""
        return None if (batch := self._read()) is None else self._prepare(batch)

    def _read(self) -> Batch | None:
        batch, self._waiting = self._waiting, None
        if batch is not None or self.has_failed:
            return batch
        started = time.perf_counter()
        try:
            self._ctrl_c.is_loading = True
            return next(self._batches)
        except Exception:
            self.has_failed = bool(self._state.requests.signal) and self._state.strategy.processes == 1
            if self.has_failed:
                return None
            raise
        finally:
            self._ctrl_c.is_loading = False
            self._state.data_seconds += time.perf_counter() - started

    def advance(self, batch: Batch) -> None:
        """Counts a step. After what should be a loader's last batch, the loader is run to its end, as a loop would."""
        state = self._state
        state.step += 1
        state.position += 1
        state.samples += batch.rows
        if batch.ends_epoch and (not self._source.has_ready_batches or self._is_at_end()):
            state.end_epoch()

    def ends_unannounced(self) -> bool:
        """Whether a loader without a length has just given its last batch. It reads the next to find out."""
        return self._source.steps_per_epoch is None and self._state.position > 0 and self._is_at_end()

    def _is_at_end(self) -> bool:
        self._waiting = self._read()
        return self._waiting is None and not self.has_failed
