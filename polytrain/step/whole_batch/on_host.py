"""For a strategy that cannot split the model's calls: each replica is given the whole batch."""

from collections.abc import Callable

import numpy as np

from polytrain.data.loading import device_tensors
from polytrain.data.loading.batch import Batch, Shard
from polytrain.errors import PolytrainError
from polytrain.step.whole_batch.pieces import BY_PARTS
from polytrain.step.whole_batch.plan import WholeBatchPlan
from polytrain.utils import tree
from polytrain.utils.tree import Tree


def joined(batch: Batch, plan: WholeBatchPlan, gather: Callable[[Tree], list[Tree]]) -> Batch:
    if (split := plan.split_of(batch, gather)) is None or split.is_whole:
        return batch
    if split.is_ragged or not split.has_rows or plan.communicates:
        raise PolytrainError(
            f"The loss must see the whole batch, and this strategy cannot join micro-batches such as these. {BY_PARTS}"
        )
    first = batch.shards[0][0]
    local = [
        [tree.leaves(device_tensors.on_host(shard[:2])) for shard in row if shard.valid] for row in batch.shards
    ]
    parts = [part for row in zip(*gather(local), strict=True) for process in row for part in process]
    whole = Shard(*tree.with_leaves(first[:2], map(np.concatenate, zip(*parts, strict=True))))
    rows = sum(map(sum, split.rows)) * len(split.rows[0])
    return batch._replace(shards=[[whole] * len(batch.shards[0])], rows=rows, repeats=False)
