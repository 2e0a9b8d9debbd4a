"""The data given to `fit`, `evaluate` or `predict`, as streams of batches for this process."""

import math
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain, count, islice
from typing import Any

import numpy as np

from polytrain import tree
from polytrain.data.batch import Batch, Shard
from polytrain.data.datasets import Loader
from polytrain.data.plan import BatchPlan, Layout
from polytrain.data.prefetch import prefetch
from polytrain.data.readers import ArrayReader, Reader, SampleReader, as_pair
from polytrain.errors import PolytrainError, require_count
from polytrain.tree import Part, Tree

DEFAULT_BATCH_SIZE = 32


@dataclass(frozen=True)
class Reading:
    """The settings under which data is read."""

    name: str
    layout: Layout
    seed: int
    float_type: np.dtype
    batch_size: int | None = None
    shuffle: bool = True
    drop_last: bool = False
    needs_targets: bool = True
    parts: tuple[Part, Part] = None, None


class PlannedSource:
    """Arrays or a data set, which polytrain orders, batches and splits itself."""

    example: Tree = None
    """The first inputs, once they were read."""

    def __init__(self, reader: Reader, loader: Loader, reading: Reading) -> None:
        self.reader, self.loader, self.reading = reader, loader, reading
        size = DEFAULT_BATCH_SIZE if reading.batch_size is None else reading.batch_size
        self.batch_size = require_count("batch_size", size)
        self.all_targets: Tree = reader.targets if isinstance(reader, ArrayReader) else None
        order = getattr(loader.data, "order", None)
        self.plan = BatchPlan(
            reader.length,
            self.batch_size,
            reading.seed,
            reading.shuffle,
            reading.drop_last,
            order if callable(order) else None,
            loader.epoch_parts,
        )
        self.steps_per_epoch: int | None = self.plan.steps_per_epoch
        self.windows = loader.windows

    def identity(self) -> dict[str, Any]:
        """What must stay the same for a position in the data to keep its meaning."""
        return {
            "batch_size": self.batch_size,
            "data length": self.reader.length,
            "shuffle": self.reading.shuffle,
            "drop_last": self.reading.drop_last,
            "epoch_parts": self.plan.parts if self.plan.parts > 1 else None,
        }

    def batches(self, step: int, epoch: int, position: int) -> Generator[Batch, None, None]:
        steps = self.plan.steps(self.reading.layout, epoch, position)
        if self.loader.on_device:
            shards, rows, _ = self.reader.train_step(next(self.plan.steps(self.reading.layout, 0, 0)))
            for number, planned in enumerate(steps, step):
                yield Batch(number, shards, rows, planned.ends_epoch, repeats=True)
        with closing(
            prefetch(self.reader.train_step, steps, self.loader.workers, self.loader.processes)
        ) as read:
            for number, (shards, rows, ends_epoch) in enumerate(read, step):
                yield Batch(number, shards, rows, ends_epoch)

    def first_shard(self, training: bool) -> Shard | None:
        if training:
            return self.reader.train_shard(next(self.plan.steps(self.reading.layout, 0, 0)).rows[0][0])
        return self.reader.eval_shards(np.arange(min(self._eval_rows(), self.reader.length)))[0]

    def eval_shards(self) -> Generator[tuple[int, Shard], None, None]:
        """This process's shards, each with a number that sorts all processes' shards into the data's order."""
        layout, rows, length = self.reading.layout, self._eval_rows(), self.reader.length
        starts = range(layout.rank * rows, length, layout.processes * rows)
        jobs = (np.arange(start, min(start + rows, length)) for start in starts)
        with closing(
            prefetch(self.reader.eval_shards, jobs, self.loader.workers, self.loader.processes)
        ) as read:
            for start, shards in zip(starts, read, strict=True):
                yield from enumerate(shards, start)

    def dealt_shards(self, batches: int, rank: int, processes: int) -> Iterator[Shard]:
        """This process's share of the first `batches` training batches, each whole."""
        steps = islice(
            self.plan.steps(Layout(), 0, 0), rank, min(batches, self.plan.steps_per_epoch), processes
        )
        rows = (step.rows[0][0] for step in steps)
        return prefetch(self.reader.train_shard, rows, self.loader.workers, self.loader.processes)

    def _eval_rows(self) -> int:
        layout = self.reading.layout
        if self.loader.batch_size is not None:
            return math.ceil(self.loader.batch_size / layout.replicas)
        return math.ceil(self.batch_size / (layout.accumulate * layout.replicas))


