"""A loader of the user's own, as streams of batches for this process."""

from __future__ import annotations

import math
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from itertools import count, islice
from typing import TYPE_CHECKING, Any

import numpy as np

from polytrain.data.iterables.passes import Passes
from polytrain.data.iterables.resuming import Bookmark
from polytrain.data.iterables.sharing import Contents, IndexedLoader, checksum
from polytrain.data.loading import fingerprints, holdings
from polytrain.data.loading.batch import Batch, Shard
from polytrain.data.loading.collation import add_note, empty_error
from polytrain.data.loading.loader import Loader
from polytrain.errors import PolytrainError, warn
from polytrain.utils import tree
from polytrain.utils.tree import Tree

if TYPE_CHECKING:
    from polytrain.data.loading.sources import Reading


class IterableSource:
    """Each of its batches is one replica's micro-batch. All processes open it together."""

    all_targets = windows = None
    opened_from: Any = None
    """What the user gave as data."""
    example: Tree = None
    row_indices: np.ndarray | None = None
    """After `eval_shards`, where each row of all processes' shards stands in the data, if they are out of order."""

    def __init__(self, loader: Iterable[Any], reading: Reading) -> None:
        self.loader, self.reading = loader, reading
        self._window = reading.layout.accumulate * reading.layout.local_replicas
        self._passes = passes = Passes(loader, reading)
        self.length, self.runs_once, self.is_endless = passes.length, passes.runs_once, passes.is_endless
        self._set_own_length(self.length)
        self.bookmark = Bookmark(passes, self._training_shards)
        self._indexed = IndexedLoader.open(loader, reading) if reading.layout.processes > 1 else None
        self.is_dealt = False
        """Whether each process has all of the loader, and trains on every n-th batch."""
        self._contents: Contents | None = None
        self._has_agreed = False
        self.mark, self.end_workers = passes.mark, passes.end_workers

    def _set_own_length(self, length: int | None) -> None:
        self._own_length = length
        self.steps_per_epoch = None if length is None else math.ceil(length / self._window)

    def identity(self) -> dict[str, Any]:
        layout = self.reading.layout
        return {"data length": self.length, "accumulate": layout.accumulate, "replicas": layout.replicas}

    @cached_property
    def fingerprint(self) -> fingerprints.Fingerprint | None:
        """Only where that takes no pass. The bookmark compares the batches themselves."""
        is_by_epoch = self.reading.epoch and holdings.with_set_epoch(self._passes.given)
        return (
            None
            if is_by_epoch or not self.reading.repeatable
            else fingerprints.of_loader(self.loader, self.reading)
        )

    def goes_on(self, data: Any, epoch: int, position: int) -> bool:
        """Whether another `fit` on `data` can take up the pass where the last has left it."""
        is_same = data is self.opened_from or (isinstance(data, Loader) and data._is_like(self.opened_from))
        return all(self.reading.gather(is_same and self.bookmark.is_paused_at(epoch, position)))

    @contextmanager
    def advising(self) -> Iterator[None]:
        """Adds to an error inside what may be wrong with the data's form."""
        try:
            yield
        except Exception as error:
            if "Dataset" in "".join(kind.__name__ for kind in type(self.loader).__mro__):
                add_note(
                    error,
                    "Its items are taken for batches. For samples, pass data.Loader(data, batched=False).",
                )
            raise

    def require_end(self, way_out: str) -> None:
        """For a use that waits for the end of a pass."""
        if self.is_endless:
            raise PolytrainError(
                f"{self.reading.name} is endless, so a pass over it would never end. {way_out}"
            )
        self._passes.way_out = way_out

    def agree_on_epochs(self) -> None:
        """Deal out a loader that each process has whole, and make all take as many steps as the longest needs."""
        if self._has_agreed:
            return
        reading, self._has_agreed = self.reading, True
        first = self.first_shard(training=True)
        marks = reading.gather((self.length, self.is_endless, first and checksum(first[:2])))
        if self._indexed is not None:
            self.is_dealt = self._indexed.is_whole
            self._indexed.set_draws_apart()
        elif reading.sharded is None:
            self.is_dealt, self._contents = all(own == marks[0] for own in marks), Contents()
        else:
            self.is_dealt = not reading.sharded
        lengths = [length for length, _, _ in marks]
        if None not in lengths:
            self.length = longest = max(lengths)
            self._set_own_length(math.ceil(longest / len(marks)) if self.is_dealt else longest)
        elif not self.is_dealt and not all(is_endless for _, is_endless, _ in marks):
            raise PolytrainError(
                f"{reading.name} has no length, so the processes cannot agree where an epoch ends. Give the "
                "loader a __len__, or pass the data set itself."
            )
        if self.is_endless:
            self._contents = None

    def batches(self, step: int, epoch: int, position: int) -> Generator[Batch, None, None]:
        with closing(self.epochs(step, epoch, position)) as batches:
            yield from filter(None, batches)

    def epochs(self, step: int, epoch: int, position: int) -> Generator[Batch | None, None, None]:
        """The batches, and None after each pass. Nothing is read ahead, so `ends_epoch` is only what is expected."""
        layout, steps, start = self.reading.layout, count(step), position
        for current in count(epoch):
            for window in self.bookmark.windows(current, position):
                position += 1
                is_last = position == self.steps_per_epoch or len(window) < self._window
                if self.is_dealt and position.bit_count() == 1:
                    self._check_dealing()
                rows = sum(tree.count_rows(shard.inputs) for shard in window if shard.valid) * layout.processes
                window += [window[0]._replace(valid=False)] * (-len(window) % layout.local_replicas)
                starts = range(0, len(window), layout.local_replicas)
                micro_batches = [window[start : start + layout.local_replicas] for start in starts]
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
        shard = self._passes.first if self.is_dealt or given else None
        for shard in self._own_shards(epoch):
            given += 1
            yield shard
        if shard is not None and self.reading.layout.processes > 1:
            yield from [shard._replace(valid=False)] * ((self._own_length or 0) - given)

    def _own_shards(self, epoch: int) -> Iterator[Shard]:
        layout = self.reading.layout
        if self.is_dealt and self._indexed is not None:
            yield from self._passes.start(epoch, self._indexed.dealt)
            return
        shards = self._passes.start(epoch)
        if self._contents is not None:
            self._contents = Contents()
            shards = self._contents.noting(shards)
        if not self.is_dealt:
            yield from shards
            return
        while turn := list(islice(shards, layout.processes)):
            yield turn[layout.rank] if layout.rank < len(turn) else turn[0]._replace(valid=False)

    def _check_dealing(self) -> None:
        """The first batch is all that was known when the loader was dealt out or not. Later ones tell more."""
        contents, reading = self._contents, self.reading
        if contents is None or contents.is_same_everywhere(reading, self.is_dealt) == self.is_dealt:
            return
        if self.is_dealt:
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
        is_under_way = self._passes.first is not None and bool(self._passes.origin)
        first = self._passes.first if is_under_way else self._passes.peek()
        if first is None and (training or self.reading.layout.processes == 1):
            raise empty_error(self.reading.name)
        return first

    def eval_shards(self) -> Generator[tuple[int, Shard], None, None]:
        """This process's shards, each with a number that, with its rank, sorts all processes' shards."""
        if self._indexed is not None:
            if self._indexed.is_whole:
                own = self._indexed.dealt()
            else:
                own, self.row_indices = self._indexed.without_repeats()
            yield from enumerate(self._passes.start(None, lambda: own))
        elif self.reading.layout.processes > 1 and self.reading.sharded is None:
            self._contents = Contents()
            yield from enumerate(self._contents.noting(self._passes.start(None)))
        elif self.reading.sharded or not self.reading.layout.rank:
            yield from enumerate(self._passes.start(None))

    def counted_processes(self) -> int:
        """After `eval_shards`, on all processes: how many have read rows that count. If all read the same, the chief."""
        is_whole = self.reading.sharded is False
        if self._contents is not None:
            is_whole = self._contents.is_same_everywhere(self.reading)
        if self._indexed is None and is_whole:
            return 1
        if self._indexed is None and self.reading.layout.processes > 1 and not self.reading.needs_targets:
            warn(
                f"{self.reading.name} is split among the processes in a way that polytrain cannot see, so the rows come as "
                "one batch from each process in turn. For the data's own order, give every process all of it."
            )
        return self.reading.layout.processes

    def dealt_shards(self, batches: int, rank: int, processes: int) -> Iterator[Shard]:
        return islice(self._passes.start(None), len(range(rank, batches, processes)))
