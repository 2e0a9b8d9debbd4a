"""Runs the model over a source in evaluation mode, with each sample once whatever the number of replicas."""

import copy
from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

import numpy as np

from polytrain.data.loading.batch import Shard
from polytrain.data.loading.source import BatchSource
from polytrain.distributed import progress
from polytrain.distributed.cancellation import NEVER, Cancellation
from polytrain.step.program import Program
from polytrain.step.strategies.capabilities import FullStrategy
from polytrain.step.values import Scored
from polytrain.utils import tree
from polytrain.utils.tree import Tree

T = TypeVar("T")
Round = list[tuple[int, Shard]]
"""Up to one shard for each local replica, with its number in the source."""


@dataclass(frozen=True)
class SourcePass:
    strategy: FullStrategy
    program: Program
    source: BatchSource
    phase: str | None
    cancellation: Cancellation = NEVER

    def rounds(self) -> Generator[Round, None, None]:
        with closing(self.source.eval_shards()) as shards:
            while group := list(islice(shards, self.strategy.local_replicas)):
                yield group

    def run(self, group: Round, work: Callable[[list[Shard]], list[T]]) -> list[tuple[int, Shard, T]]:
        """Each numbered shard with its `outputs` or `scores`. Under `accumulate="auto"`, a large one comes in parts."""
        auto, plan, ran_out = (
            self.program.auto_accumulate,
            self.program.whole_batch,
            self.strategy.is_out_of_memory,
        )
        shards, done = [shard for _, shard in group], []
        with excused_to_compile(self.strategy, self.program, (work.__name__, self.phase), shards):
            if auto is None:
                done = [(*numbered, result) for numbered, result in zip(group, work(shards), strict=True)]
            elif work == self.scores and plan.evaluates_whole:
                done = [(number, shard, auto.as_a_whole(shard, plan, work, ran_out)) for number, shard in group]
            else:
                for number, shard in group:
                    parts = auto.in_parts(shard, lambda part: work([copy.deepcopy(part)])[0], ran_out)
                    done += [(number, part, result) for part, result in parts]
        progress.tick()
        return done

    def outputs(self, shards: Sequence[Shard]) -> list[Tree]:
        if (windows := self.source.windows) is None:
            return self.strategy.predict_step([shard.inputs for shard in shards], self.phase)
        return [windows.run(self._window_outputs, shard.inputs) for shard in shards]

    def _window_outputs(self, window: np.ndarray) -> np.ndarray:
        self.cancellation.check()
        return self.strategy.predict_step([window], self.phase)[0]

    def scores(self, shards: Sequence[Shard]) -> list[Scored]:
        if self.source.windows is None:
            return self.strategy.eval_step(shards, self.phase)
        return [self.strategy.score(self.outputs([shard])[0], shard.targets) for shard in shards]


def excused_to_compile(
    strategy: FullStrategy, program: Program, kind: tuple[str, str | None], data: Tree
) -> AbstractContextManager[None]:
    """The first call of each kind and shape may compile, which is no hang."""
    follows_shapes = strategy.processes > 1 and (program.compile or strategy.traces_steps)
    return progress.excused_at_first((id(program), kind, tree.signature(data) if follows_shapes else None))
