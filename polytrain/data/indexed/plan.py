"""Which samples each replica sees at each step: a pure function of the seed, the epoch and the position."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import numpy as np

from polytrain.data.loading.device_tensors import as_numpy
from polytrain.data.loading.source import ReplicaLayout
from polytrain.errors import PolytrainError
from polytrain.utils import seeding

# Batch norm refuses a single row.
_PADDING_ROWS = 2


def _split(layout: ReplicaLayout, rows: int, batch_size: int) -> list[list[range]]:
    """This process's rows by micro-batch, then by local replica. A short batch has fewer micro-batches."""
    local = range(layout.rank * layout.local_replicas, (layout.rank + 1) * layout.local_replicas)
    micro_batches = [_share(range(batch_size), layout.accumulate, part) for part in range(layout.accumulate)]
    filled = [micro for full in micro_batches if (micro := range(full.start, min(full.stop, rows)))]
    return [[_share(micro, layout.replicas, replica) for replica in local] for micro in filled]


def _share(rows: range, parts: int, part: int) -> range:
    size, extra = divmod(len(rows), parts)
    start = part * size + min(part, extra)
    return rows[start : start + size + (part < extra)]


class ShardRows(NamedTuple):
    """The samples of one shard. Row `i` is drawn with the generator of `(epoch, first_position + i)`."""

    indices: np.ndarray
    epoch: int
    first_position: int
    valid: bool = True


class PlannedStep(NamedTuple):
    rows: list[list[ShardRows]]
    size: int
    ends_epoch: bool


@dataclass(frozen=True)
class BatchPlan:
    length: int
    batch_size: int
    seed: int
    shuffle: bool = True
    drop_last: bool = False
    order: Callable[[np.random.Generator], np.ndarray] | None = None
    """Draws the `length` indices of a shuffled epoch. By default a permutation."""
    parts: int = 1
    """The epochs that one pass is cut into. The last few samples of a pass that they do not divide are left out."""

    @property
    def epoch_length(self) -> int:
        return self.length // self.parts

    def __post_init__(self) -> None:
        if not self.steps_per_epoch:
            raise PolytrainError(
                f"batch_size is {self.batch_size}, but an epoch has only {self.epoch_length} training samples, and a short "
                f"batch is dropped. Set batch_size={self.epoch_length} or less."
            )

    @property
    def steps_per_epoch(self) -> int:
        whole, rest = divmod(self.epoch_length, self.batch_size)
        return whole + (rest > 0 and not self.drop_last)

    def indices(self, epoch: int) -> np.ndarray:
        whole, part = divmod(epoch, self.parts)
        return self._pass(whole)[part * self.epoch_length : (part + 1) * self.epoch_length]

    def _pass(self, number: int) -> np.ndarray:
        if not self.shuffle:
            return np.arange(self.length)
        rng = seeding.order_rng(self.seed, number)
        indices = rng.permutation(self.length) if self.order is None else as_numpy(self.order(rng))
        if len(indices) != self.length:
            raise PolytrainError(
                f"The data set's order() gave {len(indices)} indices. It must give {self.length}."
            )
        return indices

    def steps(self, layout: ReplicaLayout, epoch: int, position: int) -> Iterator[PlannedStep]:
        """Every step from batch number `position` of `epoch` on, without end."""
        last = self.steps_per_epoch - 1
        last_size = min(self.batch_size, self.epoch_length - last * self.batch_size)
        splits = {size: _split(layout, size, self.batch_size) for size in (self.batch_size, last_size)}
        for current in count(epoch):
            indices = self.indices(current)
            for number in range(position if current == epoch else 0, last + 1):
                start, size = number * self.batch_size, last_size if number == last else self.batch_size
                rows = [[_rows(indices, current, start, part) for part in micro] for micro in splits[size]]
                yield PlannedStep(rows, size, number == last)


def _rows(indices: np.ndarray, epoch: int, start: int, part: range) -> ShardRows:
    if not part:
        return ShardRows(
            np.resize(indices[start : start + _PADDING_ROWS], _PADDING_ROWS), epoch, start, valid=False
        )
    return ShardRows(indices[start + part.start : start + part.stop], epoch, start + part.start)
