"""The data given to `fit`, `evaluate` or `predict`, as streams of batches for this process."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import count, islice
from typing import Any

import numpy as np

from polytrain.data.iterables.passes import GroupedSamples, IndexedBatches
from polytrain.data.iterables.sharing import require_same_samples
from polytrain.data.iterables.source import IterableSource
from polytrain.data.loading import device_tensors, fingerprints, generators, holdings, lists
from polytrain.data.loading.batch import Batch, Shard
from polytrain.data.loading.collation import (
    PAIR,
    ArrayReader,
    Parts,
    Reader,
    SampleReader,
    WholeArrayReader,
    empty_error,
    for_samples,
    stacked,
)
from polytrain.data.loading.loader import Loader
from polytrain.data.loading.plan import BatchPlan, Layout
from polytrain.data.loading.read_ahead import ReadAhead
from polytrain.data.loading.sample_weights import Weighted
from polytrain.errors import PolytrainError, require_count
from polytrain.utils import tree
from polytrain.utils.tree import Tree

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
    parts: Parts = PAIR
    collate: Callable[[list[Any]], Any] | None = None
    sharded: bool | None = None
    repeatable: bool = True
    keeps_tensors: bool = False
    """Whether data that is on a GPU stays there. A source's first shard, for trials, is always on the host."""
    trial: lists.Trial = lambda inputs: None
    gather: Callable[[Any], list[Any]] = lambda value: [value]
    """The strategy's."""
    epoch: int | None = None
    """For training data, the epoch that the run is in."""
    step_generators: Callable[[], generators.Sources] = dict
    """Those that the model and the loss hold."""


