"""Starts the passes over a loader of the user's own, and gives their batches as shards."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, count, cycle, islice, repeat
from operator import length_hint
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

from polytrain.data.loading import device_tensors, generators, workers
from polytrain.data.loading.batch import Shard, copy_of
from polytrain.data.loading.collation import as_pair, note_origin
from polytrain.data.loading.resuming import LoaderState, Saved, samplers_of
from polytrain.errors import warn

if TYPE_CHECKING:
    from polytrain.data.loading.sources import Reading

# After this many batches more than were expected, a user who waits for a loader to end is told that it may never.
_LONG_PASS = 200
_END = object()
# A tf.data pipeline shuffles by the number of passes that were started on it, which it does not tell.
_started: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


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
        self._peeked: _Peeked | None = None

    def peek(self) -> Shard | None:
        """Looking costs no batch, and leaves the generators as they were, so that later passes shuffle as they would."""
        if self._peeked is None:
            before, shards = self.standing(), self._begun()
            first = next(shards, None)
            self.first = device_tensors.on_host(first)
            self._peeked = _Peeked(chain([first] if first else [], shards), before, self.state.random())
            if not self.runs_once:
                self.state.set_random(before["random"])
        return self.first

    def start(self, epoch: int | None, part: Callable[[], Iterable[Any]] | None = None) -> Iterator[Shard]:
        """A pass over the loader, or over what `part` gives of it. Evaluation has no `epoch`.

        It is the pass that was looked at, if a new one would start in the same way. Starting one may take long.
        """
        peeked, self._peeked = self._peeked, None
        if epoch is not None:
            self.origin = self.standing()
        orders_by_epoch = epoch is not None and self._set_epoch(epoch)
        if part is not None:
            return self._converted(part())
        if peeked is None or (orders_by_epoch and not self.runs_once):
            return self._begun()
        now = self.state.random()
        if not (self.runs_once or generators.are_equal(peeked.before["random"], peeked.after)):
            if not generators.are_equal(peeked.before["random"], now):
                return self._begun()
            self.state.set_random(peeked.after)
        self.origin = peeked.before | {"random": now}
        return peeked.shards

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

    def _set_epoch(self, epoch: int) -> bool:
        """Whether the order may have changed."""
        if able := [sampler for sampler in samplers_of(self.loader) if hasattr(sampler, "set_epoch")]:
            able[0].set_epoch(epoch)
            return True
        stream = self.given if isinstance(self.loader, GroupedSamples) else self.state.hub_stream
        if stream is None or not hasattr(stream, "set_epoch"):
            return False
        is_there = stream is self.state.hub_stream and stream.epoch == epoch
        stream.set_epoch(epoch)
        return not is_there

    def _begun(self) -> Iterator[Shard]:
        if self.is_pipeline:
            _started[self.given] = _started.get(self.given, 0) + 1
        return self._converted(self.loader)

    def _converted(self, batches: Iterable[Any]) -> Iterator[Shard]:
        reading, number = self.reading, 0
        name = f"A batch of {reading.name.lower()}"
        try:
            started, then, self.on_next_start = workers.start_pass(batches), self.on_next_start, None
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
