"""Starts the passes over a loader of the user's own, and gives their batches as shards."""

from collections.abc import Callable, Hashable, Iterator
from functools import partial
from itertools import chain, islice
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet, finalize

from polytrain.data.iterables.loader_state import LoaderState, PassStart, Saved
from polytrain.data.iterables.user_loader import UserLoader
from polytrain.data.loading import device_tensors, generators, holdings
from polytrain.data.loading.batch import Shard, copy_of
from polytrain.data.loading.collation import note_origin, stacked
from polytrain.data.loading.source import Reading
from polytrain.errors import warn
from polytrain.utils.tree import Tree

# After this many batches more than were expected, a user who waits for a loader to end is told that it may never.
_LONG_PASS = 200
_END = object()
# A pipeline shuffles by the number of passes that were started on it, which it does not tell.
_started: WeakKeyDictionary[object, int] = WeakKeyDictionary()
_open: "WeakSet[Passes]" = WeakSet()


class _Peeked(NamedTuple):
    """A pass whose first batch was looked at, and the generators after that."""

    shards: Iterator[Shard]
    start: PassStart
    random: Saved


class Passes:
    """With `rows`, the loader gives samples, and so many of them make a batch."""

    def __init__(self, loader: UserLoader, reading: Reading, rows: int | None) -> None:
        self.loader, self.reading, self._rows = loader, reading, rows
        self.length = None if rows else loader.length()
        self.state = LoaderState(loader, reading.repeatable)
        self.way_out: str | None = None
        """What to tell a user who waits for the end of a pass that goes on and on."""
        self.first: Shard | None = None
        self.origin: PassStart | None = None
        """That of the latest training pass."""
        self.random_after_start: Saved | None = None
        """What the generators are set to between the start of the next pass and its first batch."""
        self.is_disturbed = False
        """Whether another pass over the loader has begun since the latest training pass, and may have moved it."""
        self._peeked: _Peeked | None = None
        self._marked: list[Hashable] | None = None
        self._in_workers: list[Hashable] | None = None
        _open.add(self)
        if loader.workers:
            # Collected in one cycle with a Trainer, a loader loses its queues first, and waits 5 s for each worker.
            finalize(self, id, loader.data)

    def peek(self) -> Shard | None:
        """Looking costs no batch, and leaves the generators as they were, so that later passes shuffle as they would."""
        if self._peeked is None:
            start = self._prepare(self.reading.epoch)
            shards = self._begin()
            first = next(shards, None)
            self.first = device_tensors.on_host(first)
            self._peeked = _Peeked(chain([first] if first else [], shards), start, self.state.random())
            if not self.loader.runs_once:
                self.state.set_random(start["random"])
        return self.first

    def drop_first(self) -> None:
        """The batch that was looked at is out of date."""
        if self._peeked is not None:
            next(self._peeked.shards, None)

    def end_workers(self) -> None:
        """Those of a pass that was only looked at."""
        if self.loader.workers and not self.loader.runs_once:
            self._peeked = None

    def mark(self) -> None:
        """Before the user's code runs, which may change the loader."""
        self._marked = None if self.loader.runs_once else holdings.summary(self.loader.data)

    def has_changed(self) -> bool:
        return self._marked is not None and self._marked != holdings.summary(self.loader.data)

    def start(self, epoch: int | None, part: Callable[[], UserLoader] | None = None) -> Iterator[Shard]:
        """A pass over the loader, or over what `part` gives of it. Evaluation has no `epoch`.

        It is the pass that was looked at, if a new one would start in the same way. Starting one may take long.
        """
        peeked, self._peeked = self._peeked, None
        if peeked is not None and part is None and self._goes_on(peeked, epoch):
            origin, shards = peeked.start, peeked.shards
        else:
            origin = self._prepare(epoch)
            shards = self._begin() if part is None else self._shards(part())
        self._marked = None
        if epoch is not None:
            self.origin, self.is_disturbed = origin, False
        return shards

    def _goes_on(self, peeked: _Peeked, epoch: int | None) -> bool:
        is_other_epoch = epoch is not None and epoch != self.reading.epoch
        if self.loader.runs_once:
            if is_other_epoch:
                self._prepare(epoch)
            return True
        if self.has_changed() or (is_other_epoch and holdings.with_set_epoch(self.loader.data)):
            return False
        now, before = self.state.random(), peeked.start["random"]
        drawn = [name for name in before if not generators.are_equal(before[name], peeked.random[name])]
        if is_same := all(generators.are_equal(before[name], now[name]) for name in drawn):
            self.state.set_random({name: peeked.random[name] for name in drawn})
            peeked.start["random"] = now
        return is_same

    def _prepare(self, epoch: int | None) -> PassStart:
        """Returns how things stood before the loader was told its epoch."""
        loader, start = self.loader, self.next_start()
        if epoch is not None:
            self.state.counting(holdings.set_epoch, loader.data, epoch)
        if loader.has_persistent_workers:
            # They keep their copy of the data set.
            copied = holdings.summary((loader.dataset, loader.collate))
            if self._in_workers not in (None, copied):
                loader.drop_workers()
                start["starts_workers"] = True
            self._in_workers = copied
        return start

    def next_start(self) -> PassStart:
        loader = self.loader
        return {
            "random": self.state.random(),
            "attributes": self.state.attributes(),
            "passes": _started.get(loader.data, 0) if loader.is_pipeline else None,
            "starts_workers": loader.has_persistent_workers and not loader.has_running_workers(),
        }

    def is_at(self, start: PassStart) -> bool:
        """Whether the pass of a pipeline that was looked at is the one that began at `start`."""
        peeked = self._peeked
        return self.loader.is_pipeline and peeked is not None and peeked.start["passes"] == start["passes"]

    def rewind(self, start: PassStart) -> None:
        """As far as that can be done, make the next pass the one that began at `start`."""
        loader = self.loader
        if loader.runs_once:
            return
        if not self.is_at(start):
            self._peeked = None
            # An inner shuffle counts a pass only once a batch is asked for.
            while loader.is_pipeline and _started.get(loader.data, 0) < (start["passes"] or 0):
                next(self._begin(), None)
        if start["starts_workers"] and loader.has_persistent_workers:
            loader.drop_workers()
        self.state.set_attributes(start["attributes"])
        self.state.set_random(start["random"])

    def _begin(self) -> Iterator[Shard]:
        data = self.loader.data
        if self.loader.is_pipeline:
            _started[data] = _started.get(data, 0) + 1
        else:
            for passes in list(_open):
                passes.is_disturbed |= passes.loader.data is data
        return self._shards(self.loader)

    def _shards(self, loader: UserLoader) -> Iterator[Shard]:
        reading, number = self.reading, 0
        name, may_refill = f"A batch of {reading.name.lower()}", loader.may_refill or bool(self._rows)
        try:
            start = partial(self._grouped, self._rows) if self._rows else loader.start
            batches = self.state.counting(start, reading.layout.rank)
            self.state.set_random(self.random_after_start)
            self.random_after_start = None
            # A for loop would call __iter__ again, which restarts a loader that is its own iterator.
            while (batch := self.state.counting(next, batches, _END)) is not _END:
                shard = Shard(*reading.as_pair(batch, name))
                if not reading.keeps_tensors:
                    shard = device_tensors.on_host(shard)
                # A loader may fill the same memory with its next batch, which is read before this one is used. And a
                # model may change its inputs, which on a GPU would be the user's tensors.
                yield copy_of(shard) if may_refill or device_tensors.has_any(shard) else shard
                number += 1
                if number == _LONG_PASS + 2 * (self.length or 0):
                    self._warn_of_long_pass(number)
        except Exception as error:
            note_origin(error, f"batch {number} of {reading.name.lower()}")
            raise

    def _grouped(self, rows: int, rank: int) -> Iterator[Tree]:
        reading, samples = self.reading, self.loader.start(rank)
        while (group := list(islice(samples, rows))) and (len(group) == rows or not reading.drop_last):
            yield (
                reading.collate(group)
                if reading.collate
                else stacked(group, reading.float_type, reading.parts.text)
            )

    def _warn_of_long_pass(self, batches: int) -> None:
        if way_out := self.way_out:
            self.way_out, length = None, "no length" if self.length is None else f"the length {self.length}"
            warn(
                f"{self.reading.name} has {length}, and has given {batches} batches. If it is endless, this pass "
                f"will never end. {way_out}"
            )