class PlannedSource:
    """Arrays or a data set, which polytrain orders, batches and splits itself."""

    example: Tree = None
    """The first inputs, once they were read."""
    row_indices = None
    trains_whole = False
    """Whether each replica reads all of a training batch, as one shard."""
    evaluates_whole = False
    """Whether an evaluation takes whole batches, which are dealt out among the replicas."""

    def __init__(self, reader: Reader, loader: Loader, reading: Reading) -> None:
        self.reader, self.loader, self.reading = reader, loader, reading
        size = DEFAULT_BATCH_SIZE if reading.batch_size is None else reading.batch_size
        self.batch_size = require_count("batch_size", size)
        self.all_targets: Tree = reader.targets if isinstance(reader, ArrayReader) else None
        self.plan = self._plan()
        self.steps_per_epoch: int | None = self.plan.steps_per_epoch
        self.windows = loader.windows
        self.is_watched = False
        """Whether hooks of the user's run, which may change the data."""
        self._epoch: int | None = None

    def _plan(self) -> BatchPlan:
        reading, order = self.reading, getattr(self.loader.data, "order", None)
        return BatchPlan(
            self.reader.length,
            self.batch_size,
            reading.seed,
            reading.shuffle,
            reading.drop_last,
            order if callable(order) else None,
            self.loader.epoch_parts,
        )

    def identity(self) -> dict[str, Any]:
        """What must stay the same for a position in the data to keep its meaning."""
        return {
            "batch_size": self.batch_size,
            "data length": self.plan.length,
            "shuffle": self.reading.shuffle,
            "drop_last": self.reading.drop_last,
            "epoch_parts": self.plan.parts if self.plan.parts > 1 else None,
        }

    @cached_property
    def fingerprint(self) -> fingerprints.Fingerprint | None:
        """Ask for it before `batches`, as hooks may change the data and threads then read it."""
        is_by_epoch = self.reading.epoch and holdings.with_set_epoch(self.loader)
        return None if is_by_epoch else fingerprints.of(self.reader)

    def batches(self, step: int, epoch: int, position: int) -> Generator[Batch, None, None]:
        layout = Layout() if self.trains_whole else self.reading.layout
        copies = self.reading.layout.local_replicas // layout.local_replicas
        if self.loader.on_device:
            shards, rows, _ = self.reader.train_step(next(self.plan.steps(layout, 0, 0)))
            shards = [shards[0] * copies] if copies > 1 else shards
            for number, planned in enumerate(self.plan.steps(layout, epoch, position), step):
                yield Batch(number, shards, rows, planned.ends_epoch, repeats=True)
        is_fixed, numbers = self._is_fixed(), count(step)
        with closing(self._read_ahead(self.reader.train_step)) as ahead:
            for current in count(epoch):
                self._set_epoch(current)
                self.reader.refresh()
                plan = self._plan()
                if position >= plan.steps_per_epoch:
                    raise PolytrainError(
                        f"The run stopped {position} steps into an epoch, but {self.reading.name.lower()} now has only "
                        f"{plan.steps_per_epoch}. If a hook changes its length, let the hook's on_start do so again."
                    )
                # The next epoch is not read before this one has ended, as the data may be changed then.
                steps = islice(
                    plan.steps(layout, current, position), None if is_fixed else plan.steps_per_epoch - position
                )
                with closing(ahead.read(steps, is_last=is_fixed)) as read:
                    for shards, rows, ends_epoch in read:
                        shards = [shards[0] * copies] if copies > 1 else shards
                        # A collate function may make any number of rows.
                        yield Batch(next(numbers), shards, rows, ends_epoch, self.reading.collate is None)
                position = 0

    def _is_fixed(self) -> bool:
        """Whether nothing but polytrain's own code has the data in hand."""
        data = self.loader.data
        is_plain = isinstance(self.reader, ArrayReader) or type(data).__module__.startswith("polytrain.")
        is_lazy = isinstance(self.reader, ArrayReader) and not self.loader.workers
        return is_lazy or (is_plain and not (self.is_watched or holdings.with_set_epoch(self.loader)))

    def _set_epoch(self, epoch: int) -> None:
        if epoch != self._epoch and not isinstance(self.reader, ArrayReader):
            holdings.set_epoch(self.loader, epoch)
        self._epoch = epoch

    def first_shard(self, training: bool) -> Shard | None:
        if self.reading.epoch is not None and self._epoch is None:
            self._set_epoch(self.reading.epoch)
        with self.reader.looking_for_draws():
            if training:
                shard = self.reader.train_shard(next(self.plan.steps(self.reading.layout, 0, 0)).rows[0][0])
            else:
                shard = self.reader.eval_shards(np.arange(min(self._eval_rows(), self.reader.length)))[0]
        return device_tensors.on_host(shard)

    def eval_shards(self) -> Generator[tuple[int, Shard], None, None]:
        """This process's shards, each with a number that sorts all processes' shards into the data's order."""
        self.reader.refresh()
        layout, rows, length = self.reading.layout, self._eval_rows(), self.reader.length
        starts = range(layout.rank * rows, length, layout.processes * rows)
        jobs = (np.arange(start, min(start + rows, length)) for start in starts)
        with closing(self._read(self.reader.eval_shards, jobs)) as read:
            for start, shards in zip(starts, read, strict=True):
                yield from enumerate(shards, start)

    def batch_of(self, row: int) -> int:
        return row // (self.loader.batch_size or self.batch_size)

    def counted_processes(self) -> int:
        return self.reading.layout.processes

    def dealt_shards(self, batches: int, rank: int, processes: int) -> Iterator[Shard]:
        """This process's share of the first `batches` training batches, each whole."""
        steps = islice(
            self.plan.steps(Layout(), 0, 0), rank, min(batches, self.plan.steps_per_epoch), processes
        )
        rows = (step.rows[0][0] for step in steps)
        return self._read(self.reader.train_shard, rows)

    def _read(self, work: Callable[[Any], Any], jobs: Iterable[Any]) -> Generator[Any, None, None]:
        with closing(self._read_ahead(work)) as ahead:
            yield from ahead.read(jobs)

    def _read_ahead(self, work: Callable[[Any], Any]) -> ReadAhead:
        return ReadAhead(self.reader, work, self.loader, self.reading.name)

    def _eval_rows(self) -> int:
        layout = self.reading.layout
        if self.evaluates_whole:
            return self.loader.batch_size or self.batch_size
        if self.loader.batch_size is not None:
            return math.ceil(self.loader.batch_size / layout.replicas)
        return math.ceil(self.batch_size / (layout.accumulate * layout.replicas))


Source = PlannedSource | IterableSource


