"""All that a function's Python can read, in a form that is quick to compare.

It starts from the objects that the function was given, and follows every reference that the garbage collector knows.
Of the functions that it meets, it looks into those that were seen to run.
"""

import gc
import io
import logging
import pickle
import random
import sys
import weakref
import zlib
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Set
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from itertools import count, cycle, takewhile
from operator import is_not, length_hint
from types import CodeType, FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from polytrain.utils.references import (
    MOST_VISITED,
    Named,
    are_same,
    global_names,
    imported_names,
    is_same,
    visit_all,
)

_MOST_COMPARED_BYTES = 2**20
_IRRELEVANT = (CodeType, FrameType, io.IOBase, logging.Logger)
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator)
# Its one referent keeps those of neighbouring holders apart.
_SEPARATOR = (object(),)

Summary = Callable[[], Hashable]


class Roots(NamedTuple):
    objects: list[Named]
    """The user's, which a function calls."""
    ignored: list[object]


class Framework(NamedTuple):
    packages: tuple[str, ...]
    """The user may replace what their modules and classes hold, but their functions are not looked into."""
    types: tuple[type, ...]
    """Its tensors and generators, whose state the garbage collector does not see."""
    summary: Callable[[Any], Hashable]
    """That state, without a wait for the device."""
    hooks: Callable[[Any], Iterable[Any]]
    """What holds the functions that one of them calls."""


@contextmanager
def executed_code() -> Iterator[set[CodeType]]:
    """Collects the code that this thread runs inside."""
    found: set[CodeType] = set()
    debugger = sys.gettrace()
    sys.settrace(lambda frame, event, argument: found.add(frame.f_code))
    try:
        yield found
    finally:
        sys.settrace(debugger)


