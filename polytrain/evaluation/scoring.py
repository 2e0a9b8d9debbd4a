"""Scores a model on a source."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import chain

import numpy as np

from polytrain.data.loading.device_tensors import Downloads
from polytrain.data.loading.source import BatchSource
from polytrain.distributed.cancellation import NEVER, Cancellation
from polytrain.distributed.replicas import share_buffers
from polytrain.evaluation import lockstep
from polytrain.evaluation.passes import Round, SourcePass, T
from polytrain.evaluation.tally import DeferredMetrics, Tally
from polytrain.step.program import Program
from polytrain.step.strategies.capabilities import FullStrategy
from polytrain.step.values import Scored
from polytrain.utils import tree
from polytrain.utils.tree import Tree

_MOST_UNREAD_BYTES = 2**26
TargetCheck = Callable[[Tree], None]


def evaluate(
    strategy: FullStrategy,
    program: Program,
    source: BatchSource,
    phase: str | None,
    check: TargetCheck,
    deferred: DeferredMetrics | None = None,
    cancellation: Cancellation = NEVER,
) -> dict[str, Tree]:
    """Given `deferred`, metrics that ask for the background are left in it."""
    share_buffers(strategy, program)
    tally, runner = Tally(program), SourcePass(strategy, program, source, phase, cancellation)

    def score(group: Round) -> Iterator[tuple[tuple[int, int], Scored]]:
        cancellation.check()
        for _, shard in group:
            check(shard.targets)
        for number, shard, scored in runner.run(group, runner.scores):
            yield (number, tree.count_rows(shard.targets) if tally.keeps_batches else 0), scored

    with (
        cancellation.possible(),
        program.whole_batch.evaluating_in(source.parts_of_batch),
        closing(runner.rounds()) as rounds,
    ):
        if program.whole_batch.evaluates_together:
            results = lockstep.scores(runner, rounds, check)
        else:
            results = _read_late(strategy, chain.from_iterable(map(score, rounds)))
        for (number, rows), scored in results:
            tally.add(scored)
            if tally.keeps_batches:
                tally.add_to_batch(str(source.batch_of(number)), scored, rows)
    if isinstance(check, Downloads):
        check.finish()
    return tally.result(strategy, source.counted_processes(), deferred)


def _read_late(strategy: FullStrategy, results: Iterable[tuple[T, Scored]]) -> Iterator[tuple[T, Scored]]:
    """Scores that are on a device are read together: at the end, or when they take too much room there."""
    results = iter(results)
    while True:
        keys, scores, size = [], [], 0
        for key, scored in results:
            keys.append(key)
            scores.append(scored)
            unread = (leaf for leaf in tree.leaves(scored) if not isinstance(leaf, (np.ndarray, np.generic)))
            size += sum(getattr(leaf, "nbytes", 0) for leaf in unread)
            if not 0 < size < _MOST_UNREAD_BYTES:
                break
        if not keys:
            return
        yield from zip(keys, strategy.to_host(scores), strict=True)
