"""A training step whose loss sees the whole batch."""

from collections.abc import Hashable, Sequence
from itertools import starmap

import numpy as np

from polytrain.data.loading.batch import Batch, Shard
from polytrain.errors import PolytrainError
from polytrain.step.splitting import OutOfMemory, rows_of
from polytrain.step.strategies.capabilities import FullStrategy
from polytrain.step.whole_batch.plan import Split
from polytrain.utils.tree import Tree
from polytrain_tf.step.local_replicas import LocalReplicas
from polytrain_tf.step.tracing import Traced
from polytrain_tf.step.training import OUT_OF_MEMORY, TrainingStep


class JoinedStep:
    """One graph for all micro-batches. Where their shapes differ in more than the rows, it runs eagerly."""

    def __init__(self, step: TrainingStep, replicas: LocalReplicas, strategy: FullStrategy) -> None:
        self._step, self._forward, self._strategy = step, step.replica.forward, strategy
        self._may_undo = self._forward.program.auto_accumulate is not None
        self.graph = replicas.traced(self._trace)
        self._eagerly = Traced(self._trace, eager=True, device=replicas.only_device)
        self._rehearsed: set[Hashable] = set()

    def run(self, batch: Batch, split: Split, rates: np.ndarray, phase: str | None) -> list[Tree]:
        """Returns what the training metrics made of the batch."""
        step, by_replica = self._step, list(zip(*batch.shards, strict=True))
        call = self.graph if split.has_rows and not split.is_ragged else self._eagerly
        scores: list[Tree] = []

        def run(given: np.ndarray | None) -> list[Tree]:
            arrays = [
                ([shard[:2] for shard in shards], step.seed(batch.step, 0, replica), given)
                for replica, shards in enumerate(by_replica)
            ]
            results = call((phase, split), arrays)
            scores[:] = [scored for _, scored in results if scored is not None]
            return [result for result, _ in results]

        step.queue.flush()
        kind = phase, split.is_ragged, split.has_rows, any(1 in row for row in split.rows)
        if kind not in self._rehearsed:
            self._try_calls(batch, split, phase)
            self._rehearsed.add(kind)
        if self._may_undo:
            step.unread.append(step.run_or_undo(run, step.end(None, [(None, None)] * len(by_replica)), rates))
        else:
            step.unread.append(run(rates))
        return scores

    def _try_calls(self, batch: Batch, split: Split, phase: str | None) -> None:
        """A graph has no values, so it is found out beforehand which of the model's calls may be split."""
        shards = [shard for micro_batch in batch.shards for shard in micro_batch]
        shards = [shard for shard in shards if shard.valid] or shards[:1]
        rows = tuple((rows_of(shard),) for shard in shards)
        if split.is_whole:
            shards, rows = shards[:1], ((1,),) * sum(map(len, split.rows))
        count, has_room = self._strategy.local_replicas, True
        local = [row[self._strategy.rank * count :][:count] for row in split.samples or ()]
        samples = tuple((size,) for row in local for size in row if size)
        try:
            self._forward.rehearse(shards, split._replace(rows=rows, samples=samples or None), phase)
        except OUT_OF_MEMORY:
            if not self._may_undo:
                raise
            has_room = False
        except PolytrainError:
            raise
        except Exception:  # the loss may need the rows of all processes, and else fails in the step too
            pass
        room, found = zip(*self._strategy.gather((has_room, self._forward.verdicts)), strict=True)
        if not all(room):
            raise OutOfMemory
        self._forward.verdicts = {key: all(verdicts.get(key) for verdicts in found) for key in found[0]}

    def _trace(self, static: tuple[str | None, Split], arrays: Sequence[Tree]) -> list[Tree]:
        phase, split = static
        self._forward.built.set_mode(True, phase)

        def step(_: None, given: Tree) -> Tree:
            pairs, seed, rates = given
            return self._step.replica.joined_step(list(starmap(Shard, pairs)), split, seed, rates)

        with self._forward.intercepting():
            return self._step.updating(step, [None] * len(arrays), arrays)
