"""A loader of the user's own, as streams of batches for this process."""

import math
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import cached_property
from itertools import count, islice

from polytrain.data.iterables import probing
from polytrain.data.iterables.bookmark import Bookmark
from polytrain.data.iterables.passes import Passes
from polytrain.data.iterables.sharing import PassContents, SharedDataset, checksum_of_rows
from polytrain.data.iterables.user_loader import UserLoader
from polytrain.data.loading import holdings
from polytrain.data.loading.batch import Batch, Shard
from polytrain.data.loading.collation import empty_error
from polytrain.data.loading.fingerprints import Fingerprint
from polytrain.data.loading.loader import is_same_data
from polytrain.data.loading.source import BatchSource, Reading
from polytrain.errors import PolytrainError, require_count, warn
from polytrain.utils import tree


class IterableSource(BatchSource):
    """Each of its batches is one replica's micro-batch. If it gives samples, `samples_per_step` groups them."""

    has_ready_batches = True

    def __init__(self, loader: UserLoader, reading: Reading, samples_per_step: int | None = None) -> None:
        self.loader, self.reading, self.batch_size = loader.data, reading, reading.batch_size
        self.dataset = loader.data if isinstance(loader.data, (list, tuple)) else loader.dataset
        self._loader, self._gives_batches = loader, samples_per_step is None
        rows = None if samples_per_step is None else _rows_of_shard(samples_per_step, reading)
        self._passes = passes = Passes(loader, reading, rows)
        self.runs_once, self.is_endless = loader.runs_once, passes.length is None and loader.is_endless()
        self._length = passes.length
        self._set_local_length(passes.length)
        self.bookmark = Bookmark(passes, self._training_shards)
        is_shared = reading.layout.processes > 1 and self._gives_batches
        self._shared = SharedDataset.find(loader, reading) if is_shared else None
        self._is_dealt = False
        """Whether each process has all of the loader, and trains on every n-th batch."""
        self._contents: PassContents | None = None
        self._has_agreed = reading.layout.processes == 1
        is_dataset = any("Dataset" in kind.__name__ for kind in type(loader.data).__mro__)
        if is_dataset and self._gives_batches and not loader.has_epoch_calls:
            self.advice = "Its items are taken for batches. For samples, pass data.Loader(data, batched=False)."

    def _set_local_length(self, length: int | None) -> None:
        self._local_length = length
        self.steps_per_epoch = (
            None if length is None else math.ceil(length / self.reading.layout.shards_per_step)
        )

    def identity(self) -> dict[str, object]:
        layout = self.reading.layout
        return {"data length": self._length, "accumulate": layout.accumulate, "replicas": layout.replicas}

    @cached_property
    def fingerprint(self) -> Fingerprint | None:
        """Only where that takes no pass. The bookmark compares the batches themselves."""
        is_by_epoch = self.reading.epoch and holdings.with_set_epoch(self.loader)
        is_fixed = self._gives_batches and self.reading.repeatable and not is_by_epoch
        return probing.fingerprint(self._loader, self.reading) if is_fixed else None

    def begin_fit(self, previous: BatchSource | None, position: int, is_saved: bool, is_watched: bool) -> None:
        self.bookmark.is_saved = is_saved
        if isinstance(previous, IterableSource):
            self.bookmark.follow(previous.bookmark, position)

    def goes_on(self, data: object, epoch: int, position: int) -> bool:
        is_same = is_same_data(data, self.opened_from)
        return self.reading.holds_everywhere(is_same and self.bookmark.is_paused_at(epoch, position))

    def mark(self) -> None:
        self._passes.mark()

    def close(self) -> None:
        self._passes.end_workers()

    def require_end(self, way_out: str) -> None:
        if self.is_endless:
            raise PolytrainError(
                f"{self.reading.name} is endless, so a pass over it would never end. {way_out}"
            )
        self._passes.way_out = way_out

    def require_joinable(self) -> None:
        if self._gives_batches and not probing.is_joinable(self._loader):
            raise PolytrainError(
                f"The loss must see the whole batch, but the batches of {self.reading.name.lower()} cannot be joined: its "
                "collate function makes another batch of all their samples. Pass data.Loader(dataset, collate=...), which "
                "collates the whole batch."
            )

    def agree_on_epochs(self) -> None:
        """Deal out a loader that each process has whole, and make all take as many steps as the longest needs."""
        if self._has_agreed:
            return
        reading, self._has_agreed = self.reading, True
        first = self.first_shard(training=True)
        marks = reading.gather((self._length, self.is_endless, first and checksum_of_rows(first[:2])))
        if self._shared is not None:
            self._is_dealt = self._shared.is_whole
            self._shared.set_draws_apart()
        elif reading.sharded is None:
            self._is_dealt = all(mark == marks[0] for mark in marks)
            self._contents = None if self.is_endless else PassContents()
        else:
            self._is_dealt = not reading.sharded
        lengths = [length for length, _, _ in marks]
        if None not in lengths:
            self._length = longest = max(lengths)
            self._set_local_length(math.ceil(longest / len(marks)) if self._is_dealt else longest)
        elif not self._is_dealt and not all(is_endless for _, is_endless, _ in marks):
            raise PolytrainError(
                f"{reading.name} has no length, so the processes cannot agree where an epoch ends. Give the "
                "loader a __len__, or pass the data set itself."
            )

    def batches(self, step: int, epoch: int, position: int) -> Generator[Batch, None, None]:
        with closing(self.epochs(step, epoch, position)) as batches:
            yield from filter(None, batches)

    def epochs(self, step: int, epoch: int, position: int) -> Generator[Batch | None, None, None]:
        layout, steps, start = self.reading.layout, count(step), position
        size, local = layout.shards_per_step, layout.local_replicas
        for current in count(epoch):
            for shards in self.bookmark.steps(current, position):
                position += 1
                is_last = position == self.steps_per_epoch or len(shards) < size
                if self._is_dealt and position.bit_count() == 1:
                    self._check_dealing()
                rows = sum(tree.count_rows(shard.inputs) for shard in shards if shard.valid) * layout.processes
                shards += [shards[0]._replace(valid=False)] * (-len(shards) % local)
                micro_batches = [shards[at : at + local] for at in range(0, len(shards), local)]
                yield Batch(next(steps), micro_batches, rows, is_last, layout.processes == 1)
            if not position:
                raise PolytrainError(
                    f"{self.reading.name} gave no batches in epoch {current + 1}. A generator runs only once: pass "
                    "an object whose __iter__ starts afresh."
                )
            # After a resume, a loader with a state of its own has given only the rest of the pass.
            if current > epoch or not start:
                self._check_dealing()
                self._contents = None
            position = 0
            yield None

    def _training_shards(self, epoch: int, given: int) -> Iterator[Shard]:
        """This process's, padded to the length that all have agreed on. The loader leaves out the first `given`."""
        shard = self._passes.first if self._is_dealt or given else None
        for shard in self._local_shards(epoch):
            given += 1
            yield shard
        if shard is not None and self.reading.layout.processes > 1:
            yield from [shard._replace(valid=False)] * ((self._local_length or 0) - given)

    def _local_shards(self, epoch: int) -> Iterator[Shard]:
        if self._is_dealt and self._shared is not None:
            return self._passes.start(epoch, self._shared.dealt)
        shards = self._passes.start(epoch)
        if self._contents is not None:
            self._contents = PassContents()
            shards = self._contents.noting(shards)
        return (
            _every_nth(shards, self.reading.layout.rank, self.reading.layout.processes)
            if self._is_dealt
            else shards
        )

    def _check_dealing(self) -> None:
        """The first batch is all that was known when the loader was dealt out or not. Later ones tell more."""
        contents, reading = self._contents, self.reading
        if contents is None or contents.is_same_everywhere(reading, self._is_dealt) == self._is_dealt:
            return
        if self._is_dealt:
            raise PolytrainError(
                f"{reading.name} starts alike on all processes and then differs, so it is not known whether each has "
                "all of it. If it is split among them, pass data.Loader(loader, sharded=True). Otherwise give its "
                "shuffling the same seed on each, and pass sharded=False."
            )
        raise PolytrainError(
            f"Each process reads all rows of {reading.name.lower()}, in an order of its own, so an epoch would see each "
            f"row {reading.layout.processes} times. Give its shuffling the same seed on each, or split it among them. If "
            "that is meant, pass data.Loader(loader, sharded=True)."
        )

    def first_shard(self, training: bool) -> Shard | None:
        is_under_way = self._passes.first is not None and self._passes.origin is not None
        first = self._passes.first if is_under_way else self._passes.peek()
        if first is None and (training or self.reading.layout.processes == 1):
            raise empty_error(self.reading.name)
        return first

    def eval_shards(self) -> Generator[tuple[int, Shard], None, None]:
        if self._shared is not None:
            if self._shared.is_whole:
                part = self._shared.dealt()
            else:
                part, self.row_indices = self._shared.without_repeats()
            yield from enumerate(self._passes.start(None, lambda: part))
        elif self.reading.layout.processes > 1 and self.reading.sharded is None:
            self._contents = PassContents()
            yield from enumerate(self._contents.noting(self._passes.start(None)))
        elif self.reading.sharded or not self.reading.layout.rank:
            yield from enumerate(self._passes.start(None))

    def batch_of(self, number: int) -> tuple[int, int]:
        return self.reading.layout.rank, number

    def counted_processes(self) -> int:
        reading = self.reading
        if self._shared is not None:
            return reading.layout.processes
        if reading.sharded is False if self._contents is None else self._contents.is_same_everywhere(reading):
            return 1
        if reading.layout.processes > 1 and not reading.needs_targets:
            warn(
                f"{reading.name} is split among the processes in a way that polytrain cannot see, so the rows come as "
                "one batch from each process in turn. For the data's own order, give every process all of it."
            )
        return reading.layout.processes

    def dealt_shards(self, batches: int, rank: int, processes: int) -> Iterator[Shard]:
        return islice(self._passes.start(None), len(range(rank, batches, processes)))


def _rows_of_shard(samples_per_step: int, reading: Reading) -> int:
    size, shards = (
        require_count("batch_size", samples_per_step),
        reading.layout.accumulate * reading.layout.replicas,
    )
    if size % shards:
        raise PolytrainError(
            f"{reading.name} is a stream, so batch_size={size} must divide among its {shards} micro-batches and "
            f"replicas. Set batch_size={math.ceil(size / shards) * shards}."
        )
    return size // shards


def _every_nth(shards: Iterator[Shard], rank: int, processes: int) -> Iterator[Shard]:
    while turn := list(islice(shards, processes)):
        yield turn[rank] if rank < len(turn) else turn[0]._replace(valid=False)
