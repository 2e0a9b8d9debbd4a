"""Hooks that the loop adds by itself, for a native scheduler and for a loader of the user's own."""

from collections.abc import Mapping
from typing import Any

from polytrain.data.iterables.loader_state import packed, unpacked
from polytrain.data.iterables.source import IterableSource
from polytrain.data.loading import generators
from polytrain.data.loading.sources import Reading
from polytrain.errors import PolytrainError
from polytrain.hooks.base import Hook
from polytrain.native.optimizers import NativeOptimizer
from polytrain.state import Report, RunState


class Scheduling(Hook):
    waits = False

    def __init__(self, native: NativeOptimizer) -> None:
        self.every, self._scheduler, self._watch = native.interval, native.scheduler, native.watch

    def after_step(self, state: RunState, report: Report) -> None:
        if hasattr(
            self._scheduler, "step_update"
        ):  # timm's are told the time, and use the unit that they count
            self._scheduler.step_update(state.step)
            self._scheduler.step(state.epoch)
        elif self._watch is None:
            self._scheduler.step()

    def after_score(self, state: RunState, step: int, metrics: Mapping[str, float]) -> None:
        # A run that was not stopped here would not have made this evaluation.
        if self._watch is None or state.is_closing_evaluation:
            return
        if self._watch not in metrics:
            raise PolytrainError(f"The scheduler watches {self._watch!r}. Choose from {', '.join(metrics)}.")
        self._scheduler.step(metrics[self._watch])

    def state_dict(self) -> dict[str, Any]:
        return self._scheduler.state_dict()

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._scheduler.load_state_dict(saved)


class StepGenerators(Hook):
    """Keeps each process's state of the generators that the model and the loss hold, which the script has seeded."""

    def __init__(self, sources: generators.Sources, reading: Reading) -> None:
        self._sources, self._reading = sources, reading
        self._states: list[Any] = []

    def gather(self) -> None:
        """On all processes, before the chief takes a snapshot."""
        self._states = self._reading.gather(packed(generators.states(self._sources)))

    def state_dict(self) -> dict[str, Any]:
        return {"states": self._states}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if states := saved["states"]:
            generators.set_states(self._sources, unpacked(states[self._reading.layout.rank % len(states)]))


class LoaderPlace(Hook):
    """Keeps each process's place in a loader of the user's own."""

    def __init__(self, source: IterableSource) -> None:
        self._source = source
        self._places: list[Any] = []
        self.was_loaded = False

    def gather(self) -> None:
        """On all processes, before the chief takes a snapshot."""
        if self._source.reading.layout.processes > 1:
            self._places = self._source.reading.gather(self._source.bookmark.state_dict())

    def state_dict(self) -> dict[str, Any]:
        is_alone = self._source.reading.layout.processes == 1
        return {"places": [self._source.bookmark.state_dict()] if is_alone else self._places}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        layout = self._source.reading.layout
        if len(saved["places"]) == layout.processes:
            self._places, self.was_loaded = saved["places"], True
            self._source.bookmark.load_state_dict(self._places[layout.rank])
