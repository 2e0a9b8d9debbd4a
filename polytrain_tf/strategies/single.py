"""Training on one device, by calls that the other strategies spread over replicas."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import starmap
from typing import Any

import numpy as np
import tensorflow as tf

from polytrain.data.loading.batch import Batch, DeviceCache, Shard
from polytrain.errors import PolytrainError
from polytrain.native.models import NativeModel
from polytrain.step.program import Program
from polytrain.step.splitting import OutOfMemory, rows_of
from polytrain.step.values import ScoredStep, StepValues
from polytrain.step.whole_batch.calls import Verdicts
from polytrain.step.whole_batch.pieces import Sizes
from polytrain.step.whole_batch.plan import Split
from polytrain.utils import seeding, tree
from polytrain.utils.tree import Tree
from polytrain_tf import devices
from polytrain_tf.step.queue import QueueResults, StepQueue
from polytrain_tf.step.replica import Unread
from polytrain_tf.step.tracing import Traced
from polytrain_tf.strategies.base import BaseStrategy, to_host
from polytrain_tf.updates.base import KerasUpdate
from polytrain_tf.updates.translated import TranslatedUpdate

# Up to these numbers of weights and of input values, a call costs as much as a step, so steps share one.
_SMALL_MODEL, _SMALL_BATCH = 2**17, 2**13


class SingleDevice(BaseStrategy):
    """Trains on one CPU or GPU. This is what `strategy="auto"` gives a process that was started alone."""

    undoes_steps = True

    def setup(self, program: Program) -> None:
        self._unread: list[list[Unread] | QueueResults] = []
        self._scores: list[ScoredStep] = []
        super().setup(program)

    def _build(self) -> None:
        super()._build()
        program, model = self.program, self.program.model
        self._trainable_flags = self._read_trainable_flags() if isinstance(model, NativeModel) else []
        self._is_random = self._built.is_random()
        self._begin, self._advance = self._traced(self._trace_begin), self._traced(self._trace_advance)
        self._end, self._joined = self._traced(self._trace_end), self._traced(self._trace_joined)
        self._joined_eagerly = Traced(self._trace_joined, eager=True, device=self._only_device)
        self._rehearsed: set[Hashable] = set()
        self._queue = StepQueue(self._trace_advance, self._traced, program.dtype, self._unread)
        self._repeated = DeviceCache(self._on_devices)
        shapes = [entry.shape for entry in program.entries.values()]
        is_small = sum(map(math.prod, shapes)) <= _SMALL_MODEL
        # On a CPU, XLA has only a very slow kernel for a convolution inside a loop.
        suits_loop = devices.is_accelerator(self.devices[0]) or (
            is_small and all(len(shape) < 3 for shape in shapes)
        )
        self._always_queues = (program.compile is True and suits_loop) or self.static_shapes
        # A hook could look at a native model without the strategy's knowing.
        is_plain = program.compile is None and self._all_reduce is None and not isinstance(model, NativeModel)
        is_queued = self._always_queues or (is_small and is_plain)
        self._may_queue = is_queued and program.micro_batches == 1 and program.training_metric is None

    @property
    def runs_python(self) -> bool:  # type: ignore[override]
        """False once steps are graphs, which Python's generators need not be seeded for."""
        return self._advance.runs_python and self._queue.runs_python

    def _flush(self) -> None:
        self._queue.flush()

    @contextmanager
    def model_scope(self, training: bool) -> Iterator[None]:
        """Surrounds a call of the Trainer."""
        if isinstance(self.program.model, NativeModel):
            self._follow_structure()
        if self._translated is not None:
            self._translated.follow()
        for update in self._step.updates.values() if training else ():
            update.start()
        is_complete = False
        try:
            yield
            self._queue.flush()
            is_complete = True
        finally:
            if self._translated is not None:
                self._lend()
            for update in self._step.updates.values() if training else ():
                if is_complete or isinstance(update, TranslatedUpdate):
                    update.finish()

    def _forget_graphs(self) -> None:
        self._queue.forget()
        for own in (self._begin, self._advance, self._end, self._joined, self._evaluate):
            own.forget()

    def _read_trainable_flags(self) -> list[bool]:
        model: Any = self.program.model
        return model.trainable_flags()

    def _follow_hook(self) -> None:
        if (flags := self._read_trainable_flags()) != self._trainable_flags or self._has_new_optimizer():
            self._follow_structure()
            self._trainable_flags = flags
            if not self.program.groups:
                raise PolytrainError("A hook has frozen all of the model's weights. Leave some to train.")

    def train_step(self, batch: Batch, rates: Sequence[float], phase: str | None) -> None:
        """One call of one graph. With accumulation, one for the totals and one for each micro-batch."""
        if self._trainable_flags:
            self._follow_hook()
        if self._translated is not None:
            self._enter_mode(True, phase)
            self._translated.before_step()
            if isinstance(update := self._step.updates[""], TranslatedUpdate):
                rates = update.numbers()
        if self.rehearse is not None and (split := self.program.whole_batch.split_of(batch, self.gather)):
            return self._joined_step(batch, split, np.array(rates, self.program.dtype), phase)
        queues = self._may_queue and not self._queue.is_eager and (self._always_queues or _is_small(batch))
        if not queues:
            self._queue.flush()
        if batch.repeats and not queues:
            batch = batch._replace(shards=self._repeated(batch))
        if self.program.step is not None:
            # Its micro-batches run side by side, in one graph, so each replica's are packed into one shard of tuples.
            packed: list[Any] = [zip(*own, strict=True) for own in zip(*batch.shards, strict=True)]
            batch = batch._replace(shards=[[Shard(*own) for own in packed]])
        carries: list[Any] = [None] * self.local_replicas
        # One replica counts its own rows, and its graphs are then not tied to their number.
        rows = batch.rows if batch.rows_are_exact and self._all_reduce is not None else None
        may_undo = self.program.auto_accumulate is not None
        if len(batch.shards) > 1 or may_undo:
            by_replica = list(zip(*batch.shards, strict=True))
            valid = tuple(tuple(shard.valid for shard in shards) for shards in by_replica)
            has_masks = self.program.follows_masks
            pairs = [[(own.inputs if has_masks else None, own.targets) for own in each] for each in by_replica]
            carries = self._begin((rows, valid), pairs)
        scores: list[Tree] = []
        run = partial(self._run_micro_batches, batch, phase, rows, carries, scores, queues)
        last_rates = np.array(rates, self.program.dtype)
        if (results := self._undoably(run, carries, last_rates) if may_undo else run(last_rates)) is not None:
            self._unread.append(results)
        if self.program.logs_as_keras:
            self._scores.append(ScoredStep.of(batch, scores))
        return None

    def _joined_step(self, batch: Batch, split: Split, rates: np.ndarray, phase: str | None) -> None:
        """One graph for all micro-batches. Where their shapes differ in more than the rows, it runs eagerly."""
        self._queue.flush()
        by_replica = list(zip(*batch.shards, strict=True))
        scores: list[Tree] = []
        is_regular = split.has_rows and not split.is_ragged

        def run(given: np.ndarray | None) -> list[Any]:
            arrays = [
                ([shard[:2] for shard in shards], self._seed(batch.step, 0, replica), given)
                for replica, shards in enumerate(by_replica)
            ]
            results = (self._joined if is_regular else self._joined_eagerly)((phase, split), arrays)
            scores[:] = [scored for _, scored in results if scored is not None]
            return [result for result, _ in results]

        self._try_calls(batch, split, phase)
        if self.program.auto_accumulate is None:
            self._unread.append(run(rates))
        else:
            self._unread.append(self._undoably(run, self._end(None, [(None, None)] * len(by_replica)), rates))
        if self.program.logs_as_keras:
            self._scores.append(ScoredStep.of(batch, scores))

    def _try_calls(self, batch: Batch, split: Split, phase: str | None) -> None:
        """A graph has no values, so it is found out beforehand which of the model's calls may be split."""
        if (
            kind := (phase, split.is_ragged, split.has_rows, any(1 in row for row in split.rows))
        ) in self._rehearsed:
            return
        shards = [shard for micro_batch in batch.shards for shard in micro_batch]
        shards = [shard for shard in shards if shard.valid] or shards[:1]
        rows = tuple((rows_of(shard),) for shard in shards)
        if split.is_whole:
            shards, rows = shards[:1], ((1,),) * sum(map(len, split.rows))
        samples = split.samples and tuple(
            (size,) for size in _local(split.samples, self.rank, self.local_replicas)
        )
        verdicts: Verdicts | None = self._step.verdicts
        try:
            self._rehearse(shards, split._replace(rows=rows, samples=samples or None), phase)
        except (tf.errors.ResourceExhaustedError, MemoryError):
            if self.program.auto_accumulate is None:
                raise
            verdicts = None
        except PolytrainError:
            raise
        except Exception:  # the loss may need the rows of all processes, and else fails in the step too
            pass
        found = [theirs for theirs in self.gather(verdicts) if theirs is not None]
        if len(found) < self.processes:
            raise OutOfMemory
        self._step.verdicts = {key: all(each.get(key) for each in found) for key in found[0]}
        self._rehearsed.add(kind)

    def _trace_joined(self, static: tuple[str | None, Split], arrays: Sequence[Tree]) -> list[Tree]:
        phase, split = static
        self._built.set_mode(True, phase)

        def step(given: Tree, _: None) -> Tree:
            pairs, seed, rates = given
            return self._step.joined_step(list(starmap(Shard, pairs)), split, seed, rates)

        with self._intercepting():
            return self._updating(step, arrays, [None] * len(arrays))

    def _undoably(self, run: Callable[[None], Any], before: list[Any], rates: np.ndarray) -> list[Any]:
        """The update is a graph of its own, which runs only if no replica has run out of memory."""
        try:
            carries = run(None)
        except (tf.errors.ResourceExhaustedError, MemoryError):
            carries = None
        if any(self.gather(carries is None)):
            self._end(None, [(own, None) for own in before])
            raise OutOfMemory
        return self._end(None, [(own, rates) for own in carries])

    def _run_micro_batches(
        self,
        batch: Batch,
        phase: str | None,
        rows: int | None,
        carries: list[Any],
        scores: list[Tree],
        queues: bool,
        rates: np.ndarray | None,
    ) -> Any:
        """With `rates`, the last one makes the update. Returns each replica's result, or None for a step that is queued."""
        for number, shards in enumerate(batch.shards):
            last_rates = rates if number == len(batch.shards) - 1 else None
            arrays = [
                (
                    carries[replica],
                    shard.inputs,
                    shard.targets,
                    self._seed(batch.step, number, replica),
                    last_rates,
                )
                for replica, shard in enumerate(shards)
            ]
            static = phase, rows, tuple([shard.valid for shard in shards])
            admits = None if self._always_queues else self._advance.is_early
            if queues and self._queue.add(static, arrays, admits):
                return None
            carries = self._advance(static, arrays)
            if self.program.training_metric is not None:
                scores += [own for _, own in carries]
                carries = [own for own, _ in carries]
        return carries

    def read_scores(self) -> list[ScoredStep]:
        scores, self._scores = self._scores, []
        return to_host(scores)

    def _on_devices(self, batch: Batch) -> list[list[Shard]]:
        def moved(shard: Shard, device: str) -> Shard:
            with tf.device(device):
                return Shard(*tree.map_leaves(tf.identity, shard[:2]))._replace(valid=shard.valid)

        return [list(map(moved, shards, self.devices)) for shards in batch.shards]

    def _seed(self, step: int, micro_batch: int, local_replica: int) -> np.ndarray | None:
        if not self._is_random:
            return None
        seed = seeding.model_seed(
            self.program.seed, step, micro_batch, self.rank * self.local_replicas + local_replica
        )
        # XLA takes int32 seeds. The second half leaves room to count the draws of a pass.
        return np.array([seed >> 32, seed & (2**30 - 1)], np.int32)

    def _trace_begin(
        self, static: tuple[int | None, Sequence[Sequence[bool]]], pairs: Sequence[Tree]
    ) -> list[Tree]:
        rows, valid = static

        def begin(own: Tree, flags: Sequence[bool]) -> Tree:
            shards = [Shard(inputs, targets, flag) for (inputs, targets), flag in zip(own, flags, strict=True)]
            return self._step.begin(shards, rows)

        return self._on_replicas(begin, pairs, valid)

    def _trace_advance(
        self, static: tuple[str | None, int | None, Sequence[bool]], arrays: Sequence[Tree]
    ) -> list[Tree]:
        phase, rows, valid = static
        self._built.set_mode(True, phase)

        def advance(own: Tree, is_valid: Any) -> Tree:
            carry, inputs, targets, seed, rates = own
            if self.program.step is not None:
                shards = list(map(Shard, inputs, targets, is_valid))
                return self._step.manual_step(self._step.begin(shards, rows), shards, seed, rates)
            shard = Shard(inputs, targets, is_valid)
            carry = self._step.accumulate(carry or self._step.begin([shard], rows), shard, seed)
            result = carry._replace(scores=None) if rates is None else self._step.finish(carry, rates)
            return result if self.program.training_metric is None else (result, carry.scores)

        return self._updating(advance, arrays, valid)

    def _trace_end(self, static: None, arrays: Sequence[Tree]) -> list[Tree]:
        """Make the update or, without rates, undo the step. Without a carry, give one that a step can be undone by."""

        def end(own: Tree, _: None) -> Tree:
            carry, rates = own
            if carry is None:
                return self._step.before_step()
            return self._step.put_back(carry) if rates is None else self._step.finish(carry, rates)

        return self._updating(end, arrays, [None] * len(arrays))

    def _updating(
        self, function: Callable[[Tree, Any], Tree], arrays: Sequence[Tree], static: Sequence[Any]
    ) -> list[Tree]:
        def with_deferred(*arguments: Any) -> Tree:
            return function(*arguments), [update.take_deferred() for update in self._step.updates.values()]

        results = self._on_replicas(with_deferred, arrays, static)
        for update, deferred in zip(self._step.updates.values(), results[0][1], strict=True):
            update.after_replicas(deferred)
        return [own for own, _ in results]

    def traced_shapes(self) -> list[Any]:
        return [own.history() for own in (self._begin, self._advance, self._evaluate, self._joined)]

    def set_traced_shapes(self, saved: Sequence[Any]) -> None:
        for own, history in zip(
            (self._begin, self._advance, self._evaluate, self._joined), saved, strict=False
        ):
            own.set_history(history)

    def native_rates(self, optimizer: str) -> list[float]:
        self._queue.flush()
        update = self._step.updates[optimizer]
        if isinstance(update, TranslatedUpdate):
            return update.last_rates
        assert isinstance(update, KerasUpdate)
        return update.keras.last_rates()

    def read_steps(self) -> list[StepValues]:
        self._queue.flush()
        steps = [
            step
            for call in self._unread
            for step in (call.read() if isinstance(call, QueueResults) else [call])
        ]
        self._unread.clear()
        if self._translated is not None and self._translated.source.is_watched:
            self._lend()
        values = []
        for replicas in steps:
            terms, norm, scale = replicas[0]
            totals = {term: sum([float(own[0][term]) for own in replicas]) for term in terms}
            values.append(StepValues(totals, float(norm), None if scale is None else float(scale)))
        return values


def _local(sizes: Sizes, rank: int, replicas: int) -> list[int]:
    """Those of one process's shards that are not padding."""
    return [size for row in sizes for size in row[rank * replicas :][:replicas] if size]


def _is_small(batch: Batch) -> bool:
    """Images are left out, as their convolutions take long enough whatever their size."""
    leaves = tree.leaves(batch.shards[0][0].inputs)
    return all(leaf.ndim <= 2 for leaf in leaves) and sum(leaf.size for leaf in leaves) <= _SMALL_BATCH
