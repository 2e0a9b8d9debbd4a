"""Evaluation with a loss that has collectives of its own, which all replicas must enter with batches of one size."""

from collections.abc import Callable, Iterator

import numpy as np

from polytrain.data.loading import device_tensors
from polytrain.distributed import progress
from polytrain.evaluation.passes import Round, SourcePass
from polytrain.losses.base import weight_of
from polytrain.losses.model_loss import Computed
from polytrain.step.values import Scored
from polytrain.utils import tree
from polytrain.utils.tree import Tree


def scores(
    runner: SourcePass, rounds: Iterator[Round], check: Callable[[Tree], None]
) -> Iterator[tuple[tuple[int, int], Scored]]:
    """A short batch is filled with its own rows, as `DistributedSampler` would fill it. The metrics never see those."""
    strategy, spare = runner.strategy, runner.source.first_shard(training=False)
    while True:
        group = [(number, device_tensors.on_host(shard)) for number, shard in next(rounds, [])]
        lengths = [tree.count_rows(shard.targets) for _, shard in group]
        if not (most := max(strategy.gather(max(lengths, default=0)))):
            return
        shards = [shard for _, shard in group] + [spare] * (strategy.local_replicas - len(group))
        filled = [_resized(shard[:2], most) for shard in shards if shard is not None]
        outputs = strategy.predict_step([inputs for inputs, _ in filled], runner.phase)
        scored = [strategy.score(given, targets) for given, (_, targets) in zip(outputs, filled, strict=True)]
        progress.tick()
        for (number, shard), rows, given, (sums, weights, reduced) in zip(
            group, lengths, outputs, scored, strict=False
        ):
            check(shard.targets)
            if rows < most and reduced:
                counted = _resized(given.outputs if isinstance(given, Computed) else given, rows)
                reduced = strategy.score(Computed({}, counted), shard.targets).reduced
            share = rows / most
            shares = {term: weight_of(term, weights) * share for term in sums}
            yield (number, rows), Scored({term: total * share for term, total in sums.items()}, shares, reduced)


def _resized(batch: Tree, rows: int) -> Tree:
    return tree.map_leaves(lambda leaf: leaf[np.arange(rows) % len(leaf)] if np.ndim(leaf) else leaf, batch)
