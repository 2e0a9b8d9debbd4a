"""What the user's code may change when it is called: in its closures, its globals and the objects that those hold."""

import random
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from operator import is_
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from polytrain import ops
from polytrain.data.loading import generators
from polytrain.utils.origins import is_users_module
from polytrain.utils.references import global_names

_MOST_OBJECTS, _LONGEST_SEARCHED, _MOST_COPIED_BYTES = 200_000, 10_000, 2**28
_VALUES = (type(None), bool, int, float, complex, str, bytes)
# The Trainer keeps track of these itself.
_MODES = ("training", "phase")
_UNSET = object()
_postponed: ContextVar[ExitStack | None] = ContextVar("postponed", default=None)


@contextmanager
def postponed_to(stack: ExitStack) -> Iterator[None]:
    """What a trial inside leaves in attributes, which the loss may read, stays there until `stack` is closed."""
    token = _postponed.set(stack)
    try:
        yield
    finally:
        _postponed.reset(token)


class Rollback:
    """It looks into containers, models, and the functions and objects of code that is not an installed library's.

    `ignored` holds the ids of what is left alone. An iterator cannot be put back.
    """

    def __init__(self, roots: Iterable[Any], ignored: Collection[int] = ()) -> None:
        self._saved: list[tuple[Callable[[], bool], Callable[[], Any]]] = []
        self._readers: list[Callable[[], list[Any]]] = []
        self._room = _MOST_COPIED_BYTES
        waiting = deque(roots)
        # The objects are held, so that no id is used again.
        self._seen: dict[int, Any] = dict.fromkeys(ignored)
        while waiting and len(self._seen) < _MOST_OBJECTS:
            if type(value := waiting.popleft()) not in _VALUES and id(value) not in self._seen:
                self._seen[id(value)] = value
                waiting += self._visit(value)

    def has_changed(self) -> bool:
        return any(has_changed() for has_changed, _ in self._saved)

    def restore(self) -> None:
        """Unless weights were made, as TensorFlow's models make theirs at the first call and note that they have."""
        new = (value for read in self._readers for value in read() if id(value) not in self._seen)
        if not any(map(_is_new_weight, new)):
            for _, restore in self._saved:
                restore()

    @contextmanager
    def restoring(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self.restore)
            yield
            if (later := _postponed.get()) is not None:
                later.push(stack.pop_all())

    def _visit(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        if issubclass(kind, dict):
            return self._visit_dict(value)
        if issubclass(kind, (list, deque, set)):
            items = self._save(lambda: list(value), partial(_refill, value))
            return items if len(items) <= _LONGEST_SEARCHED else ()
        if issubclass(kind, tuple):
            return value if len(value) <= _LONGEST_SEARCHED else ()
        if kind is CellType:
            return self._save_variable(partial(getattr, value), partial(setattr, value), "cell_contents")
        if kind is FunctionType:
            return self._visit_function(value)
        if kind is MethodType:
            return value.__self__, value.__func__
        if kind is partial:
            return value.func, value.args, value.keywords
        if issubclass(kind, (type, ModuleType)):
            return self._visit_namespace(value)
        if self._save_values(value):
            return ()
        is_model = hasattr(kind, "named_modules") or hasattr(kind, "trainable_variables")
        is_open = is_model or kind is SimpleNamespace or is_users_module(kind.__module__)
        return (getattr(value, "__dict__", None), kind) if is_open else ()

    def _visit_dict(self, held: dict[Any, Any]) -> Iterable[Any]:
        def read() -> list[Any]:
            return [part for pair in dict.items(held) if pair[0] not in _MODES for part in pair]

        def write(flat: list[Any]) -> None:
            before = dict(zip(flat[::2], flat[1::2], strict=True))
            for key in [key for key in held if key not in before and key not in _MODES]:
                del held[key]
            for key, value in before.items():
                if held.get(key, _UNSET) is not value:
                    held[key] = value

        flat = self._save(read, write)
        return flat[1::2] if len(flat) <= 2 * _LONGEST_SEARCHED else ()

    def _visit_function(self, function: FunctionType) -> Iterator[Any]:
        namespace = function.__globals__
        if is_users_module(namespace.get("__name__")):
            yield from (*(function.__closure__ or ()), function.__defaults__, vars(function))
            for name in global_names(function.__code__):
                yield from self._save_variable(namespace.__getitem__, namespace.__setitem__, name)
        else:
            yield getattr(function, "__wrapped__", None)

    def _visit_namespace(self, owner: Any) -> Iterator[Any]:
        is_class = isinstance(owner, type)
        if is_users_module(owner.__module__ if is_class else owner.__name__):
            yield from owner.__bases__ if is_class else ()
            for name in [name for name in vars(owner) if name == "__call__" or not name.startswith("__")]:
                yield from self._save_variable(vars(owner).__getitem__, partial(setattr, owner), name)

    def _save_variable(self, get: Callable[[str], Any], put: Callable[[str, Any], Any], name: str) -> list[Any]:
        def read() -> list[Any]:
            with suppress(KeyError, ValueError):
                return [get(name)]
            return []

        return self._save(read, lambda values: values and put(name, values[0]))

    def _save(self, read: Callable[[], list[Any]], write: Callable[[list[Any]], Any]) -> list[Any]:
        before = read()

        def has_changed() -> bool:
            now = read()
            return len(now) != len(before) or not (
                all(map(is_, now, before)) or all(map(_is_same, now, before))
            )

        self._readers.append(read)
        self._saved.append((has_changed, lambda: has_changed() and write(before)))
        return before

    def _save_values(self, value: Any) -> bool:
        """For an array, a tensor or a random generator."""
        if isinstance(value, (random.Random, np.random.RandomState, np.random.Generator)):
            if (source := generators._as_source(value)) is not None:
                state = source.state()
                self._saved.append(
                    (lambda: not generators.are_equal(source.state(), state), partial(source.set_state, state))
                )
            return True
        if type(value) is np.ndarray:
            if value.flags.writeable and value.nbytes <= min(self._room, 2**24):
                copy, self._room = value.copy(), self._room - value.nbytes
                self._saved.append((lambda: value.tobytes() != copy.tobytes(), partial(np.copyto, value, copy)))
            return True
        for adapter in ops._adapters:
            if (saved := adapter.saved_value(value, self._room)) is not None:
                self._room -= saved[0]
                self._saved.append(saved[1:])
                return True
        return False


def weights_of(model: Any) -> set[int]:
    """The ids of a model's parameters, which are too large to copy, and of what FSDP swaps them in."""
    if hasattr(model, "named_modules"):
        holders = [module._parameters for module in model.modules()]
        return {id(part) for holder in holders for part in (holder, *holder.values())}
    return set(map(id, getattr(model, "trainable_variables", ())))


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and type(old) in _VALUES and old == new)


def _refill(container: Any, items: list[Any]) -> None:
    container.clear()
    (container.update if isinstance(container, set) else container.extend)(items)


def _is_new_weight(value: Any) -> bool:
    if isinstance(value, (list, tuple, dict)):
        return any(map(_is_new_weight, value.values() if isinstance(value, dict) else value))
    return hasattr(type(value), "assign_add") or hasattr(type(value), "trainable_variables")
