"""Starts the passes over a loader of the user's own, and gives their batches as shards."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, count, cycle, islice, repeat
from operator import length_hint
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet, finalize

from polytrain.data.iterables import workers
from polytrain.data.iterables.loader_state import LoaderState, Saved, samplers_of
from polytrain.data.loading import device_tensors, generators, holdings
from polytrain.data.loading.batch import Shard, copy_of
from polytrain.data.loading.collation import as_pair, note_origin
from polytrain.errors import warn

if TYPE_CHECKING:
    from polytrain.data.loading.sources import Reading

# After this many batches more than were expected, a user who waits for a loader to end is told that it may never.
_LONG_PASS = 200
_END = object()
# A tf.data pipeline shuffles by the number of passes that were started on it, which it does not tell.
_started: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
_open: WeakSet[Passes] = WeakSet()


@dataclass
class IndexedBatches:
    """A Keras `PyDataset`, or any other sequence whose items are whole batches."""

    data: Any

    def __len__(self) -> int:
        return getattr(self.data, "num_batches", None) or len(self.data)

    def __iter__(self) -> Iterator[Any]:
        if hasattr(self.data, "on_epoch_begin"):
            self.data.on_epoch_begin()
        yield from (self.data[index] for index in (count() if self.is_endless else range(len(self))))
        if hasattr(self.data, "on_epoch_end"):
            self.data.on_epoch_end()

    @property
    def is_endless(self) -> bool:
        return getattr(self.data, "num_batches", 0) is None


@dataclass
class GroupedSamples:
    """A stream of samples, as a loader of micro-batches."""

    data: Iterable[Any]
    size: int
    drop_last: bool
    collate: Callable[[list[Any]], Any]

    def __iter__(self) -> Iterator[Any]:
        samples = iter(self.data)
        while (group := list(islice(samples, self.size))) and (len(group) == self.size or not self.drop_last):
            yield self.collate(group)


class _Peeked(NamedTuple):
    """A pass whose first batch was looked at, with how things stood before that, and the generators after it."""

    shards: Iterator[Shard]
    before: Saved
    after: Saved


class Passes:
    def __init__(self, loader: Iterable[Any], reading: Reading) -> None:
        self.loader, self.reading = loader, reading
        self.given: Any = loader.data if isinstance(loader, (GroupedSamples, IndexedBatches)) else loader
        """The user's own object."""
        try:
            self.length: int | None = len(loader)  # type: ignore[arg-type]
        except TypeError:
            self.length = None
        adapters = generators.loading_modules()
        self.runs_once = isinstance(self.given, Iterator) and not isinstance(loader, IndexedBatches)
        self.is_endless = self.length is None and _is_endless(loader)
        self.is_pipeline = any(adapter.is_pipeline(self.given) for adapter in adapters)
        self.has_persistent_workers = bool(getattr(loader, "persistent_workers", False))
        self._may_refill = type(loader) not in (list, tuple) and not any(
            adapter.makes_new_batches(loader) for adapter in adapters
        )
        self.state = LoaderState(self.given, reads_in_order=not isinstance(loader, IndexedBatches))
        self.way_out: str | None = None
        """What to tell a user who waits for the end of a pass that goes on and on."""
        self.first: Shard | None = None
        self.origin: Saved = {}
        """How things stood when the latest training pass began."""
        self.on_next_start: Callable[[], None] | None = None
        """Called once, between the start of a pass and its first batch."""
        self.is_disturbed = False
        """Whether another pass over the loader has begun since the latest training pass, and may have moved it."""
        self._peeked: _Peeked | None = None
        self._marked: list[Hashable] | None = None
        self._in_workers: list[Hashable] | None = None
        _open.add(self)
        if self.state.workers:
            # Collected in one cycle with a Trainer, a loader loses its queues first, and waits 5 s for each worker.
            finalize(self, id, self.given)

    def end_workers(self) -> None:
        """Those of a pass that was only looked at."""
        if self.state.workers and not self.runs_once:
            self._peeked = None

    def peek(self) -> Shard | None:
        """Looking costs no batch, and leaves the generators as they were, so that later passes shuffle as they would."""
        if self._peeked is None:
            before = self._prepared(self.reading.epoch)
            shards = self._begun()
            first = next(shards, None)
            self.first = device_tensors.on_host(first)
            self._peeked = _Peeked(chain([first] if first else [], shards), before, self.state.random())
            if not self.runs_once:
                self.state.set_random(before["random"])
        return self.first

    def mark(self) -> None:
        """Before the user's code runs, which may change the loader."""
        self._marked = None if self.runs_once else holdings.summary(self.given)

    def has_changed(self) -> bool:
        return self._marked is not None and self._marked != holdings.summary(self.given)

    def start(self, epoch: int | None, part: Callable[[], Iterable[Any]] | None = None) -> Iterator[Shard]:
        """A pass over the loader, or over what `part` gives of it. Evaluation has no `epoch`.

        It is the pass that was looked at, if a new one would start in the same way. Starting one may take long.
        """
        peeked, self._peeked = self._peeked, None
        if peeked is not None and part is None and self._goes_on(peeked, epoch):
            origin, shards = peeked.before, peeked.shards
        else:
            origin = self._prepared(epoch)
            shards = self._begun() if part is None else self._converted(part())
        self._marked = None
        if epoch is not None:
            self.origin, self.is_disturbed = origin, False
        return shards

    def _goes_on(self, peeked: _Peeked, epoch: int | None) -> bool:
        is_other_epoch = epoch is not None and epoch != self.reading.epoch
        if self.runs_once:
            if is_other_epoch:
                self._prepared(epoch)
            return True
        if self.has_changed() or (is_other_epoch and holdings.with_set_epoch(self.given)):
            return False
        now, before = self.state.random(), peeked.before["random"]
        drawn = [name for name in before if not generators.are_equal(before[name], peeked.after[name])]
        if is_same := all(generators.are_equal(before[name], now[name]) for name in drawn):
            self.state.set_random({name: peeked.after[name] for name in drawn})
            peeked.before["random"] = now
        return is_same

    def _prepared(self, epoch: int | None) -> Saved:
        """Returns how things stood before the loader was told its epoch."""
        standing = self.standing()
        if epoch is not None:
            holdings.set_epoch(self.given, epoch)
        if self.has_persistent_workers:
            # They keep their copy of the data set.
            copied = holdings.summary(
                (getattr(self.loader, "dataset", None), getattr(self.loader, "collate_fn", None))
            )
            if self._in_workers not in (None, copied):
                vars(self.loader)["_iterator"], standing["starts_workers"] = None, True
            self._in_workers = copied
        return standing

    def drop_first(self) -> None:
        """The batch that was looked at is out of date."""
        if self._peeked is not None:
            next(self._peeked.shards, None)

    def standing(self) -> Saved:
        """All that is known to decide what the next pass gives."""
        return {
            "random": self.state.random(),
            "attributes": self.state.attributes(),
            "passes": _started.get(self.given, 0) if self.is_pipeline else None,
            "starts_workers": self.has_persistent_workers and getattr(self.loader, "_iterator", None) is None,
        }

    def is_at(self, standing: Saved) -> bool:
        """Whether the pass of a pipeline that was looked at is the one that began at `standing`."""
        peeked = self._peeked
        return self.is_pipeline and peeked is not None and peeked.before["passes"] == standing["passes"]

    def rewind(self, standing: Saved) -> None:
        """As far as that can be done, make the next pass the one that began at `standing`."""
        if self.runs_once:
            return
        if not self.is_at(standing):
            self._peeked = None
            # An inner shuffle counts a pass only once a batch is asked for.
            while self.is_pipeline and _started.get(self.given, 0) < (standing["passes"] or 0):
                next(self._begun(), None)
        if standing["starts_workers"] and self.has_persistent_workers:
            vars(self.loader)["_iterator"] = None
        self.state.set_attributes(standing["attributes"])
        self.state.set_random(standing["random"])

    def _begun(self) -> Iterator[Shard]:
        for passes in list(_open):
            passes.is_disturbed |= passes.given is self.given and not self.is_pipeline
        if self.is_pipeline:
            _started[self.given] = _started.get(self.given, 0) + 1
        return self._converted(self.loader)

    def _converted(self, batches: Iterable[Any]) -> Iterator[Shard]:
        reading, number = self.reading, 0
        name = f"A batch of {reading.name.lower()}"
        try:
            started = workers.start_pass(batches, reading.layout.rank)
            then, self.on_next_start = self.on_next_start, None
            if then is not None:
                then()
            # A for loop would call __iter__ again, which restarts a loader that is its own iterator.
            while (batch := next(started, _END)) is not _END:
                shard = Shard(*as_pair(batch, reading.float_type, reading.needs_targets, name, reading.parts))
                if not reading.keeps_tensors:
                    shard = device_tensors.on_host(shard)
                # A loader may fill the same memory with its next batch, which is read before this one is used. And a
                # model may change its inputs, which on a GPU would be the user's tensors.
                is_shared = self._may_refill or device_tensors.has_any(shard)
                yield copy_of(shard) if is_shared else shard
                number += 1
                if number == _LONG_PASS + 2 * (self.length or 0):
                    self._warn_of_long_pass(number)
        except Exception as error:
            note_origin(error, f"batch {number} of {reading.name.lower()}")
            raise

    def _warn_of_long_pass(self, batches: int) -> None:
        if way_out := self.way_out:
            self.way_out, length = None, "no length" if self.length is None else f"the length {self.length}"
            warn(
                f"{self.reading.name} has {length}, and has given {batches} batches. If it is endless, this pass "
                f"will never end. {way_out}"
            )


def _is_endless(loader: Any) -> bool:
    if isinstance(loader, GroupedSamples):
        return _is_endless(loader.data)
    if isinstance(loader, IndexedBatches):
        return loader.is_endless
    if isinstance(loader, repeat):
        return length_hint(loader, -1) < 0
    return any(isinstance(part, (cycle, count)) for part in (loader, *samplers_of(loader))) or any(
        adapter.is_endless(loader) for adapter in generators.loading_modules()
    )
