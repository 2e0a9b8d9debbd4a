"""Finds a stored place in a loader of the user's own: by the loader's state, or by reading its pass again.

A place names one step's batches and holds their checksum, by which it is confirmed. All processes make the same calls.
"""

import math
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import TypedDict

import numpy as np

from polytrain.data.iterables.loader_state import Assigned, PassStart, Saved
from polytrain.data.iterables.passes import Passes
from polytrain.data.loading import device_tensors
from polytrain.data.loading.batch import Shard
from polytrain.data.loading.fingerprints import arrays_of
from polytrain.errors import PolytrainError, listing
from polytrain.utils import tree
from polytrain.utils.tree import Tree

_CHECKED_VALUES = 256

StepShards = list[Shard]
"""This process's shards of one step."""
OpenEpoch = Callable[[int, int], Iterator[Shard]]
"""Gives this process's shards of an epoch, given how many of them the loader leaves out by itself."""


class Checksum(TypedDict):
    values: int | None
    crc: int


class LoaderPosition(TypedDict, total=False):
    """As a checkpoint holds it. Before the first step, it has only `now`."""

    now: PassStart
    origin: PassStart
    first: Checksum | None
    """That of the first step of the pass that began at `origin`."""
    number: int
    """The step of that pass which the rest describes: the latest, or the one that is to come."""
    latest: Checksum
    random: Saved | None
    """The generators before that step was read."""
    state_before: Saved | None
    state_now: Saved | None
    assigned: Assigned | None


class Excerpt:
    """Copies of about so many values of each array of a step, or with None, of all.

    They are quick to take at each step, and take no wait for a device. The model may change the rest in place.
    """

    def __init__(self, step: StepShards, values: int | None = _CHECKED_VALUES) -> None:
        self._values = values
        self._arrays: list[Tree] = []
        for leaf in tree.leaves([shard[:2] for shard in step if shard.valid]):
            if device_tensors.is_on_device(leaf):
                self._arrays.append(
                    device_tensors.copied(leaf.reshape(-1)[:: self._stride(math.prod(leaf.shape))])
                )
            else:
                arrays = [leaf] if type(leaf) is np.ndarray else arrays_of(leaf)
                self._arrays += [array.flat[:: self._stride(array.size)] for array in arrays]

    def _stride(self, size: int) -> int:
        return size // self._values | 1 if self._values else 1

    def checksum(self) -> Checksum:
        content = b"".join(array.tobytes() for array in arrays_of(self._arrays))
        return {"values": self._values, "crc": zlib.crc32(content)}


def take_step(shards: Iterator[Shard], size: int, skipped_steps: int = 0) -> StepShards:
    return list(islice(shards, skipped_steps * size, (skipped_steps + 1) * size))


