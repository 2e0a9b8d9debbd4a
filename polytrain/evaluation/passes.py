"""Runs the model over a source in evaluation mode, with each sample once whatever the number of replicas."""

import copy
from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager, closing
from itertools import islice
from typing import TypeVar

import numpy as np

from polytrain.data.loading.batch import Shard
from polytrain.data.loading.source import BatchSource
from polytrain.distributed import progress
from polytrain.distributed.cancellation import NEVER, Cancellation
from polytrain.step.capabilities import FullStrategy
from polytrain.step.program import Program
from polytrain.utils import tree
from polytrain.utils.tree import Tree

T = TypeVar("T")
Round = list[tuple[int, Shard]]
"""Up to one shard for each local replica, with its number in the source."""


def rounds(source: BatchSource, replicas: int) -> Generator[Round, None, None]:
    with closing(source.eval_shards()) as shards:
        while group := list(islice(shards, replicas)):
            yield group


def excused_to_compile(
    strategy: FullStrategy, program: Program, kind: tuple[str, str | None], data: Tree
) -> AbstractContextManager[None]:
    """The first call of each kind and shape may compile, which is no hang."""
    follows_shapes = strategy.processes > 1 and (program.compile or strategy.traces_steps)
    return progress.excused_at_first((id(program), kind, tree.signature(data) if follows_shapes else None))


def run_round(
    strategy: FullStrategy,
    program: Program,
    group: Round,
    work: Callable[[list[Shard]], list[T]],
    kind: tuple[str, str | None],
) -> list[tuple[int, Shard, T]]:
    """Each numbered shard with its result. Under `accumulate="auto"`, one that is too large comes in parts."""
    shards, auto, plan = [shard for _, shard in group], program.auto_accumulate, program.whole_batch
    ran_out = strategy.is_out_of_memory
    with excused_to_compile(strategy, program, kind, shards):
        if auto is None:
            done = [(*numbered, result) for numbered, result in zip(group, work(shards), strict=True)]
        elif kind[0] == "evaluate" and plan.evaluates_whole:
            done = [(number, shard, auto.as_a_whole(shard, plan, work, ran_out)) for number, shard in group]
        else:
            done = [
                (number, part, result)
                for number, shard in group
                for part, result in auto.in_parts(shard, lambda part: work([copy.deepcopy(part)])[0], ran_out)
            ]
    progress.tick()
    return done


def outputs_of(
    strategy: FullStrategy,
    source: BatchSource,
    shards: Sequence[Shard],
    phase: str | None,
    cancellation: Cancellation = NEVER,
) -> list[Tree]:
    if source.windows is None:
        return strategy.predict_step([shard.inputs for shard in shards], phase)

    def network(window: np.ndarray) -> np.ndarray:
        cancellation.check()
        return strategy.predict_step([window], phase)[0]

    return [source.windows.run(network, shard.inputs) for shard in shards]