class PythonState:
    """The state as it was when this was made. `code` is what the function runs."""

    def __init__(self, roots: Roots, code: Set[CodeType], framework: Framework) -> None:
        self._code, self._framework = code, framework
        self._words = {word for part in code for word in (*part.co_names, *part.co_consts) if type(word) is str}
        self._holders: list[Any] = []
        self._names: list[str] = []
        self._variables: list[tuple[dict[str, object], str]] = []
        self._summaries: list[tuple[str, Summary]] = []
        self._generators: list[tuple[str, Summary]] = []
        self._skipped: set[CodeType] = set()
        self._is_whole = len(visit_all(roots.objects, self._visit, map(id, roots.ignored))) < MOST_VISITED
        self._referents, self._values = gc.get_referents(*self._holders), self._read_variables()
        self._summarised, self._drawn = _read(self._summaries), _read(self._generators)

    def change(self) -> str | None:
        """Names something that is not as it was."""
        if not are_same(self._referents, gc.get_referents(*self._holders)):
            return self._changed_holder()
        if not are_same(self._values, values := self._read_variables()):
            pairs = zip(self._variables, self._values, values, strict=True)
            return next(name for (_, name), old, new in pairs if not is_same(old, new))
        return _changed(self._summaries, self._summarised)

    def side_effect(self) -> str | None:
        """Right after a call: names what it has changed. A generator that it has left alone, it does not read."""
        return self.change() or _changed(self._generators, self._drawn)

    def covers(self, code: Set[CodeType]) -> bool:
        """Whether all was followed that a call which ran `code` can read."""
        return self._is_whole and self._skipped.isdisjoint(code)

    def _visit(self, name: str, value: Any) -> Iterable[Named]:
        """Notes how to compare `value`, and returns its parts. It goes by the type, as a proxy's attributes run code."""
        kind = type(value)
        if issubclass(kind, _IRRELEVANT):
            return ()
        if issubclass(kind, ModuleType):
            return self._visit_module(vars(value))
        if issubclass(kind, type):
            return self._visit_class(value)
        if issubclass(kind, (weakref.ref, *weakref.ProxyTypes)):
            return [(name, _referent(value))]
        if kind is FunctionType:
            return self._visit_function(value)
        if issubclass(kind, self._framework.types):
            self._summaries.append((name, partial(self._framework.summary, value)))
            return [(name, hooks) for hooks in self._framework.hooks(value)]
        if issubclass(kind, _GENERATORS):
            self._generators.append(("the state of a random generator", partial(_position, value)))
        elif kind is ContextVar:
            self._summaries.append((name, lambda: id(value.get(None))))
            return [(name, value.get(None))]
        elif issubclass(kind, Iterator):
            self._generators.append((name, partial(_position, value)))
            return self._visit_holder(name, value)
        elif _has_memory(value):
            self._summaries.append((name, partial(checksum, value)))
        else:
            return self._visit_holder(name, value)
        return ()

    def _is_users(self, module: object) -> bool:
        package = str(module).partition(".")[0]
        return package not in self._framework.packages and package not in sys.stdlib_module_names

    def _visit_module(self, namespace: dict[str, object]) -> list[Named]:
        name = str(namespace.get("__name__"))
        package = name.partition(".")[0]
        parts = [] if package == "sys" else self._watch_variables(namespace, self._words & namespace.keys())
        if package in self._framework.packages:
            return [part for part in parts if type(part[1]) is ModuleType and part[1].__name__.startswith(name)]
        if package in sys.stdlib_module_names:
            # It holds state too, as `os.environ` is, but each of its modules leads to all others.
            return [part for part in parts if type(part[1]) is not ModuleType]
        # A name may be computed.
        self._hold(name, namespace)
        return parts

    def _visit_class(self, kind: type) -> Iterator[Named]:
        if str(kind.__module__).partition(".")[0] in sys.stdlib_module_names:
            return
        self._hold(kind.__name__, *gc.get_referents(vars(kind)))
        for key, part in vars(kind).items() if self._is_users(kind.__module__) else ():
            if key in self._words or hasattr(type(part), "__get__"):
                yield f"{kind.__name__}.{key}", part
        yield from ((base.__name__, base) for base in kind.__bases__)

    def _hold(self, name: str, holder: object) -> None:
        self._holders += [holder, _SEPARATOR]
        self._names.append(name)

    def _visit_function(self, function: FunctionType) -> Iterator[Named]:
        code, namespace = function.__code__, function.__globals__
        if code not in self._code:
            self._skipped.add(code)
            return
        yield from zip(code.co_freevars, function.__closure__ or (), strict=True)
        for part in (function.__defaults__, function.__kwdefaults__, vars(function)):
            yield function.__name__, part
        if self._is_users(namespace.get("__name__")):
            names = global_names(code)
            yield from self._watch_variables(namespace, names)
            if "globals" in names or "eval" in names:
                self._hold("a global", namespace)
            yield from ((name, sys.modules.get(name)) for name in imported_names(code))

    def _watch_variables(self, namespace: dict[str, object], names: Collection[str]) -> list[Named]:
        self._variables += [(namespace, name) for name in names]
        return [(name, namespace.get(name)) for name in names]

    def _visit_holder(self, name: str, holder: Any) -> Iterator[Named]:
        with suppress(AttributeError):
            # An object makes its dict when first asked for it, which would look like a change.
            yield type(holder).__name__, object.__getattribute__(holder, "__dict__")
        if type(holder) is not tuple:
            self._hold(name, holder)
        if issubclass(type(holder), dict):
            yield from ((_joined(name, key), part) for key, part in list(dict.items(holder)))
        yield from ((name, part) for part in gc.get_referents(holder))

    def _read_variables(self) -> list[object]:
        return [namespace.get(name) for namespace, name in self._variables]

    def _changed_holder(self) -> str:
        before = iter(self._referents)
        for name, holder in zip(self._names, self._holders[::2], strict=True):
            old, new = list(takewhile(partial(is_not, *_SEPARATOR), before)), gc.get_referents(holder)
            if not are_same(old, new):
                entries = dict.items(holder) if issubclass(type(holder), dict) else ()
                fresh = [part for earlier, part in zip(old, new, strict=False) if not is_same(earlier, part)]
                return next((_joined(name, key) for key, part in entries if fresh and part is fresh[0]), name)
        return "something that another thread writes"


def _joined(name: str, key: object) -> str:
    return f"{name}.{key}" if type(key) in (str, int) else name


def _read(summaries: list[tuple[str, Summary]]) -> list[Hashable]:
    return [summary() for _, summary in summaries]


def _changed(summaries: list[tuple[str, Summary]], before: list[Hashable]) -> str | None:
    if (now := _read(summaries)) == before:
        return None
    return next(name for (name, _), old, new in zip(summaries, before, now, strict=True) if old != new)


def _position(source: object) -> Hashable:
    """How far a generator or an iterator has come, beyond what its referents show."""
    if isinstance(source, (random.SystemRandom, cycle)):
        return object()  # they do not tell
    if isinstance(source, _GENERATORS):
        return pickle.dumps(source)
    if isinstance(source, GeneratorType):
        return source.gi_frame and source.gi_frame.f_lasti
    return repr(source) if isinstance(source, count) else length_hint(source)


def _referent(reference: Any) -> Any:
    """None for a class, as abstract classes keep weak references to all that they were ever asked about."""
    with suppress(ReferenceError, AttributeError):
        target = reference() if issubclass(type(reference), weakref.ref) else reference.__repr__.__self__
        return None if isinstance(target, type) else target


def _has_memory(value: Any) -> bool:
    try:
        return memoryview(value) is not None
    except (TypeError, ValueError):
        return False


def checksum(array: Any) -> int | None:
    """None for an array that is too large to read at each step."""
    with memoryview(array) as memory:
        return zlib.crc32(memory.tobytes()) if memory.nbytes <= _MOST_COMPARED_BYTES else None