class PositionSearch:
    """`was_changed` says whether the user's code has changed the loader, which then cannot give an earlier batch."""

    def __init__(self, passes: Passes, open_epoch: OpenEpoch, saved: LoaderPosition, was_changed: bool) -> None:
        self._passes, self._open_epoch, self._saved, self._was_changed = passes, open_epoch, saved, was_changed
        self._loader, self._state, self._everywhere = (
            passes.loader,
            passes.state,
            passes.reading.holds_everywhere,
        )
        self._size, self._is_strict = passes.reading.layout.shards_per_step, passes.reading.repeatable

    def restore_assigned(self, is_within_epoch: bool) -> None:
        """Sets the numbers that a hook had set before the stop, unless it has done so again at the start."""
        assigned = self._saved.get("assigned") or Assigned(at_origin={}, now={}, others=[])
        keys = self._state.unassigned(assigned["now"]) if self._is_strict else set()
        # A number may describe something else that was set with it. And a first batch may not be read again.
        lacking = self._state.unassigned(assigned["others"])
        names = sorted(key.partition(".")[2] for key in keys | lacking)
        is_refused = keys and (lacking or self._loader.runs_once)
        if refused := next(filter(None, self._passes.reading.gather(names if is_refused else None)), None):
            raise PolytrainError(
                f"Your code changed {listing(map(repr, refused))} of {self._passes.reading.name.lower()} before the run "
                "stopped, and has not done so now. Set it in a hook's on_start too, or in the data's set_epoch. To go on "
                "without that, pass data.Loader(loader, repeatable=False)."
            )
        now = {key: assigned["now"][key] for key in keys}
        at_origin = {key: value for key, value in assigned["at_origin"].items() if key in keys}
        self._state.set_attributes(now)
        # A pass that is to go on keeps the latest numbers. One that has ended is begun again with those it had.
        can_repeat = now == at_origin if is_within_epoch else now.keys() == at_origin.keys()
        self._was_changed |= not self._everywhere(can_repeat)
        if not is_within_epoch:
            origin = self._saved["origin"]
            self._saved = self._saved | {"origin": {**origin, "attributes": origin["attributes"] | at_origin}}

    def within_epoch(self, epoch: int, position: int) -> tuple[Iterator[Shard], StepShards | None]:
        """The pass, at `position`. If the step there had to be read already, that too."""
        saved, state, now = self._saved, self._state, self._state.random()
        number, ways = saved["number"], [self._by_replay]
        if self._everywhere(state.can_load(saved["state_before"]) and not self._loader.runs_once):
            # A worker that has given no batch yet would give the right one, whatever the others have lost.
            is_conclusive = number > 0 and number * self._size >= self._loader.workers
            ways = [self._by_state] * is_conclusive + [self._by_replay, self._by_state]
        for way in ways:
            shards, step = way(epoch, number)
            if self._matches(step, self._saved["latest"]):
                break
        else:
            if self._trusts_state():
                self.load_state()
                self._passes.random_after_start = now
                return self._open_epoch(epoch, position * self._size), None
            if self._is_strict and not self._repeats_itself(epoch):
                raise self._refusal(f", {position} steps into an epoch")
            shards, step = self._by_replay(epoch, number)
        state.set_random(now)
        return shards, step if number == position else None

    def after_epoch(self, ended: int) -> None:
        """A loader that can begin its last pass again as it did, will begin the next as it would have."""
        passes = self._passes
        now = passes.next_start()
        now["passes"], now["starts_workers"] = self._saved["now"]["passes"], False
        is_exact = (
            self._loader.runs_once
            or self._everywhere(passes.is_at(now))
            or self._begins_again(ended)
            or self._follows_its_state(ended)
            or self._repeats_itself(ended)
        )
        if self._is_strict and not is_exact:
            raise self._refusal("")
        passes.rewind(now)
        lacks_state = not self._loader.runs_once and self._state.lacks(self._saved["state_now"])
        if not self._everywhere(not lacks_state) and self.load_state():
            self._loader.apply_loaded_state()
            self._state.set_random(now["random"])

    def load_state(self) -> bool:
        """Gives the loader its latest state, if it can take that."""
        stored = self._saved["state_now"]
        if (can_load := self._everywhere(self._state.can_load(stored))) and stored:
            self._state.load(stored)
        return can_load

    def _by_state(self, epoch: int, number: int) -> tuple[Iterator[Shard], StepShards]:
        self._passes.rewind(self._saved["origin"])
        self._state.load(self._saved["state_before"] or {})
        # Starting a pass draws numbers that the unbroken run did not draw at this place.
        self._passes.random_after_start = self._saved["random"]
        shards = self._open_epoch(epoch, number * self._size)
        step = take_step(shards, self._size)
        self._loader.apply_loaded_state()
        return shards, step

    def _by_replay(self, epoch: int, number: int) -> tuple[Iterator[Shard], StepShards]:
        self._passes.rewind(self._saved["origin"])
        shards = self._open_epoch(epoch, 0)
        if number:
            take_step(shards, self._size, number - 1)
            # An evaluation or a hook may have drawn numbers between two batches.
            self._state.set_random(self._saved["random"])
        return shards, take_step(shards, self._size)

    def _matches(self, step: StepShards, saved: Checksum | None) -> bool:
        return self._everywhere(bool(step and saved and Excerpt(step, saved["values"]).checksum() == saved))

    def _begins_again(self, epoch: int) -> bool:
        # Any new loader gives its first pass alike. So one that is known to carry state over is read to the end of that
        # pass, and any other has to begin it twice.
        loader = self._loader
        carries_over = loader.is_pipeline or loader.has_persistent_workers or loader.has_epoch_calls
        for _ in range(1 if epoch or carries_over else 2):
            shards, step = self._by_replay(epoch, 0)
            if not self._matches(step, self._saved["first"]):
                return False
        if carries_over and not epoch:
            deque(shards, maxlen=0)
        return True

    def _follows_its_state(self, ended: int) -> bool:
        """Whether the loader could be given the state that it had after the pass."""
        if self._loader.has_persistent_workers:
            return False
        if self._everywhere(self._state.can_load(self._saved["state_before"])):
            _, step = self._by_state(ended, self._saved["number"])
            if not self._matches(step, self._saved["latest"]) and not self._trusts_state():
                return False
        if is_loaded := self.load_state():
            self._loader.apply_loaded_state()
        return is_loaded

    def _trusts_state(self) -> bool:
        """A loader that reads the model, or what a hook has changed, cannot confirm its state by an earlier batch."""
        is_excused = (self._was_changed or not self._is_strict) and not self._loader.workers
        return self._everywhere(is_excused and self._state.can_load(self._saved["state_now"]))

    def _repeats_itself(self, epoch: int) -> bool:
        """For data that was changed: whether its order still follows from what the checkpoint holds."""
        if not self._was_changed or self._loader.runs_once or self._loader.is_pipeline:
            return False
        first, second = (self._by_replay(epoch, 0)[1] for _ in range(2))
        return self._matches(second, Excerpt(first, None).checksum())

    def _refusal(self, when: str) -> PolytrainError:
        if self._loader.is_pipeline:
            way_out = "give each of its shuffles a seed, and augment with tf.random's stateless functions"
        elif self._loader.has_persistent_workers:
            way_out = "set persistent_workers=False, as such workers keep their generators to themselves"
        else:
            way_out = "seed it, give it state_dict and load_state_dict, or pass the data set itself"
        return PolytrainError(
            f"{self._passes.reading.name} does not repeat the batches that it gave before the run stopped{when}. Either "
            "it is other data, or its order and its random draws cannot be restored. To go on with the batches that it "
            f"gives now, pass data.Loader(loader, repeatable=False). For a run that resumes exactly, {way_out}."
        )
