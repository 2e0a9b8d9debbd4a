"""Notes where training stands in a loader of the user's own, and finds that place again."""

import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np

from polytrain.data.iterables.loader_state import Saved, packed, packed_standing, unpacked, unpacked_standing
from polytrain.data.iterables.passes import Passes
from polytrain.data.iterables.sharing import arrays_of
from polytrain.data.loading import device_tensors
from polytrain.data.loading.batch import Shard
from polytrain.errors import PolytrainError
from polytrain.utils import tree

_EXCERPT_VALUES = 256

Window = list[Shard]
"""This process's shards of one step."""


class _Place(NamedTuple):
    """The latest window that was read, and where the loader stood before it gave that."""

    epoch: int
    number: int
    excerpt: list[Any]
    random: Saved | None
    state: bytes | None


class Bookmark:
    """A resume reads the latest window again, and so confirms its place. All processes make the same calls.

    Args:
        passes: The loader's.
        shards: Gives this process's shards of an epoch, given how many of them the loader leaves out by itself.
    """

    def __init__(self, passes: Passes, shards: Callable[[int, int], Iterator[Shard]]) -> None:
        self._passes, self._state, self._shards = passes, passes.state, shards
        layout = passes.reading.layout
        self._size = layout.accumulate * layout.local_replicas
        self.is_saved = False
        """Whether checkpoints are written. If not, the loader's state is not noted at each step."""
        self._origin: Saved = {}
        self._first: Callable[[], int | None] = lambda: None
        self._place: _Place | None = None
        self._pass: Iterator[Shard] | None = None
        """The rest of the pass that `_place` is in."""
        self._state_after_pass: bytes | None = None
        self._loaded: Saved = {}
        self._must_seek = self._was_changed = self._keeps_its_place = False

    def windows(self, epoch: int, position: int) -> Iterator[Window]:
        """Those of an epoch from `position` on. Each is read only when it is asked for."""
        shards, window = self._opened(epoch, position)
        for number in count(position):
            marks: tuple[Saved | None, bytes | None] = None, self._state_after_pass
            if self.is_saved and number:
                marks = self._state.random(), self._state.own()
            self._pass = None
            if window is None:
                window = self._take(shards)
            elif number:
                marks = None, None
            if not window:
                self._state_after_pass = self._state.own() if self.is_saved else None
                return
            if not number:
                self._origin, self._first = self._passes.origin, _deferred_checksum(window)
            self._place = _Place(epoch, number, _excerpt(window), *marks)
            # Worker processes would stay for as long as the Trainer.
            self._pass = None if self._state.workers else shards
            yield window
            window = None

    def is_paused_at(self, epoch: int, position: int) -> bool:
        """Whether the pass that an earlier `fit` left can simply go on."""
        place = self._place
        is_there = place is not None and (place.epoch, place.number + 1) == (epoch, position)
        return is_there and self._pass is not None and not self._passes.is_disturbed

    def _opened(self, epoch: int, position: int) -> tuple[Iterator[Shard], Window | None]:
        """The pass, at `position`. If the window there had to be read already, that too."""
        must_seek, self._must_seek = self._must_seek, False
        if not must_seek and self._pass is not None and self.is_paused_at(epoch, position):
            return self._pass, None
        passes, saved = self._passes, self._loaded
        if must_seek:
            self._was_changed = any(passes.reading.gather(self._was_changed or passes.has_changed()))
            self._origin, self._first = unpacked_standing(saved["origin"]), partial(saved.get, "first")
        if not passes.reading.repeatable and (passes.runs_once or passes.length is None):
            if must_seek and passes.runs_once:
                passes.drop_first()
            self._take_state(saved if must_seek else {})
            return self._shards(epoch, 0), None
        if must_seek and position:
            return self._within_epoch(saved, epoch, position)
        if must_seek:
            self._after_epoch(saved, epoch - 1)
        shards = self._shards(epoch, 0)
        if position and not self._keeps_its_place:
            self._take(shards, position - 1)
        self._origin = passes.origin
        return shards, None

    def _take(self, shards: Iterator[Shard], skipped_steps: int = 0) -> Window:
        return list(islice(shards, skipped_steps * self._size, (skipped_steps + 1) * self._size))

    def state_dict(self) -> Saved:
        state, place = self._state, self._place
        now = self._passes.standing()
        if place is None:
            return self._loaded | {"now": packed_standing(*state.changed(now))}
        now, origin = map(packed_standing, state.changed(now, self._origin or now))
        return {
            "now": now,
            "origin": origin,
            "first": self._first(),
            "number": place.number,
            "excerpt": _checksum(place.excerpt),
            "random": packed(place.random),
            "own": state.stored_own(place.state),
            "state": state.stored_own(state.own()),
        }

    def load_state_dict(self, saved: Saved) -> None:
        """The place is sought when the first batch is asked for, which a run that has ended never does."""
        place, passes = self._place, self._passes
        if place is not None and self._pass is not None and saved.get("excerpt") == _checksum(place.excerpt):
            return
        self._was_changed, self._place, self._pass = passes.has_changed(), None, None
        self._seek(saved)
        self._state.set_attributes(saved["now"]["attributes"])
        self._state.set_random(unpacked(saved["now"]["random"]))
        passes.mark()

    def _seek(self, saved: Saved) -> None:
        self._must_seek = "origin" in saved and not self._keeps_its_place
        if self._must_seek:
            attributes = self._state.at_first | saved["origin"]["attributes"]
            self._loaded = saved | {"origin": saved["origin"] | {"attributes": attributes}}

    def follow(self, earlier: "Bookmark", position: int) -> None:
        """Go on where an earlier `fit` left the same loader."""
        if earlier is not self and earlier._passes.given is self._passes.given:
            self._state.at_first, self._keeps_its_place = earlier._state.at_first, self._passes.runs_once
            self._was_changed = True
            self._seek(earlier.state_dict() if position else {})

    def _within_epoch(self, saved: Saved, epoch: int, position: int) -> tuple[Iterator[Shard], Window | None]:
        """By the loader's own state if that gives the latest window again, and else by reading the pass again."""
        state, passes, now = self._state, self._passes, self._state.random()
        # Release 0.2.0 noted the window that was to come next.
        number = saved.get("number", position)
        has_state = self._everywhere(state.can_take(saved["own"]) and not passes.runs_once)
        # A worker that has given no batch yet would give the right one, whatever the others have lost.
        ways = [self._by_state] if has_state and number and number * self._size >= state.workers else []
        window: Window | None
        for way in [*ways, self._by_replay, *([self._by_state] if has_state else [])]:
            shards, window = way(saved, epoch, number)
            if self._everywhere(_is_noted(window, saved)):
                break
        else:
            if self._is_own_word_enough(saved):
                self._take_state(saved)
                passes.on_next_start = partial(state.set_random, now)
                return self._shards(epoch, position * self._size), None
            if passes.reading.repeatable and not (self._was_changed and self._is_repeatable(saved, epoch)):
                raise self._refusal(
                    f"the batches that it gave before the run stopped, {position} steps into an epoch"
                )
            shards, window = self._by_replay(saved, epoch, number)
        state.set_random(now)
        return shards, window if number == position else None

    def _by_state(self, saved: Saved, epoch: int, number: int) -> tuple[Iterator[Shard], Window]:
        self._passes.rewind(unpacked_standing(saved["origin"]))
        self._state.set_own(saved["own"])
        # Starting a pass draws numbers that the unbroken run did not draw at this place.
        self._passes.on_next_start = partial(self._state.set_random, unpacked(saved["random"]) or {})
        shards = self._shards(epoch, number * self._size)
        window = self._take(shards)
        self._state.settle_own()
        return shards, window

    def _by_replay(self, saved: Saved, epoch: int, number: int) -> tuple[Iterator[Shard], Window]:
        self._passes.rewind(unpacked_standing(saved["origin"]))
        shards = self._shards(epoch, 0)
        if number:
            self._take(shards, number - 1)
            # An evaluation or a hook may have drawn numbers between two batches.
            self._state.set_random(unpacked(saved["random"]) or {})
        return shards, self._take(shards)

    def _after_epoch(self, saved: Saved, ended: int) -> None:
        """A loader that can begin its last pass again as it did, will begin the next as it would have."""
        passes = self._passes
        now = passes.standing() | {"passes": saved["now"]["passes"], "starts_workers": False}
        if not passes.runs_once and not self._everywhere(passes.is_at(now)) and not self._repeats(saved, ended):
            is_exact = self._follows_its_state(saved, ended) or (
                self._was_changed and self._is_repeatable(saved, ended)
            )
            if passes.reading.repeatable and not is_exact:
                raise self._refusal("the batches that it gave before the run stopped")
        passes.rewind(now)

    def _repeats(self, saved: Saved, epoch: int) -> bool:
        # Any new loader gives its first pass alike. So one that is known to carry state over is read to the end of that
        # pass, and any other has to begin it twice.
        carries_over = (
            self._passes.is_pipeline or self._passes.has_persistent_workers or self._state.has_epoch_calls
        )
        for _ in range(1 if epoch or carries_over else 2):
            shards, window = self._by_replay(saved, epoch, 0)
            if not self._everywhere(_checksum(_pairs(window)) == saved["first"]):
                return False
        if carries_over and not epoch:
            deque(shards, maxlen=0)
        return True

    def _follows_its_state(self, saved: Saved, ended: int) -> bool:
        """Whether the loader could be given the state that it had after the pass."""
        if self._passes.has_persistent_workers:
            return False
        if "number" not in saved:
            return self._take_state({"state": saved["own"]}, settles=True)
        if self._everywhere(self._state.can_take(saved["own"])):
            window = self._by_state(saved, ended, saved["number"])[1]
            if not self._everywhere(_is_noted(window, saved)) and not self._is_own_word_enough(saved):
                return False
        return self._take_state(saved, settles=True)

    def _is_own_word_enough(self, saved: Saved) -> bool:
        """A loader that reads the model, or what a hook has changed, cannot give an earlier batch again."""
        is_excused = self._was_changed or not self._passes.reading.repeatable
        return self._everywhere(
            is_excused and not self._state.workers and self._state.can_take(saved.get("state"))
        )

    def _take_state(self, saved: Saved, settles: bool = False) -> bool:
        if can_take := self._everywhere(self._state.can_take(saved.get("state"))):
            self._state.set_own(saved["state"])
            if settles:
                self._state.settle_own()
        return can_take

    def _is_repeatable(self, saved: Saved, epoch: int) -> bool:
        """Whether the order follows from what a checkpoint holds, which then holds for changed data too."""
        if self._passes.runs_once or self._passes.is_pipeline:
            return False
        first, second = (_checksum(_pairs(self._by_replay(saved, epoch, 0)[1])) for _ in range(2))
        return self._everywhere(first == second)

    def _everywhere(self, holds: bool) -> bool:
        return all(self._passes.reading.gather(holds))

    def _refusal(self, what: str) -> PolytrainError:
        passes = self._passes
        if passes.is_pipeline:
            way_out = "give each of its shuffles a seed, and augment with tf.random's stateless functions"
        elif passes.has_persistent_workers:
            way_out = "set persistent_workers=False, as such workers keep their generators to themselves"
        else:
            way_out = "seed it, give it state_dict and load_state_dict, or pass the data set itself"
        return PolytrainError(
            f"{passes.reading.name} does not repeat {what}. Either it is other data, or its order and its random "
            "draws cannot be restored. To go on with the batches that it gives now, pass data.Loader(loader, "
            f"repeatable=False). For a run that resumes exactly, {way_out}."
        )


