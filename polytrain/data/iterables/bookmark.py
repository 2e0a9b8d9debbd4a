"""Notes where training stands in a loader of the user's own."""

from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from polytrain.data.iterables.loader_state import PassStart, Saved
from polytrain.data.iterables.packing import packed
from polytrain.data.iterables.passes import Passes
from polytrain.data.iterables.places import (
    Excerpt,
    LoaderPosition,
    OpenEpoch,
    PositionSearch,
    StepShards,
    take_step,
)
from polytrain.data.loading.batch import Shard


class _LatestStep(NamedTuple):
    """The latest step that was read, and the loader's generators and state before it gave that."""

    epoch: int
    number: int
    excerpt: Excerpt
    random: Saved | None
    state: bytes | None


class Bookmark:
    """All processes make the same calls."""

    def __init__(self, passes: Passes, open_epoch: OpenEpoch) -> None:
        self._passes, self._state, self._open_epoch = passes, passes.state, open_epoch
        self._size = passes.reading.layout.shards_per_step
        self.is_saved = False
        """Whether checkpoints are written. If not, the loader's state is not noted at each step."""
        self._origin: PassStart | None = None
        self._first: Excerpt | None = None
        """That of the pass's first step, unless the run was resumed after it."""
        self._latest: _LatestStep | None = None
        self._rest_of_pass: Iterator[Shard] | None = None
        self._state_after_pass: bytes | None = None
        self._loaded: LoaderPosition = {}
        self._must_seek = self._was_changed = self._keeps_its_place = False

    def steps(self, epoch: int, position: int) -> Iterator[StepShards]:
        """Those of an epoch from `position` on. Each is read only when it is asked for."""
        shards, step = self._open(epoch, position)
        for number in count(position):
            random, state = None, None if number else self._state_after_pass
            self._rest_of_pass = None
            if step is None:
                if self.is_saved and number:
                    random, state = self._state.random(), self._state.copied_state()
                step = take_step(shards, self._size)
            if not step:
                self._state_after_pass = self._state.copied_state() if self.is_saved else None
                return
            self._latest = _LatestStep(epoch, number, Excerpt(step), random, state)
            if not number:
                self._origin, self._first = self._passes.origin, self._latest.excerpt
            # Worker processes would stay for as long as the Trainer.
            self._rest_of_pass = None if self._passes.loader.workers else shards
            yield step
            step = None

    def is_paused_at(self, epoch: int, position: int) -> bool:
        """Whether the pass that an earlier `fit` left can simply go on."""
        latest = self._latest
        is_there = latest is not None and (latest.epoch, latest.number + 1) == (epoch, position)
        return is_there and self._rest_of_pass is not None and not self._passes.is_disturbed

    def _open(self, epoch: int, position: int) -> tuple[Iterator[Shard], StepShards | None]:
        """The pass, at `position`. If the step there had to be read already, that too."""
        passes, saved = self._passes, self._loaded
        can_go_back = passes.reading.repeatable or not (passes.loader.runs_once or passes.length is None)
        if self._must_seek:
            self._must_seek, self._first = False, None
            self._origin = self._state.completed(saved["origin"], only_samplers=False)
            if assigned := saved.get("assigned"):
                self._origin["attributes"] |= assigned["at_origin"]
            self._was_changed = any(passes.reading.gather(self._was_changed or passes.has_changed()))
            search = PositionSearch(passes, self._open_epoch, saved, self._was_changed)
            search.restore_assigned(is_within_epoch=position > 0)
            if not can_go_back:
                if passes.loader.runs_once:
                    passes.drop_first()
                search.load_state()
            elif position:
                return search.within_epoch(epoch, position)
            else:
                search.after_epoch(epoch - 1)
                self._state_after_pass = self._state.as_copied(saved["state_now"])
        elif self._rest_of_pass is not None and self.is_paused_at(epoch, position):
            return self._rest_of_pass, None
        shards = self._open_epoch(epoch, 0)
        if can_go_back:
            if position and not self._keeps_its_place:
                take_step(shards, self._size, position - 1)
            self._origin = passes.origin
        return shards, None

    def state_dict(self) -> LoaderPosition:
        state, latest, now = self._state, self._latest, self._passes.next_start()
        if latest is None:
            return self._loaded | {"now": packed(*state.only_moved(now))}
        assigned = state.assigned(self._origin or now)
        now, origin = packed(state.only_moved(now, self._origin or now))
        return {
            "now": now,
            "origin": origin,
            "first": self._first.checksum() if self._first else self._loaded.get("first"),
            "number": latest.number,
            "latest": latest.excerpt.checksum(),
            "random": packed(latest.random),
            "state_before": state.stored_state(latest.state),
            "state_now": state.stored_state(state.copied_state()),
            "assigned": assigned,
        }

    def load_state_dict(self, saved: LoaderPosition) -> None:
        """The place is sought when the first batch is asked for, which a run that has ended never does."""
        latest, passes = self._latest, self._passes
        if latest and self._rest_of_pass is not None and saved.get("latest") == latest.excerpt.checksum():
            return
        self._was_changed, self._latest, self._rest_of_pass = passes.has_changed(), None, None
        self._plan_search(saved)
        self._state.set_attributes(saved["now"]["attributes"])
        self._state.set_random(saved["now"]["random"])
        passes.mark()

    def follow(self, earlier: "Bookmark", position: int) -> None:
        """Go on where an earlier `fit` left the same loader."""
        if earlier is not self and earlier._passes.loader.data is self._passes.loader.data:
            self._state.follow(earlier._state)
            self._keeps_its_place, self._was_changed = self._passes.loader.runs_once, True
            # What was assigned is still there, unless the user has set it back on purpose.
            self._plan_search(earlier.state_dict() | {"assigned": None} if position else {})

    def _plan_search(self, saved: LoaderPosition) -> None:
        self._must_seek = "origin" in saved and not self._keeps_its_place
        if self._must_seek:
            self._loaded = saved | {"origin": self._state.completed(saved["origin"], only_samplers=True)}
