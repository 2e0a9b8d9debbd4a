"""Takes the training batches from their source, each when the loop needs it."""

import time
from contextlib import AbstractContextManager, closing

from polytrain.data.loading.batch import Batch
from polytrain.data.loading.sample_weights import ClassWeights
from polytrain.errors import PolytrainError
from polytrain.evaluation import preflight
from polytrain.loop.interrupts import CtrlC
from polytrain.loop.plan import FitPlan
from polytrain.state import RunState


class Feed:
    """A loader of the user's own shows that its epoch has ended only when it is asked for another batch."""

    def __init__(self, state: RunState, plan: FitPlan, ctrl_c: CtrlC) -> None:
        self._state, self._source, self._ctrl_c = state, plan.train, ctrl_c
        strategy, program, phase = state.strategy, state.trainer.program, plan.schedule.phase(state.step)
        self._check_targets = preflight.try_source(strategy, program, plan.train, phase, training=True)
        self._class_weights: ClassWeights | None = None
        if plan.options.class_weight is not None:
            if program.step is not None:
                raise PolytrainError("A step of your own computes its own losses. Weigh the classes there.")
            shard = plan.train.first_shard(training=True)
            assert shard is not None
            shard = preflight.probeable(strategy, program, shard, phase)
            outputs = strategy.probe(shard.inputs, phase)
            self._class_weights = ClassWeights(plan.options.class_weight, program.dtype, outputs)
            self._class_weights.added_to(shard)
        self._waiting: Batch | None = None
        self.has_failed = False
        """Whether a signal has ended the loader's workers too. Several processes could not agree on that in time."""

    def reading(self) -> AbstractContextManager[object]:
        """From where the run stands now."""
        self._batches = self._source.epochs(self._state.step, self._state.epoch, self._state.position)
        return closing(self._batches)

    def next(self) -> Batch | None:
        """None if the epoch has ended, or if the loader has failed."""
        if (batch := self._read()) is None:
            return None
        for micro_batch in batch.shards:
            for shard in micro_batch:
                self._check_targets(shard.targets)
        if (weights := self._class_weights) is None:
            return batch
        return batch._replace(shards=[list(map(weights.added_to, micro_batch)) for micro_batch in batch.shards])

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