def _pairs(window: Iterable[Shard]) -> list[Any]:
    return [shard[:2] for shard in window if shard.valid]


def _excerpt(window: Window) -> list[Any]:
    """Copies of a few values, which are quick to take at each step. The model may change the rest in place."""
    found = []
    for leaf in tree.leaves(_pairs(window)):
        if device_tensors.is_on_device(leaf):
            found.append(leaf.reshape(-1)[:: leaf.numel() // _EXCERPT_VALUES | 1].clone())
        else:
            arrays = [leaf] if type(leaf) is np.ndarray else arrays_of(leaf)
            found += [array.flat[:: array.size // _EXCERPT_VALUES | 1] for array in arrays]
    return found


def _is_noted(window: Window, saved: Saved) -> bool:
    if "excerpt" in saved:
        return bool(window) and _checksum(_excerpt(window)) == saved["excerpt"]
    return bool(window) and _checksum(_pairs(window)) == saved["ahead"]


def _checksum(arrays: list[Any]) -> int:
    total = 0
    for array in arrays_of(arrays):
        total = zlib.crc32(array.tobytes(), total)
    return total


def _deferred_checksum(window: Window) -> Callable[[], int]:
    """Of the window as it is now. Only the call that gives it waits for a device."""
    found: list[int] = []
    downloads = device_tensors.Downloads(lambda pairs: found.append(_checksum(pairs)))
    downloads(_pairs(window))

    def result() -> int:
        downloads.finish()
        return found[0]

    return result
