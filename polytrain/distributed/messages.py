"""A value as bytes for another replica, in a checkpoint's encoding with some more tags.

Reading it calls no code of the value's classes. What no tag covers, such as an object of the user's own class, goes
into a signed pickle.
"""

import json
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cache, reduce
from importlib import import_module
from pathlib import Path
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

import numpy as np

from polytrain.distributed import pickles
from polytrain.errors import PolytrainError
from polytrain.storage.values import decode, encode

LARGE_BYTES = 2**18

# Classes that are safe to call, with the arguments that make a value again.
_ARGUMENTS: dict[type, Callable[[Any], list[object]]] = {
    **dict.fromkeys((set, frozenset), lambda items: [list(items)]),
    **dict.fromkeys((bytes, bytearray), lambda content: [np.frombuffer(content, np.uint8)]),
    **dict.fromkeys((np.str_, np.bytes_), lambda text: [text.item()]),
    complex: lambda number: [number.real, number.imag],
    range: lambda numbers: [numbers.start, numbers.stop, numbers.step],
    type(Path()): lambda path: [str(path)],
    defaultdict: lambda items: [items.default_factory, dict(items)],
}
_CALLABLE = {kind.__name__: kind for kind in (*_ARGUMENTS, bool, int, float, str, list, tuple, dict)}
_CONTAINERS = (OrderedDict, dict, list, tuple, SimpleNamespace)

# A class that a function defines can be found only if this process has sent it too.
_sent_classes: dict[str, type] = {}


class Outgoing:
    """`body` holds all but the `large` arrays, which are not copied, and which are sent one by one after it."""

    def __init__(self, value: object) -> None:
        self.large: list[np.ndarray] = []
        self._small, self._objects = bytearray(), list[object]()
        try:
            self._finish(encode(value, "", {}, self._tagged))
        except (
            RecursionError,
            PolytrainError,
        ):  # it holds itself, or a part that its class leaves out of a pickle
            self.large, self._small, self._objects = [], bytearray(), [value]
            self._finish({"$pickled": 0})

    def _finish(self, encoded: object) -> None:
        sealed = encode(pickles.seal(self._objects), "", {}, self._tagged) if self._objects else None
        text = json.dumps([encoded, sealed, [array.nbytes for array in self.large]], allow_nan=False)
        self.body = text.encode() + b"\n" + self._small

    def _tagged(self, value: Any) -> tuple[str, object]:
        kind: Any = type(value)
        if kind in _ARGUMENTS:
            return "$call", [kind.__name__, *_ARGUMENTS[kind](value)]
        if kind is type and value in _CALLABLE.values():
            return "$class", value.__name__
        if (kind is np.ndarray or isinstance(value, np.generic)) and (dtype := _description(value.dtype)):
            content = list(value.flat) if value.dtype.hasobject else self._place(np.asarray(value))
            return "$numpy", [dtype, value.shape if kind is np.ndarray else None, content]
        if (base := _base_of(kind)) is not None:
            return "$record", _taken_apart(value, base)
        self._objects.append(value)
        return "$pickled", len(self._objects) - 1

    def _place(self, array: np.ndarray) -> int | tuple[int, int]:
        if array.nbytes >= LARGE_BYTES:
            self.large.append(array)
            return len(self.large) - 1
        self._small += array.tobytes()
        return len(self._small) - array.nbytes, len(self._small)


