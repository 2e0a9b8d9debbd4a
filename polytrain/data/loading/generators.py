"""The random generators that data may draw from: the global ones of Python, NumPy and the frameworks, and its own."""

import pickle
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from types import BuiltinMethodType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from polytrain import backends

# The search for a loader's own generators stops after this many objects, and passes over longer lists, which hold data.
_MOST_SEARCHED, _LONGEST_SEARCHED = 2000, 64


class UnseededDraw(BaseException):
    """No Exception, so that a data set that skips its own errors lets it pass."""


class RandomSource(NamedTuple):
    state: Callable[[], Any]
    set_state: Callable[[Any], Any]
    seed: Callable[[int], Any]
    refusing: Callable[[], AbstractContextManager[Any]] = nullcontext
    """Inside, a draw by this thread raises `UnseededDraw`."""
    is_storable: bool = True


Sources = Mapping[str, RandomSource]


def _watched(
    state: Callable[[], Any], set_state: Callable[[Any], Any], seed: Callable[[int], Any]
) -> RandomSource:
    @contextmanager
    def refusing() -> Iterator[None]:
        before = state()
        yield
        if not are_equal(state(), before):
            raise UnseededDraw

    return RandomSource(state, set_state, seed, refusing)


_PYTHON = _watched(random.getstate, random.setstate, random.seed)
_NUMPY = _watched(
    lambda: np.random.get_state(legacy=False), np.random.set_state, lambda seed: np.random.seed(seed % 2**32)
)


def loading_modules() -> list[Any]:
    """What each loaded framework's adapter knows of its generators and loaders."""
    return [own.loading_functions() for own in backends.imported() if hasattr(own, "loading_functions")]


def in_use(loader: Any = None) -> Sources:
    """The global ones, and those that `loader` has of its own."""
    found = {"python": _PYTHON, "numpy": _NUMPY}
    for adapter in loading_modules():
        found |= adapter.random_sources()
    return found if loader is None else found | _held_by(loader)


def _held_by(loader: Any) -> dict[str, RandomSource]:
    """Those among the attributes of a loader, its samplers, its data set and their transforms, by their paths."""
    found, adapters = {}, loading_modules()
    seen: set[int] = set()
    waiting = deque([("loader", loader)])
    while waiting and len(seen) < _MOST_SEARCHED:
        path, value = waiting.popleft()
        if isinstance(value, (int, float, str, type, ModuleType)) or id(value) in seen:
            continue
        seen.add(id(value))
        if source := _as_source(value) or next(filter(None, (own.as_source(value) for own in adapters)), None):
            found[path] = source
        else:
            waiting += [(f"{path}.{key}", part) for key, part in _parts(value)]
    return found


def _parts(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, (list, tuple, dict)):
        parts = value.items() if isinstance(value, dict) else enumerate(value)
        return parts if len(value) <= _LONGEST_SEARCHED else ()
    if isinstance(value, (MethodType, BuiltinMethodType)):
        return [("self", value.__self__)]
    if isinstance(value, partial):
        return enumerate((value.func, value.args, value.keywords))
    with suppress(TypeError):
        # A DataLoader's running pass is made anew from the rest.
        return [pair for pair in vars(value).items() if pair[0] != "_iterator"]
    return ()


def _as_source(value: Any) -> RandomSource | None:
    if type(value) is random.Random:
        return RandomSource(value.getstate, value.setstate, value.seed)
    if isinstance(value, np.random.RandomState):
        return RandomSource(partial(value.get_state, legacy=False), value.set_state, value.seed)
    if isinstance(value, np.random.Generator):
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
    for number, source in enumerate(sources.values()):
        # Most of them are the same algorithm, and would repeat each other.
        source.seed(seed ^ number)


@contextmanager
def borrowed(loader: Any = None) -> Iterator[Sources]:
    """The generators, which are left as they were found."""
    before = states(sources := in_use(loader))
    try:
        yield sources
    finally:
        set_states(sources, before)


def without_draws(work: Callable[[Any], Any], job: Any) -> Any:
    with ExitStack() as stack:
        for source in in_use().values():
            stack.enter_context(source.refusing())
        return work(job)
