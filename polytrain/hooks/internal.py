"""Hooks that the loop adds by itself, for a native scheduler and for a loader of the user's own."""

from collections.abc import Mapping

from polytrain.data.iterables.packing import packed, unpacked
from polytrain.data.iterables.places import LoaderPosition
from polytrain.data.iterables.source import IterableSource
from polytrain.data.loading import generators
from polytrain.data.loading.frameworks import Sources
from polytrain.data.loading.source import BatchSource, Reading
from polytrain.errors import PolytrainError, warn
from polytrain.hooks.base import Hook
from polytrain.native.optimizers import NativeOptimizer
from polytrain.state import Report, RunState
from polytrain.utils.tree import Tree


class Scheduling(Hook):
    waits = False

    def __init__(self, native: NativeOptimizer) -> None:
        assert native.controls.scheduler is not None
        self.every, self._scheduler, self._watch = native.interval, native.controls.scheduler, native.watch

    def after_step(self, state: RunState, report: Report) -> None:
        if self._watch is None:
            self._scheduler.advance(state.step, state.epoch)

    def after_score(self, state: RunState, step: int, metrics: Mapping[str, float]) -> None:
        # A run that was not stopped here would not have made this evaluation.
        if self._watch is None or state.is_closing_evaluation:
            return
        if self._watch not in metrics:
            raise PolytrainError(f"The scheduler watches {self._watch!r}. Choose from {', '.join(metrics)}.")
        self._scheduler.observe(metrics[self._watch], state.step, state.epoch)

    def state_dict(self) -> dict[str, Tree]:
        return self._scheduler.state_dict()

    def load_state_dict(self, saved: dict[str, Tree]) -> None:
        self._scheduler.load_state_dict(saved)


class StepGenerators(Hook):
    """Keeps each process's state of the generators that the model and the loss hold, which the script has seeded."""

    def __init__(self, sources: Sources, reading: Reading) -> None:
        self._sources, self._reading = sources, reading
        self._states: list[Tree] = []

    def gather(self) -> None:
        """On all processes, before the chief takes a snapshot."""
        self._states = self._reading.gather(packed(generators.states(self._sources)))

    def state_dict(self) -> dict[str, Tree]:
        return {"states": self._states}

    def load_state_dict(self, saved: dict[str, Tree]) -> None:
        if states := saved["states"]:
            generators.set_states(self._sources, unpacked(states[self._reading.layout.rank % len(states)]))


class LoaderPlace(Hook):
    """Keeps each process's place in a loader of the user's own."""

    def __init__(self, source: IterableSource) -> None:
        self._bookmark, self._reading = source.bookmark, source.reading
        self._places: list[LoaderPosition] = []
        self.was_loaded = False

    @classmethod
    def of(cls, source: BatchSource) -> "LoaderPlace | None":
        return cls(source) if isinstance(source, IterableSource) else None

    def gather(self) -> None:
        """On all processes, before the chief takes a snapshot."""
        if self._reading.layout.processes > 1:
            self._places = self._reading.gather(self._bookmark.state_dict())

    def state_dict(self) -> dict[str, Tree]:
        return {
            "places": [self._bookmark.state_dict()] if self._reading.layout.processes == 1 else self._places
        }

    def load_state_dict(self, saved: dict[str, Tree]) -> None:
        if len(saved["places"]) == self._reading.layout.processes:
            self._places, self.was_loaded = saved["places"], True
            self._bookmark.load_state_dict(self._places[self._reading.layout.rank])

    def warn_if_missing(self, state: RunState) -> None:
        """After a checkpoint was restored."""
        if state.position and state.is_chief and not self.was_loaded:
            warn(
                f"The run stopped {state.position} steps into an epoch of your own loader, and its checkpoint does not "
                "hold the loader's order. Unless that is the same now, this epoch sees some samples twice and others "
                "not at all."
            )
