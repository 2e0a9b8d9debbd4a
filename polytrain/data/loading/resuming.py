"""Notes where training stands in a loader of the user's own, and finds that place again."""

from __future__ import annotations

import pickle
import re
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from polytrain.data.loading import device_tensors, generators
from polytrain.data.loading.batch import Shard
from polytrain.data.loading.sharing import arrays_of
from polytrain.errors import warn
from polytrain.utils.arrays import as_numpy

if TYPE_CHECKING:
    from polytrain.data.loading.passes import Passes

Saved = dict[str, Any]

# Other attributes of a loader may be its data, of which a part must not be put back without the rest.
_ORDERING = re.compile("epoch|seed|index|indices|idx|order|perm")
_KIND = "stored as"


def samplers_of(loader: Any) -> list[Any]:
    batch_sampler = getattr(loader, "batch_sampler", None)
    found = getattr(loader, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None)
    return [own for own in found if own is not None]


class LoaderState:
    """What can be read and set of a loader: generators, counters and orders, and what its `state_dict` gives."""

    def __init__(self, loader: Any, reads_in_order: bool) -> None:
        self._loader, self._sources = loader, generators.in_use(loader)
        holders = [loader, getattr(loader, "dataset", None)]
        self.hub_stream: Any = next(filter(_is_hub_stream, holders), None)
        """The streaming data set of Hugging Face that the loader is or reads, if any."""
        self.has_epoch_calls = hasattr(loader, "on_epoch_end")
        self._holders = [*holders, *samplers_of(loader)]
        self.at_first = self.attributes()
        self.has_own = (
            reads_in_order
            and all(hasattr(loader, name) for name in ("state_dict", "load_state_dict"))
            and not _has_shuffle_buffer(getattr(self.hub_stream, "_ex_iterable", None))
        )
        """Whether the loader can tell its own place."""
        self.workers = getattr(loader, "num_workers", 0)

    def random(self) -> Saved:
        return {name: own.state() for name, own in self._sources.items() if own.is_storable}

    def set_random(self, saved: Saved) -> None:
        generators.set_states(self._sources, saved)

    def attributes(self) -> Saved:
        """Copies of the whole numbers and lists of them that a sampler has, or that order a loader's data."""
        return {
            f"{number}.{name}": _packed(value)
            for number, holder in enumerate(self._holders)
            if not type(holder).__module__.startswith(("torch.", "tensorflow.", "datasets."))
            for name, value in getattr(holder, "__dict__", {}).items()
            if (number > 1 or _ORDERING.search(name) or self._is_epochal(value)) and _is_order(value)
        }

    def _is_epochal(self, value: Any) -> bool:
        """A counter or a permutation, by whatever name, of a loader that is told of each epoch's end."""
        if not self.has_epoch_calls or not _is_order(value):
            return False
        is_flat = (type(value) is list and set(map(type, value)) == {int}) or getattr(value, "ndim", 0) == 1
        return type(value) is int or (is_flat and np.array_equal(np.sort(value), np.arange(len(value))))

    def set_attributes(self, saved: Saved) -> None:
        for key, value in saved.items():
            number, _, name = key.partition(".")
            if int(number) < len(self._holders) and hasattr(holder := self._holders[int(number)], "__dict__"):
                device, value = getattr(vars(holder).get(name), "device", None), _unpacked(value)
                vars(holder)[name] = value.to(device) if device and hasattr(value, "to") else value

    def changed(self, *standings: Saved) -> list[Saved]:
        """Without the attributes that reading has left alone. They are settings, which a resume may change."""
        names = {
            name
            for own in standings
            for name, value in own["attributes"].items()
            if not generators.are_equal(value, self.at_first.get(name))
        }
        return [
            own | {"attributes": {name: value for name, value in own["attributes"].items() if name in names}}
            for own in standings
        ]

    def own(self) -> bytes | None:
        """A copy that is quick to take at each step. These bytes stay in memory, and `stored_own` makes data of them."""
        try:
            return pickle.dumps(self._loader.state_dict()) if self.has_own else None
        except Exception:  # the loader is then resumed as one that has no state
            self.has_own = False
            return None

    def stored_own(self, copy: bytes | None) -> Saved | None:
        with suppress(TypeError):
            return None if copy is None else {"workers": self.workers, "state": _packed(pickle.loads(copy))}
        return None

    def can_take(self, own: Saved | None) -> bool:
        return own is not None and self.has_own and own["workers"] == self.workers

    def set_own(self, own: Saved) -> None:
        self._loader.load_state_dict(_unpacked(own["state"]))

    def settle_own(self) -> None:
        """torchdata applies a state only when it is next asked, and Hugging Face again at each pass of that epoch."""
        self._loader.state_dict()
        if self.hub_stream is not None:
            self.hub_stream.load_state_dict({})


class _Place(NamedTuple):
    """Training reads one step ahead, so the place is where the loader stood before it gave `ahead`."""

    ahead: list[Shard]
    random: Saved | None
    own: bytes | None


