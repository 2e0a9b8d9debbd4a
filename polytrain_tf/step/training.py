"""Takes a batch through the graphs of a step, which hold a `ReplicaStep` for each local replica."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import tensorflow as tf

from polytrain.data.loading.batch import Batch, DeviceCache, Shard
from polytrain.native.models import NativeModel
from polytrain.step.program import Program
from polytrain.step.splitting import OutOfMemory
from polytrain.step.strategies.capabilities import FullStrategy
from polytrain.step.values import StepValues
from polytrain.utils import seeding, tree
from polytrain.utils.tree import Tree
from polytrain_tf import devices
from polytrain_tf.step.local_replicas import LocalReplicas
from polytrain_tf.step.queue import QueueResults, StepQueue
from polytrain_tf.step.replica import Carry, DeviceResults, ReplicaStep
from polytrain_tf.step.tracing import Function

OUT_OF_MEMORY = (tf.errors.ResourceExhaustedError, MemoryError)
# Up to these numbers of weights and of input values, a call costs as much as a step, so steps share one.
_SMALL_MODEL, _SMALL_BATCH = 2**17, 2**13


class TrainingStep:
    """A step is one call of `advance`. With accumulation, `begin` gives the totals, and each micro-batch is a call.

    Each step leaves its replicas' results in `unread`.
    """

    def __init__(
        self,
        program: Program,
        replica: ReplicaStep,
        replicas: LocalReplicas,
        strategy: FullStrategy,
        unread: list[list[DeviceResults] | QueueResults],
    ) -> None:
        self._program, self.replica, self._replicas, self._strategy = program, replica, replicas, strategy
        self.unread, self._is_random = unread, replica.forward.built.is_random()
        self.begin, self.advance = replicas.traced(self._trace_begin), replicas.traced(self._trace_micro_batch)
        self.end = replicas.traced(self._trace_end)
        self.queue = StepQueue(self._trace_micro_batch, replicas.traced, program.dtype, unread.append)
        self._repeated = DeviceCache(self._on_devices)
        shapes = [entry.shape for entry in program.entries.values()]
        is_small = sum(map(math.prod, shapes)) <= _SMALL_MODEL
        # On a CPU, XLA has only a very slow kernel for a convolution inside a loop.
        is_flat = all(len(shape) < 3 for shape in shapes)
        suits_loop = devices.is_accelerator(replicas.devices[0]) or (is_small and is_flat)
        self._always_queues = (program.compile is True and suits_loop) or replicas.static_shapes
        # A hook could look at a native model without the strategy's knowing.
        is_plain = (
            program.compile is None and not replicas.all_reduce and not isinstance(program.model, NativeModel)
        )
        is_queued = self._always_queues or (is_small and is_plain)
        self._may_queue = is_queued and program.micro_batches == 1 and program.objective.training_metric is None

    def run(self, batch: Batch, rates: np.ndarray, phase: str | None) -> list[Tree]:
        """Returns what the training metrics made of each shard."""
        queues = self._may_queue and not self.queue.call.is_eager and (self._always_queues or _is_small(batch))
        if not queues:
            self.queue.flush()
        if batch.repeats and not queues:
            batch = batch._replace(shards=self._repeated(batch))
        if self._program.step is not None:
            # Its micro-batches run side by side, in one graph, so each replica's are packed into one shard of tuples.
            packed: Tree = [zip(*shards, strict=True) for shards in zip(*batch.shards, strict=True)]
            batch = batch._replace(shards=[[Shard(*fields) for fields in packed]])
        carries: list[Tree] = [None] * len(self._replicas.devices)
        # One replica counts its rows itself, and its graphs are then not tied to their number.
        rows = batch.rows if batch.rows_are_exact and self._replicas.all_reduce else None
        may_undo = self._program.auto_accumulate is not None
        if len(batch.shards) > 1 or may_undo:
            by_replica, has_masks = list(zip(*batch.shards, strict=True)), self._program.objective.follows_masks
            valid = tuple(tuple(shard.valid for shard in shards) for shards in by_replica)
            pairs = [[(x if has_masks else None, y) for x, y, _ in shards] for shards in by_replica]
            carries = self.begin((rows, valid), pairs)
        scores: list[Tree] = []
        run = partial(self._run_micro_batches, batch, phase, rows, carries, scores, queues)
        if results := self.run_or_undo(run, carries, rates) if may_undo else run(rates):
            self.unread.append(results)
        return scores

    def _run_micro_batches(
        self,
        batch: Batch,
        phase: str | None,
        rows: int | None,
        carries: list[Tree],
        scores: list[Tree],
        queues: bool,
        rates: np.ndarray | None,
    ) -> list[Tree]:
        """With `rates`, the last one makes the update. Returns each replica's result, and none for a queued step."""
        for number, shards in enumerate(batch.shards):
            last_rates = rates if number == len(batch.shards) - 1 else None
            arrays = [
                (carries[replica], inputs, targets, self.seed(batch.step, number, replica), last_rates)
                for replica, (inputs, targets, _) in enumerate(shards)
            ]
            static = phase, rows, tuple([shard.valid for shard in shards])
            if queues and self.queue.add(
                static, arrays, None if self._always_queues else self.advance.is_early
            ):
                return []
            carries = self.advance(static, arrays)
            if self._program.objective.training_metric is not None:
                scores += [scored for _, scored in carries]
                carries = [carry for carry, _ in carries]
        return carries

    def run_or_undo(
        self, run: Callable[[None], list[Carry]], before: list[Carry], rates: np.ndarray
    ) -> list[DeviceResults]:
        """The update is a graph of its own, which runs only if no replica has run out of memory."""
        try:
            carries = run(None)
        except OUT_OF_MEMORY:
            carries = []
        if any(self._strategy.gather(not carries)):
            self.end(None, [(carry, None) for carry in before])
            raise OutOfMemory
        return self.end(None, [(carry, rates) for carry in carries])

    def seed(self, step: int, micro_batch: int, local_replica: int) -> np.ndarray | None:
        if not self._is_random:
            return None
        replica = self._strategy.rank * self._strategy.local_replicas + local_replica
        seed = seeding.model_seed(self._program.seed, step, micro_batch, replica)
        # XLA takes int32 seeds. The second half leaves room to count the draws of a pass.
        return np.array([seed >> 32, seed & (2**30 - 1)], np.int32)

    def _on_devices(self, batch: Batch) -> list[list[Shard]]:
        def moved(shard: Shard, device: str) -> Shard:
            with tf.device(device):
                return Shard(*tree.map_leaves(tf.identity, shard[:2]))._replace(valid=shard.valid)

        return [list(map(moved, shards, self._replicas.devices)) for shards in batch.shards]

    def read(self) -> list[StepValues]:
        self.queue.flush()
        steps = [
            step for call in self.unread for step in (call.read() if isinstance(call, QueueResults) else [call])
        ]
        self.unread.clear()
        values = []
        for results in steps:
            terms, norm, scale = results[0]
            totals = {term: sum([float(result[0][term]) for result in results]) for term in terms}
            values.append(StepValues(totals, float(norm), None if scale is None else float(scale)))
        return values

    # What the graphs hold.

    def _trace_begin(
        self, static: tuple[int | None, Sequence[Sequence[bool]]], pairs: Sequence[Tree]
    ) -> list[Carry]:
        rows, valid = static

        def begin(flags: Sequence[bool], given: Tree) -> Carry:
            return self.replica.begin(
                [Shard(x, y, flag) for (x, y), flag in zip(given, flags, strict=True)], rows
            )

        return self._replicas.run(begin, valid, pairs)

    def _trace_micro_batch(
        self, static: tuple[str | None, int | None, Sequence[bool]], arrays: Sequence[Tree]
    ) -> list[Tree]:
        """Adds one micro-batch's gradient to the carry. The last is given the rates, and makes the update too."""
        (phase, rows, valid), step = static, self.replica
        step.forward.built.set_mode(True, phase)

        def on_replica(is_valid: Tree, given: Tree) -> Tree:
            carry, inputs, targets, seed, rates = given
            if self._program.step is not None:
                shards = list(map(Shard, inputs, targets, is_valid))
                return step.manual_step(step.begin(shards, rows), shards, seed, rates)
            shard = Shard(inputs, targets, is_valid)
            carry = step.accumulate(carry or step.begin([shard], rows), shard, seed)
            result = carry._replace(scores=None) if rates is None else step.finish(carry, rates)
            return result if self._program.objective.training_metric is None else (result, carry.scores)

        return self.updating(on_replica, valid, arrays)

    def _trace_end(self, static: None, arrays: Sequence[Tree]) -> list[Tree]:
        """Make the update or, without rates, undo the step. Without a carry, give one that a step can be undone by."""

        def end(_: None, given: Tree) -> Tree:
            (carry, rates), forward = given, self.replica.forward
            if carry is None:
                return Carry(None, forward.backup(), {}, {})
            return forward.restore(carry.buffers) if rates is None else self.replica.finish(carry, rates)

        return self.updating(end, [None] * len(arrays), arrays)

    def updating(self, function: Function, static: Sequence[object], arrays: Sequence[Tree]) -> list[Tree]:
        """Runs `function` on the replicas, and then the updates that must be made outside them."""
        updates = self.replica.updates.values()

        def with_deferred(*arguments: Tree) -> Tree:
            return function(*arguments), [update.take_deferred() for update in updates]

        results = self._replicas.run(with_deferred, static, arrays)
        for update, deferred in zip(updates, results[0][1], strict=True):
            update.after_replicas(deferred)
        return [result for result, _ in results]


def _is_small(batch: Batch) -> bool:
    """Images are left out, as their convolutions take long enough whatever their size."""
    leaves = tree.leaves(batch.shards[0][0].inputs)
    return all(leaf.ndim <= 2 for leaf in leaves) and sum(leaf.size for leaf in leaves) <= _SMALL_BATCH
