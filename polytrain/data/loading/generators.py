"""The random generators that data may draw from: the global ones of Python, NumPy and the frameworks, and its own."""

import pickle
import random
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from polytrain import backends
from polytrain.data.loading import holdings


class UnseededDraw(BaseException):
    """No Exception, so that a data set that skips its own errors lets it pass."""


class HeldDraw(UnseededDraw):
    """From a generator that the data holds."""


class RandomSource(NamedTuple):
    state: Callable[[], Any]
    set_state: Callable[[Any], Any]
    seed: Callable[[int], Any]
    refusing: Callable[[], AbstractContextManager[Any]] = nullcontext
    """Inside, a draw by this thread raises `UnseededDraw`."""
    is_storable: bool = True
    generator: Any = None
    """The object itself, where data may hold it."""


Sources = Mapping[str, RandomSource]


_PYTHON = RandomSource(random.getstate, random.setstate, random.seed, generator=random.seed.__self__)  # type: ignore[attr-defined]
_NUMPY = RandomSource(
    lambda: np.random.get_state(legacy=False),
    np.random.set_state,
    lambda seed: np.random.seed(seed % 2**32),
    generator=np.random.mtrand._rand,
)


def loading_modules() -> list[Any]:
    """What each loaded framework's adapter knows of its generators and loaders."""
    return [own.loading_functions() for own in backends.imported() if hasattr(own, "loading_functions")]


def in_use(loader: Any = None) -> Sources:
    """The global ones, and those that `loader` has of its own."""
    found = {"python": _PYTHON, "numpy": _NUMPY}
    for adapter in loading_modules():
        found |= adapter.random_sources()
    return found if loader is None else found | held_by(loader)


def held_by(loader: Any, but: Any = None) -> dict[str, RandomSource]:
    """Those of a loader, its samplers, its data set and their transforms, by their paths. `but` is not searched."""
    found, adapters = {}, loading_modules()
    shared = {id(source.generator) for source in in_use().values()}
    for path, value in holdings.walk(loader, but=but):
        if id(value) not in shared:
            sources = _as_source(value), *(adapter.as_source(value) for adapter in adapters)
            if source := next(filter(None, sources), None):
                found[path] = source._replace(generator=value)
    return found


def _as_source(value: Any) -> RandomSource | None:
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


def states(sources: Sources) -> dict[str, Any]:
    return {name: source.state() for name, source in sources.items()}


def fingerprint(sources: Sources) -> bytes:
    return pickle.dumps(states(sources))


def are_equal(first: Any, second: Any) -> bool:
    """For states, which hold arrays."""
    return pickle.dumps(first) == pickle.dumps(second)


def set_states(sources: Sources, saved: Mapping[str, Any]) -> None:
    for name in sources.keys() & saved.keys():
        sources[name].set_state(saved[name])


def seed_all(sources: Sources, seed: int) -> None:
    for number, (name, source) in enumerate(sources.items()):
        # Most of them are the same algorithm, and would repeat each other.
        source.seed(seed ^ (zlib.crc32(name.encode()) if name.startswith("loader") else number))


def set_apart(sources: Sources, salt: Any) -> None:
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


def borrowed(loader: Any = None) -> AbstractContextManager[Sources]:
    """The generators, which are left as they were found."""
    return preserved(in_use(loader))