class Bookmark:
    """All processes make the same calls.

    Args:
        passes: The loader's.
        shards: Gives this process's shards of an epoch, given how many of them the loader leaves out by itself.
    """

    def __init__(self, passes: Passes, shards: Callable[[int, int], Iterator[Shard]]) -> None:
        self._passes, self._state, self._shards = passes, passes.state, shards
        layout = passes.reading.layout
        self._size = layout.accumulate * layout.local_replicas
        self.is_saved = False
        """Whether checkpoints are written. If not, nothing is noted at each step."""
        self._origin: Saved = {}
        self._first: Callable[[], int | None] = lambda: None
        self._place: _Place | None = None
        self._sought: Saved | None = None

    def windows(self, epoch: int, position: int) -> Iterator[tuple[list[Shard], bool]]:
        """The shards of each step of an epoch from `position` on, and whether it is the last."""
        first: Callable[[], int | None]
        if self._sought and position:
            origin, first = self._sought["origin"], partial(self._sought.get, "first")
            shards, window = self._within_epoch(self._sought, epoch, position)
        else:
            if self._sought:
                self._after_epoch(self._sought, epoch - 1)
            shards = self._shards(epoch, 0)
            window = self._take(shards)
            origin, first = self._passes.origin, _deferred_checksum(window)
            if position:
                window = self._take(shards, position - 1)
        while window:
            marks = (self._state.random(), self._state.own()) if self.is_saved else (None, None)
            ahead = self._take(shards)
            self._origin, self._first, self._place, self._sought = origin, first, _Place(ahead, *marks), None
            yield window, not ahead
            window = ahead

    def _take(self, shards: Iterator[Shard], skipped_steps: int = 0) -> list[Shard]:
        return list(islice(shards, skipped_steps * self._size, (skipped_steps + 1) * self._size))

    def state_dict(self) -> Saved:
        now, place = self._passes.standing(), self._place
        if place is None:
            return (self._sought or {}) | {"now": _packed_standing(*self._state.changed(now))}
        now, origin = map(_packed_standing, self._state.changed(now, self._origin))
        return {
            "now": now,
            "origin": origin,
            "first": self._first(),
            "ahead": _checksum(place.ahead),
            "random": _packed(place.random),
            "own": self._state.stored_own(place.own if place.ahead else self._state.own()),
        }

    def load_state_dict(self, saved: Saved) -> None:
        """The place is sought when the first batch is asked for, which a run that has ended never does."""
        self._sought = None
        if "origin" in saved:
            attributes = self._state.at_first | saved["origin"]["attributes"]
            self._sought = saved | {"origin": saved["origin"] | {"attributes": attributes}}
        self._state.set_attributes(saved["now"]["attributes"])
        self._state.set_random(_unpacked(saved["now"]["random"]))

    def follow(self, earlier: Bookmark, position: int) -> None:
        """Go on where an earlier `fit` left the same loader."""
        if earlier._passes.given is self._passes.given and not self._passes.runs_once:
            self._state.at_first = earlier._state.at_first
            saved = earlier.state_dict() if position else {}
            self._sought = saved if "origin" in saved else None

    def _within_epoch(self, saved: Saved, epoch: int, position: int) -> tuple[Iterator[Shard], list[Shard]]:
        """By the loader's own state if that gives the batch that was to come next, and else by reading the pass again."""
        state, now = self._state, self._state.random()
        has_own = self._everywhere(state.can_take(saved["own"]) and not self._passes.runs_once)
        # A worker that has given no batch yet would give the right one, whatever the others have lost.
        ways = [self._by_own_state] if has_own and position * self._size >= state.workers else []
        for way in [*ways, self._by_replay, *([self._by_own_state] if has_own else [])]:
            self._passes.rewind(_unpacked_standing(saved["origin"]))
            shards, window = way(saved, epoch, position)
            if self._everywhere(bool(window) and _checksum(window) == saved["ahead"]):
                break
        else:
            self._warn(
                f"does not give the batches that it gave before the run stopped, {position} steps into an epoch. So "
                "the run will differ from an unbroken one, and if the order has changed, this epoch sees some samples "
                "twice and others not at all."
            )
        state.set_random(now)
        return shards, window

    def _by_own_state(self, saved: Saved, epoch: int, position: int) -> tuple[Iterator[Shard], list[Shard]]:
        self._state.set_own(saved["own"])
        # Starting a pass draws numbers that the unbroken run did not draw at this place.
        self._passes.on_next_start = partial(self._state.set_random, _unpacked(saved["random"]))
        shards = self._shards(epoch, position * self._size)
        window = self._take(shards)
        self._state.settle_own()
        return shards, window

    def _by_replay(self, saved: Saved, epoch: int, position: int) -> tuple[Iterator[Shard], list[Shard]]:
        shards = self._shards(epoch, 0)
        self._take(shards, position - 1)
        # An evaluation or a hook may have drawn numbers between two batches.
        self._state.set_random(_unpacked(saved["random"]) or {})
        return shards, self._take(shards)

    def _after_epoch(self, saved: Saved, ended: int) -> None:
        """A loader that can begin its last pass again as it did, will begin the next as it would have."""
        passes, state = self._passes, self._state
        now = passes.standing() | {"passes": saved["now"]["passes"], "starts_workers": False}
        if not passes.runs_once and not self._everywhere(passes.is_at(now)):
            is_exact = self._repeats(saved, ended)
            if not is_exact and self._everywhere(state.can_take(saved["own"])):
                state.set_own(saved["own"])
                state.settle_own()
                is_exact = not passes.has_persistent_workers
            if not is_exact:
                self._warn(
                    "does not repeat the batches that it gave before the run stopped, so the coming epochs will differ "
                    "from those of an unbroken run."
                )
        passes.rewind(now)

    def _repeats(self, saved: Saved, epoch: int) -> bool:
        # Any new loader gives its first pass alike. So one that is known to carry state over is read to the end of that
        # pass, and any other has to begin it twice.
        carries_over = (
            self._passes.is_pipeline or self._passes.has_persistent_workers or self._state.has_epoch_calls
        )
        for _ in range(1 if epoch or carries_over else 2):
            self._passes.rewind(_unpacked_standing(saved["origin"]))
            shards = self._shards(epoch, 0)
            if not self._everywhere(_checksum(self._take(shards)) == saved["first"]):
                return False
        if carries_over and not epoch:
            deque(shards, maxlen=0)
        return True

    def _everywhere(self, holds: bool) -> bool:
        return all(self._passes.reading.gather(holds))

    def _warn(self, what: str) -> None:
        passes = self._passes
        if passes.is_pipeline:
            way_out = "Give each of its shuffles a seed, and augment with tf.random's stateless functions."
        elif passes.has_persistent_workers:
            way_out = "Persistent workers keep their generators to themselves, so set persistent_workers=False."
        else:
            way_out = "Seed it, give it state_dict and load_state_dict, or pass the data set itself."
        if not passes.reading.layout.rank:
            warn(f"{passes.reading.name} {what} {way_out}")


