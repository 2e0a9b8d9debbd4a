"""What the user's code may change when it is called: in its closures, its globals and the objects that those hold."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from itertools import repeat
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from polytrain import backends
from polytrain.data.loading import frameworks, generators
from polytrain.data.loading.frameworks import FrameworkObjects
from polytrain.utils.origins import is_users_module
from polytrain.utils.references import PLAIN, are_same, global_names, visit_all

_LONGEST_SEARCHED, _MOST_COPIED_BYTES = 10_000, 2**28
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

    def __init__(self, roots: Iterable[object], ignored: Collection[int] = ()) -> None:
        self._saved: list[tuple[Callable[[], bool], Callable[[], object]]] = []
        self._readers: list[Callable[[], list[object]]] = []
        self._room, self._frameworks = _MOST_COPIED_BYTES, frameworks.loaded()
        self._save_tensor = [backend.tensor_functions().saved_value for backend in backends.imported()]
        unnamed = partial(zip, repeat(""))
        # The objects are held, so that no id is used again.
        self._objects = visit_all(unnamed(roots), lambda _, value: unnamed(self._visit(value)), ignored)
        self._known = {*ignored, *map(id, self._objects)}

    @classmethod
    def around(cls, model: object, others: Iterable[object]) -> "Rollback":
        """It leaves the trained weights of `model` alone, and saves the frozen ones, which may be a teacher's."""
        frozen = [weight for known in _frameworks_of(model) for weight in known.frozen_weights(model)]
        return cls([model, *others, *frozen], weights_of(model) - set(map(id, frozen)))

    def has_changed(self) -> bool:
        return any(has_changed() for has_changed, _ in self._saved)

    def restore(self) -> None:
        """Unless weights were made, as TensorFlow's models make theirs at the first call and note that they have."""
        new = (value for read in self._readers for value in read() if id(value) not in self._known)
        if not any(map(self._is_new_weight, new)):
            for _, restore in self._saved:
                restore()

    @contextmanager
    def restoring(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self.restore)
            yield
            if (later := _postponed.get()) is not None:
                later.push(stack.pop_all())

    def _is_new_weight(self, value: object) -> bool:
        if isinstance(value, (list, tuple, dict)):
            return any(map(self._is_new_weight, value.values() if isinstance(value, dict) else value))
        kind = type(value)
        return kind not in PLAIN and any(
            framework.is_made_by_first_call(kind) for framework in self._frameworks
        )

    def _visit(self, value: Any) -> Iterable[object]:
        """Saves what `value` holds itself, and returns its parts."""
        kind = type(value)
        if issubclass(kind, dict):
            return self._visit_dict(value)
        if issubclass(kind, (list, deque, set, tuple)):
            items = (
                value if issubclass(kind, tuple) else self._save(partial(list, value), partial(_refill, value))
            )
            return items if len(items) <= _LONGEST_SEARCHED else ()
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
        is_model = any(framework.is_model(kind) for framework in self._frameworks)
        is_open = is_model or kind is SimpleNamespace or is_users_module(kind.__module__)
        return (getattr(value, "__dict__", None), kind) if is_open else ()

    def _visit_dict(self, held: dict[object, object]) -> Iterable[object]:
        def read() -> list[object]:
            return [part for pair in dict.items(held) if pair[0] not in _MODES for part in pair]

        def write(flat: list[object]) -> None:
            before = dict(zip(flat[::2], flat[1::2], strict=True))
            for key in [key for key in held if key not in before and key not in _MODES]:
                del held[key]
            for key, value in before.items():
                if held.get(key, _UNSET) is not value:
                    held[key] = value

        flat = self._save(read, write)
        return flat[1::2] if len(flat) <= 2 * _LONGEST_SEARCHED else ()

    def _visit_function(self, function: FunctionType) -> Iterator[object]:
        namespace = function.__globals__
        if is_users_module(namespace.get("__name__")):
            yield from (*(function.__closure__ or ()), function.__defaults__, vars(function))
            for name in global_names(function.__code__):
                yield from self._save_variable(namespace.__getitem__, namespace.__setitem__, name)
        else:
            yield getattr(function, "__wrapped__", None)

    def _visit_namespace(self, owner: type | ModuleType) -> Iterator[object]:
        if is_users_module(owner.__module__ if isinstance(owner, type) else owner.__name__):
            yield from owner.__bases__ if isinstance(owner, type) else ()
            for name in [name for name in vars(owner) if name == "__call__" or not name.startswith("__")]:
                yield from self._save_variable(vars(owner).__getitem__, partial(setattr, owner), name)

    def _save_variable(
        self, get: Callable[[str], object], put: Callable[[str, object], object], name: str
    ) -> list[object]:
        def read() -> list[object]:
            with suppress(KeyError, ValueError):
                return [get(name)]
            return []

        return self._save(read, lambda values: values and put(name, values[0]))

    def _save(self, read: Callable[[], list[object]], write: Callable[[list[object]], object]) -> list[object]:
        before = read()
        self._readers.append(read)
        self._saved.append(
            (lambda: not are_same(before, read()), lambda: are_same(before, read()) or write(before))
        )
        return before

    def _save_values(self, value: object) -> bool:
        """For an array, a tensor or a random generator."""
        if source := generators.as_source(value):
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
        for save in self._save_tensor:
            if (saved := save(value, self._room)) is not None:
                self._room -= saved[0]
                self._saved.append(saved[1:])
                return True
        return False


def weights_of(model: object) -> set[int]:
    """The ids of a model's parameters, which are too large to copy."""
    return set().union(*(framework.weight_ids(model) for framework in _frameworks_of(model)))


def _frameworks_of(model: object) -> list[FrameworkObjects]:
    return [framework for framework in frameworks.loaded() if framework.is_model(type(model))]


def _refill(container: list[object] | deque[object] | set[object], items: list[object]) -> None:
    container.clear()
    (container.update if isinstance(container, set) else container.extend)(items)
