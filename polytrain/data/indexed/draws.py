"""Finds out which random generators a data set draws from, so that only those are seeded for each sample."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from polytrain.data.loading import frameworks, generators, global_draws
from polytrain.data.loading.frameworks import Sources, UnseededDraw
from polytrain.data.loading.loader import Subset
from polytrain.data.loading.prefetch import Job, Output
from polytrain.utils.origins import is_polytrains

# Training and validation data may share a transform, and are read at the same time.
_held_lock = threading.RLock()


class HeldDraw(UnseededDraw):
    """From a generator that the data holds."""


class DataDraws:
    """`step_generators` gives those that the model and the loss hold."""

    def __init__(self, step_generators: Callable[[], Sources] = dict) -> None:
        self._step_generators = step_generators
        self.held: Sources = {}
        self.uses_global = False
        """Whether samples were seen to draw from a generator that a step may use too."""
        self.uses_held = False
        """The same for those that the data set holds, which one thread may use."""
        self.needs_watching = False
        self._runs_code = self._is_looking = False
        self._seeded_positions: list[bytes] = []

    def search(self, data: object, collate: object) -> None:
        """Finds the generators that the data holds now."""
        self._runs_code = type(data) is not list or collate is not None
        inner = data
        while isinstance(inner, Subset):
            inner = inner.data
        kind = type(inner)
        self.held = {} if kind is list and collate is None else generators.held_by((data, collate))
        is_plain = any(kind in framework.plain_datasets for framework in frameworks.loaded())
        is_known = kind is list or is_plain or is_polytrains(kind) or hasattr(data, "sample")
        self.needs_watching = collate is not None or not is_known or bool(self.held)

    @contextmanager
    def looking(self) -> Iterator[None]:
        """Inside, samples are read with all generators seeded, to see which of them move."""
        self._is_looking = self._runs_code
        try:
            yield
        finally:
            self._is_looking = False

    def in_need_of_seeds(self) -> AbstractContextManager[Sources]:
        """Surrounds the reading of a shard. The generators that it gives are put back afterwards."""
        if self.uses_global or self._is_looking:
            return self._reserved({**generators.in_use(), **self.held})
        return self._reserved(self.held) if self.uses_held else nullcontext({})

    @contextmanager
    def _reserved(self, sources: Sources) -> Iterator[Sources]:
        with _held_lock if self.held else nullcontext(), generators.preserved(sources):
            self._seeded_positions = []
            yield sources
            self._note_moves()

    def seed(self, sources: Sources, seed: int) -> None:
        """Before each sample."""
        self._note_moves()
        generators.seed_all(sources, seed)
        if self._is_looking:
            self._seeded_positions = [generators.position(generators.in_use()), generators.position(self.held)]

    def _note_moves(self) -> None:
        if self._seeded_positions:
            of_global, of_held = self._seeded_positions
            self.uses_global |= generators.position(generators.in_use()) != of_global
            if not self.uses_held and generators.position(self.held) != of_held:
                self.seed_held()

    def seed_held(self) -> None:
        """From now on."""
        of_step = {id(source.generator) for source in self._step_generators().values()}
        self.uses_held = True
        self.uses_global |= any(id(source.generator) in of_step for source in self.held.values())

    def watched(self, work: Callable[[Job], Output], job: Job) -> Output:
        """Raises `UnseededDraw` if the job may have drawn from a generator that is not seeded."""
        unseeded = {} if self.uses_held else self.held
        before, output = generators.position(unseeded), global_draws.without_draws(work, job)
        if generators.position(unseeded) != before:
            raise HeldDraw
        return output