def _checksum(window: Iterable[Shard]) -> int:
    total = 0
    for array in arrays_of([shard[:2] for shard in window if shard.valid]):
        total = zlib.crc32(array.tobytes(), total)
    return total


def _deferred_checksum(window: list[Shard]) -> Callable[[], int]:
    """Of the window as it is now. Only the call that gives it waits for a device."""
    found: list[int] = []
    downloads = device_tensors.Downloads(lambda shards: found.append(_checksum(shards)))
    downloads(window)

    def result() -> int:
        downloads.finish()
        return found[0]

    return result


def _is_hub_stream(data: Any) -> bool:
    return any(
        kind.__name__ == "IterableDataset" and kind.__module__.startswith("datasets.")
        for kind in type(data).__mro__
    )


def _has_shuffle_buffer(stage: Any) -> bool:
    """The state of Hugging Face's streams leaves out the samples that wait in such a buffer."""
    inner = [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", ())]
    return hasattr(stage, "buffer_size") or any(_has_shuffle_buffer(own) for own in inner if own is not None)


def _is_order(value: Any) -> bool:
    if type(value) is list:
        return all(map(_is_order, value))
    return type(value) is int or (
        hasattr(value, "__array__")
        and str(getattr(value, "dtype", "")).removeprefix("torch.").startswith("int")
    )


def _packed_standing(standing: Saved) -> Saved:
    return standing | {"random": _packed(standing["random"])}


def _unpacked_standing(standing: Saved) -> Saved:
    return standing | {"random": _unpacked(standing["random"])}


def _packed(value: Any) -> Any:
    """A copy that a checkpoint can hold, with long lists as arrays. Raises TypeError if there is none."""
    if value is None or isinstance(value, (bool, int, float, str, np.number, np.bool_)):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return value.copy()
    if isinstance(value, bytes):
        return {_KIND: "bytes", "values": np.frombuffer(value, np.uint8)}
    if hasattr(value, "detach"):
        return {_KIND: "tensor", "values": as_numpy(value).copy()}
    if type(value) in (list, tuple):
        if len(value) > 16 and set(map(type, value)) == {int}:
            with suppress(OverflowError):
                return {_KIND: type(value).__name__, "values": np.array(value, np.int64)}
        return type(value)(map(_packed, value))
    if isinstance(value, dict) and all(isinstance(key, (str, int)) for key in value):
        return {key: _packed(item) for key, item in value.items()}
    raise TypeError(f"a checkpoint cannot hold a {type(value).__name__}")


def _unpacked(value: Any) -> Any:
    if isinstance(value, dict) and _KIND in value:
        kind, values = value[_KIND], value["values"]
        if kind == "tensor":
            able = [own for own in generators.loading_modules() if hasattr(own, "as_tensor")]
            return able[0].as_tensor(values) if able else values.copy()
        return values.tobytes() if kind == "bytes" else (tuple if kind == "tuple" else list)(values.tolist())
    if isinstance(value, dict):
        return {key: _unpacked(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(map(_unpacked, value))
    return value.copy() if isinstance(value, np.ndarray) else value