class ReadySource:
    """The user's own loader. Each of its batches is one replica's micro-batch."""

    all_targets = windows = None
    example: Tree = None

    def __init__(self, loader: Iterable[Any], reading: Reading) -> None:
        self.loader, self.reading = loader, reading
        self._window = reading.layout.accumulate * reading.layout.local_replicas
        try:
            self.length: int | None = len(loader)  # type: ignore[arg-type]
        except TypeError:
            self.length = None
        self.steps_per_epoch = None if self.length is None else math.ceil(self.length / self._window)
        self.runs_once = isinstance(loader, Iterator)
        self._peeked: Iterator[Shard] | None = None

    def identity(self) -> dict[str, Any]:
        layout = self.reading.layout
        return {"data length": self.length, "accumulate": layout.accumulate, "replicas": layout.replicas}

    def match_lengths(self, lengths: list[int | None]) -> None:
        """Make this process take as many steps, of as many passes, as the one with the longest loader."""
        known = [length for length in lengths if length is not None]
        if len(known) < len(lengths):
            raise PolytrainError(
                f"{self.reading.name} has no length, so the processes cannot agree where an epoch ends. Give the "
                "loader a __len__, or pass the data set itself."
            )
        self.length = max(known)
        self.steps_per_epoch = math.ceil(self.length / self._window)

    def batches(self, step: int, epoch: int, position: int) -> Generator[Batch, None, None]:
        layout, steps = self.reading.layout, count(step)
        for current in count(epoch):
            shards = self._padded(self._shards(current))
            shards = islice(shards, position * self._window if current == epoch else 0, None)
            window = list(islice(shards, self._window))
            if not window:
                raise PolytrainError(
                    f"{self.reading.name} gave no batches in epoch {current + 1}. A generator runs only once: pass "
                    "an object whose __iter__ starts afresh."
                )
            while window:
                following = list(islice(shards, self._window))
                rows = sum(tree.count_rows(shard.inputs) for shard in window if shard.live) * layout.processes
                window += [window[0]._replace(live=False)] * (-len(window) % layout.local_replicas)
                starts = range(0, len(window), layout.local_replicas)
                micro_batches = [window[start : start + layout.local_replicas] for start in starts]
                yield Batch(next(steps), micro_batches, rows, not following, layout.processes == 1)
                window = following

    def first_shard(self, training: bool) -> Shard | None:
        shards = self._shards(None)
        first = next(shards, None)
        if first is None and (training or self.reading.layout.processes == 1):
            raise _empty(self.reading.name)
        # The pass that was started is used, so that looking costs no batch and draws no random number.
        self._peeked = chain([first] if first else [], shards)
        return first

    def eval_shards(self) -> Generator[tuple[int, Shard], None, None]:
        yield from enumerate(self._shards(None))

    def dealt_shards(self, batches: int, rank: int, processes: int) -> Iterator[Shard]:
        return islice(self._shards(None), len(range(rank, batches, processes)))

    def _shards(self, epoch: int | None) -> Iterator[Shard]:
        peeked, self._peeked = self._peeked, None
        if peeked is not None and (not epoch or self.runs_once):
            return peeked
        sampler: Any = getattr(self.loader, "sampler", None)
        if epoch is not None and hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)
        reading = self.reading
        return (
            Shard(
                *as_pair(
                    batch,
                    reading.float_type,
                    reading.needs_targets,
                    f"A batch of {reading.name}",
                    reading.parts,
                )
            )
            for batch in self.loader
        )

    def _padded(self, shards: Iterator[Shard]) -> Iterator[Shard]:
        given, shard = 0, None
        for given, shard in enumerate(shards, 1):  # noqa: B007
            yield shard
        if shard is not None and self.reading.layout.processes > 1:
            yield from [shard._replace(live=False)] * ((self.length or 0) - given)


@dataclass
class _IndexedBatches:
    """A Keras `PyDataset`, whose items are whole batches."""

    batches: Any

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Any]:
        yield from (self.batches[index] for index in range(len(self)))
        self.batches.on_epoch_end()


Source = PlannedSource | ReadySource


def open_source(data: Any, reading: Reading) -> Source:
    if not reading.needs_targets and _is_nested_numbers(data):
        data = np.array(data)
    loader = data if isinstance(data, Loader) else Loader(data, workers=0 if _is_arrays(data) else 1)
    data, name, reading = loader.data, reading.name, replace(reading, parts=(loader.inputs, loader.targets))
    reader: Reader
    if _is_arrays(data):
        if reading.needs_targets and not (isinstance(data, tuple) and len(data) == 2):
            raise PolytrainError(f"{name} must be a pair (inputs, targets), but it is {tree.describe(data)}.")
        inputs, targets = data if reading.needs_targets else (data, None)
        if reading.needs_targets and targets is None:
            raise PolytrainError(
                f"{name} has None for its targets. To learn the inputs themselves, pass (x, x)."
            )
        reader = ArrayReader(inputs, targets, reading.float_type, name)
    elif isinstance(data, (str, bytes)) or hasattr(data, "__fspath__"):
        raise PolytrainError(f"{name} is the path {str(data)!r}. Open it with a reader from polytrain.data.")
    elif hasattr(data, "on_epoch_end"):
        return ReadySource(_IndexedBatches(data), reading)
    elif hasattr(data, "__len__") and (hasattr(data, "__getitem__") or hasattr(data, "sample")):
        reader = SampleReader(
            data, reading.seed, reading.float_type, name, reading.needs_targets, reading.parts
        )
    elif isinstance(data, Iterable):
        return ReadySource(data, reading)
    else:
        raise PolytrainError(
            f"{name} is of type {type(data).__name__}. Give a tuple of arrays, a data set with __len__ and "
            "__getitem__, or a loader of ready batches."
        )
    if not reader.length:
        raise _empty(name)
    return PlannedSource(reader, loader, reading)


def _is_arrays(data: Any) -> bool:
    return isinstance(data, (tuple, dict)) or hasattr(data, "__array__")


def _is_nested_numbers(data: Any) -> bool:
    return (
        isinstance(data, list)
        and bool(data)
        and (isinstance(data[0], (int, float)) or _is_nested_numbers(data[0]))
    )


def _empty(name: str) -> PolytrainError:
    return PolytrainError(f"{name} is empty. Give at least one sample.")