class Incoming:
    """Fill the buffers in `large`, and then call `value`."""

    def __init__(self, body: bytes) -> None:
        text, _, small = body.partition(b"\n")
        self._encoded, self._sealed, sizes = json.loads(text)
        self._small, self.large = np.frombuffer(small, np.uint8), [np.empty(size, np.uint8) for size in sizes]

    def value(self) -> Any:
        objects: list[object] = []
        readers: dict[str, Callable[[Any], object]] = {
            "$call": lambda parts: _CALLABLE[parts[0]](*parts[1:]),
            "$class": _CALLABLE.__getitem__,
            "$numpy": lambda parts: self._numpy(*parts),
            "$record": lambda parts: _put_together(*parts),
            "$pickled": objects.__getitem__,
        }
        if self._sealed is not None:
            objects += pickles.unseal(*decode(self._sealed, {}, readers))
        return decode(self._encoded, {}, readers)

    def _numpy(self, dtype: Any, shape: tuple[int, ...] | None, content: Any) -> object:
        if isinstance(content, list):
            flat = np.fromiter(content, object, len(content)).astype(dtype, copy=False)
        else:
            flat = (
                self.large[content] if isinstance(content, int) else self._small[slice(*content)].copy()
            ).view(dtype)
        return flat[0] if shape is None else flat.reshape(shape)


def as_bytes(array: np.ndarray) -> np.ndarray:
    """A view, unless the array is not contiguous."""
    return np.ravel(array).view(np.uint8)


@cache
def _description(dtype: np.dtype) -> object:
    """What `np.dtype` makes this very type from, or None. bfloat16 goes by its name, and a record by its fields."""
    descriptions: list[Any] = [dtype.descr] if dtype.names else [dtype.str, dtype.name, dtype.char]
    for description in descriptions:
        with suppress(TypeError, ValueError):
            if (made := np.dtype(description)) == dtype and made.kind == dtype.kind and dtype.itemsize:
                return None if dtype.hasobject and dtype.names else description
    return None


@cache
def _base_of(kind: Any) -> Any:
    """The built-in class through which a container's subclass, a dataclass or an error is rebuilt. Else None."""
    if issubclass(kind, PolytrainError):
        return Exception
    # A frozen dataclass with slots is given a `__setstate__` that only sets them.
    restores_itself = (
        hasattr(kind, "__setstate__") and getattr(kind.__setstate__, "__module__", "") != "dataclasses"
    )
    if restores_itself or hasattr(kind, "__del__") or issubclass(kind, defaultdict):
        return None
    base = next(
        (parent for parent in kind.__mro__ if parent in _CONTAINERS), object if is_dataclass(kind) else None
    )
    with suppress(TypeError):  # a native class, which may hold more than its items
        return base if base is not None and base.__new__(kind) is not None else None
    return None


def _taken_apart(value: Any, base: Any) -> list[object]:
    kind = type(value)
    _sent_classes[name := f"{kind.__module__}:{kind.__qualname__}:{getattr(kind, '_fields', '')}"] = kind
    items = (
        value.args if base is Exception else () if base in (object, SimpleNamespace) else base.__iter__(value)
    )
    state: Any = object.__getstate__(value)
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    return [name, list(base.items(value) if issubclass(base, dict) else items), attributes or {}, slots or {}]


def _put_together(
    name: str, items: list[Any], attributes: dict[str, object], slots: dict[str, object]
) -> object:
    kind = _sent_classes.get(name) or _class_named(*name.split(":")[:2])
    if (base := _base_of(kind)) is None:
        raise ValueError(f"{kind.__qualname__} does not cross as data")
    value = base.__new__(kind, *{tuple: [items], Exception: items}.get(base, ()))
    for key, item in items if issubclass(base, dict) else ():
        base.__setitem__(value, key, item)
    if base is list:
        list.extend(value, items)
    if attributes:
        vars(value).update(attributes)
    for key, item in slots.items():
        MemberDescriptorType.__set__(getattr(kind, key), value, item)
    return value


def _class_named(module: str, name: str) -> type:
    """No module but polytrain's own is imported for it."""
    if module.startswith("polytrain.") and "__" not in module:
        import_module(module)
    with suppress(KeyError, TypeError):
        if isinstance(
            kind := reduce(lambda scope, part: vars(scope)[part], name.split("."), sys.modules[module]), type
        ):
            return kind
    raise PolytrainError(
        f"Another replica sent a value of the class {name}, which this one has not defined. Define it at the top of "
        f"{module}, and import that at the top of the script."
    )