def open_source(data: Any, reading: Reading) -> Source:
    if isinstance(data, Loader):
        loader = data if data.batched else replace(data, data=_with_lists_read(data.data, reading))
    else:
        data = _with_lists_read(data, reading)
        loader = Loader(data, workers=0 if _is_arrays(data) else 1)
    data, name = loader.data, reading.name
    if type(data).__name__.endswith("DatasetDict"):
        raise PolytrainError(
            f"{name} holds several splits. Pass one of them, such as data[{next(iter(data))!r}]."
        )
    parts = reading.parts._replace(inputs=loader.inputs, targets=loader.targets)
    reading = replace(
        reading,
        parts=parts,
        sharded=loader.sharded,
        repeatable=loader.repeatable,
        collate=for_samples(loader.collate) or reading.collate,
    )
    is_indexed = hasattr(data, "__len__") and (hasattr(data, "__getitem__") or hasattr(data, "sample"))
    if _is_stream_of_samples(loader, reading, is_indexed):
        return IterableSource(_grouped(loader, reading), reading)
    if loader.collate is not None and (loader.batched or _is_arrays(data)):
        raise PolytrainError(
            f"{name} has no samples to collate, as it is arrays or ready batches. Leave collate out."
        )
    if hasattr(data, "on_epoch_end"):
        return IterableSource(IndexedBatches(data), reading)
    if loader.batched:
        return IterableSource(data if isinstance(data, Iterable) else IndexedBatches(data), reading)
    reader: Reader
    if _is_arrays(data) and parts.is_whole(data):
        if parts.are_picked:
            data = tree.part(data, parts.inputs, "inputs"), tree.part(data, parts.targets, "targets")
        reader = WholeArrayReader(data, reading.float_type, name, parts.text)
    elif _is_arrays(data):
        if reading.needs_targets and not (isinstance(data, tuple) and len(data) == 2):
            raise PolytrainError(
                f"{name} must be a pair (inputs, targets), or (inputs, targets, sample_weight), but it is "
                f"{tree.describe(data)}."
            )
        inputs, targets = data if reading.needs_targets else (data, None)
        if reading.needs_targets and targets is None:
            raise PolytrainError(
                f"{name} has None for its targets. To learn the inputs themselves, pass (x, x)."
            )
        reader = ArrayReader(inputs, targets, reading.float_type, name, parts.text)
    elif isinstance(data, (str, bytes)) or hasattr(data, "__fspath__"):
        raise PolytrainError(f"{name} is the path {str(data)!r}. Open it with a reader from polytrain.data.")
    elif is_indexed:
        keeps = reading.keeps_tensors and not loader.processes and loader.windows is None
        reader = SampleReader(
            data,
            reading.seed,
            reading.float_type,
            name,
            reading.needs_targets,
            parts,
            reading.collate,
            keeps,
            reading.step_generators,
        )
    elif isinstance(data, Iterable):
        return IterableSource(data, reading)
    else:
        raise PolytrainError(
            f"{name} is of type {type(data).__name__}. Give a tuple of arrays, a data set with __len__ and "
            "__getitem__, or a loader of ready batches."
        )
    if not reader.length:
        raise empty_error(name)
    if reading.layout.processes > 1:
        require_same_samples(reader, reading)
    return PlannedSource(reader, loader, reading)


def _is_stream_of_samples(loader: Loader, reading: Reading, is_indexed: bool) -> bool:
    kinds = {f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(loader.data).__mro__}
    is_stream = not kinds.isdisjoint({"torch.IterableDataset", "datasets.IterableDataset"})
    if (
        loader.batched
        or not isinstance(loader.data, Iterable)
        or _is_arrays(loader.data)
        or (is_indexed and not is_stream)
    ):
        return False
    if loader.collate is not None and hasattr(loader.data, "collate_fn"):
        raise PolytrainError(
            f"{reading.name} is a loader, which collates its own batches. Give it the collate function."
        )
    # Hugging Face's streams give samples, but 0.1.0 took one that had been batched by hand as it was.
    is_hubs = "datasets.IterableDataset" in kinds and (reading.batch_size or reading.parts.whole) is not None
    return loader.batched is False or loader.collate is not None or is_hubs


def _grouped(loader: Loader, reading: Reading) -> GroupedSamples:
    size = require_count("batch_size", loader.batch_size or reading.batch_size or DEFAULT_BATCH_SIZE)
    shards = reading.layout.accumulate * reading.layout.replicas
    if size % shards:
        raise PolytrainError(
            f"{reading.name} is a stream, so batch_size={size} must divide among its {shards} micro-batches and "
            f"replicas. Set batch_size={math.ceil(size / shards) * shards}."
        )
    collate = reading.collate or partial(stacked, float_type=reading.float_type, text=reading.parts.text)
    return GroupedSamples(loader.data, size // shards, reading.drop_last, collate)


def _with_lists_read(data: Any, reading: Reading) -> Any:
    if isinstance(data, Mapping) and not isinstance(data, dict) and all(isinstance(key, str) for key in data):
        data = dict(data)  # as a tokenizer gives it
    if reading.parts.is_whole(data) and _is_arrays(data):
        return data
    if reading.needs_targets:
        if not isinstance(data, tuple) or len(data) not in (2, 3):
            return data
        inputs, targets = lists.read_pair(data[0], data[1], reading.trial)
        if len(data) == 2 or data[2] is None:
            return inputs, targets
        return inputs, Weighted(targets, lists.read_weights(data[2], targets))
    if _is_nested_numbers(data):
        return np.array(data)
    # A list of tuples or dicts holds samples.
    if isinstance(data, (tuple, dict)) or (type(data) is list and all(hasattr(own, "shape") for own in data)):
        return lists.read_inputs(data, reading.trial)
    return data


def _is_arrays(data: Any) -> bool:
    return isinstance(data, (tuple, dict)) or hasattr(data, "__array__")


def _is_nested_numbers(data: Any) -> bool:
    return (
        isinstance(data, list)
        and bool(data)
        and (isinstance(data[0], (int, float)) or _is_nested_numbers(data[0]))
    )
