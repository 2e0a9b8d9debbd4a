"""The random generators that data may draw from: the global ones of Python, NumPy and the frameworks, and its own."""

import pickle
import random
import zlib
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import numpy as np

from polytrain.data.loading import frameworks, holdings
from polytrain.data.loading.frameworks import RandomSource, Sources
from polytrain.utils.tree import Tree

_PYTHON = RandomSource(random.getstate, random.setstate, random.seed, generator=random.seed.__self__)  # type: ignore[attr-defined]
_NUMPY = RandomSource(
    lambda: np.random.get_state(legacy=False),
    np.random.set_state,
    lambda seed: np.random.seed(seed % 2**32),
    generator=np.random.mtrand._rand,
)


def in_use(loader: object = None) -> Sources:
    """The global ones, and those that `loader` holds."""
    found = {"python": _PYTHON, "numpy": _NUMPY} | of_frameworks()
    return found if loader is None else found | held_by(loader)


def of_frameworks() -> dict[str, RandomSource]:
    return {
        name: source for objects in frameworks.loaded() for name, source in objects.global_generators().items()
    }


def held_by(loader: object, but: object = None) -> dict[str, RandomSource]:
    """Those of a loader, its samplers, its data set and their transforms, by their paths. `but` is not searched."""
    adopters = [as_source, *(framework.adopt_generator for framework in frameworks.loaded())]
    shared = {id(source.generator) for source in in_use().values()}
    return {
        path: source._replace(generator=value)
        for path, value in holdings.walk(loader, but=but)
        for adopt in adopters
        if id(value) not in shared and (source := adopt(value))
    }


def as_source(value: Tree) -> RandomSource | None:
    """For a generator of Python or NumPy."""
    kind = type(value)
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return RandomSource(value.getstate, value.setstate, value.seed)
    if issubclass(kind, np.random.RandomState):
        get_state = partial(value.get_state, legacy=False)
        if type(bits := value._bit_generator) is np.random.MT19937:
            return RandomSource(get_state, value.set_state, lambda seed: value.seed(seed % 2**32))
        return RandomSource(get_state, value.set_state, lambda seed: value.set_state(type(bits)(seed).state))
    if issubclass(kind, np.random.Generator):
        bits = value.bit_generator
        set_state = partial(setattr, bits, "state")
        return RandomSource(lambda: bits.state, set_state, lambda seed: set_state(type(bits)(seed).state))
    return None


def states(sources: Sources) -> dict[str, Tree]:
    return {name: source.state() for name, source in sources.items()}


def position(sources: Sources) -> bytes:
    """Differs after any draw."""
    return pickle.dumps(states(sources))


def are_equal(first: Tree, second: Tree) -> bool:
    """For states, which hold arrays."""
    return pickle.dumps(first) == pickle.dumps(second)


def set_states(sources: Sources, saved: Mapping[str, Tree]) -> None:
    for name in sources.keys() & saved.keys():
        sources[name].set_state(saved[name])


def seed_all(sources: Sources, seed: int) -> None:
    for number, (name, source) in enumerate(sources.items()):
        # Most of them are the same algorithm, and would repeat each other.
        source.seed(seed ^ (zlib.crc32(name.encode()) if name.startswith("loader") else number))


def set_apart(sources: Sources, salt: object) -> None:
    """For copies of the same generators in several processes. What they were seeded with still counts."""
    for source in sources.values():
        source.seed(zlib.crc32(pickle.dumps((source.state(), salt))))


@contextmanager
def preserved(sources: Sources) -> Iterator[Sources]:
    before = states(sources)
    try:
        yield sources
    finally:
        set_states(sources, before)


def left_unchanged(loader: object = None) -> AbstractContextManager[Sources]:
    """Preserves the global generators, and those that `loader` holds."""
    return preserved(in_use(loader))
