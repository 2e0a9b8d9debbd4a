"""`accumulate="auto"`: cuts batches into smaller parts once memory has run out."""

from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

from polytrain.data.loading import device_tensors
from polytrain.data.loading.batch import Batch, Shard, copy_of
from polytrain.errors import PolytrainError
from polytrain.step.whole_batch.plan import WholeBatchPlan
from polytrain.utils import tree
from polytrain.utils.tree import Items, Tree

T = TypeVar("T")

AUTO = "auto"
OTHER_WAYS = 'Use precision="bf16", smaller inputs, a smaller model, or strategy="fsdp" on more devices.'


class OutOfMemory(Exception):
    """All processes raise this from `train_step` together, once they have undone the step."""


class AutoAccumulate:
    """The most rows that one replica takes at once. None stands for as many as it is given."""

    def __init__(self) -> None:
        self.size: int | None = None
        self.eval_size: int | None = None
        self.proven_bytes = 0
        """The size of the largest batch that has fitted."""

    def evaluation_parts(self, rows: int) -> int:
        return -(-rows // (self.eval_size or rows))

    def split(self, batch: Batch, most_rows: int, pads: bool) -> Batch:
        """`most_rows` is that of the largest shard of any replica. With `pads`, all get as many micro-batches."""
        if self.size is None or most_rows <= self.size:
            return batch
        count, columns = -(-most_rows // self.size), []
        for shard in batch.shards[0]:
            parts = _cut(shard, count)
            columns.append(parts + [parts[0]._replace(valid=False)] * (count - len(parts)) * pads)
        return batch._replace(shards=list(map(list, zip(*columns, strict=True))), repeats=False)

    def in_parts(
        self, shard: Shard, work: Callable[[Shard], T], is_out_of_memory: Callable[[BaseException], bool]
    ) -> Iterator[tuple[Shard, T]]:
        """Each part with its result, for work that changes nothing and needs no other replica."""
        waiting = [shard]
        while waiting:
            rows = rows_of(part := waiting.pop(0))
            if self.eval_size is not None and rows > self.eval_size:
                waiting[:0] = _cut(part, -(-rows // self.eval_size))
                continue
            try:
                result = work(part)
            except Exception as error:
                if not _ran_out(error, is_out_of_memory):
                    raise
            else:
                yield part, result
                continue
            self.eval_size = halved(rows)
            waiting.insert(0, part)

    def as_a_whole(
        self,
        shard: Shard,
        plan: WholeBatchPlan,
        work: Callable[[list[Shard]], list[T]],
        is_out_of_memory: Callable[[BaseException], bool],
    ) -> T:
        """For a loss that must see all of the shard, so that only the model's calls may be cut."""
        rows = rows_of(shard)
        while True:
            parts = max(plan.evaluation_parts, self.evaluation_parts(rows))
            try:
                with plan.evaluating_in(parts):
                    return work([copy_of(shard)])[0]
            except Exception as error:
                if not _ran_out(error, is_out_of_memory):
                    raise
            self.eval_size = halved(-(-rows // parts))


def _ran_out(error: Exception, is_out_of_memory: Callable[[BaseException], bool]) -> bool:
    return is_out_of_memory(error) or bool(error.__cause__ and is_out_of_memory(error.__cause__))


def halved(rows: int) -> int:
    if rows == 1:
        raise PolytrainError(f"The device runs out of memory even for one sample at a time. {OTHER_WAYS}")
    return -(-rows // 2)


def rows_of(shard: Shard) -> int:
    return tree.count_rows(shard.inputs)


def _cut(shard: Shard, count: int) -> list[Shard]:
    """Into `count` parts of nearly one size, or into single rows if it has fewer."""
    rows = rows_of(shard)
    parts = np.array_split(np.arange(rows), min(count, rows))
    return [
        Shard(*some_rows(shard[:2], slice(part[0], part[-1] + 1), rows))._replace(valid=shard.valid)
        for part in parts
    ]


def some_rows(batch: Tree, rows: slice | list[int], length: int) -> Tree:
    def part(leaf: Tree) -> Tree:
        is_array = isinstance(leaf, np.ndarray) or device_tensors.is_on_device(leaf)
        if is_array and not leaf.ndim:
            return leaf
        if not (is_array or isinstance(leaf, Items)) or len(leaf) != length:
            raise PolytrainError(
                f"The device ran out of memory, and a batch of {tree.describe(batch)} cannot be cut, as not all its "
                "parts have one row for each sample. Make the batches smaller, and set accumulate to a number."
            )
        return Items(leaf[row] for row in np.arange(length)[rows]) if isinstance(leaf, Items) else leaf[rows]

    def visit(branch: Tree) -> Tree:
        if isinstance(branch, Items):
            return part(branch)
        if isinstance(branch, (tuple, list)):
            parts = list(map(visit, branch))
            return type(branch)(*parts) if hasattr(branch, "_fields") else type(branch)(parts)
        if type(branch) is dict:
            return {key: visit(value) for key, value in branch.items()}
        return tree.map_leaves(part, branch)

    return visit(batch)
