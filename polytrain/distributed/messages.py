"""A value as bytes for another replica, in a checkpoint's encoding: JSON and safetensors.

Containers, and what that encoding lacks, are written as lists that begin with a tag. Only what is left then, such as an
object of the user's own class, is pickled.
"""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from polytrain.checkpoint import snapshot, tensors
from polytrain.distributed import classes, pickles
from polytrain.errors import PolytrainError

LARGE_BYTES = 2**18
# The header of a safetensors file has a limit.
_MOST_SMALL_ARRAYS = 200_000
_PATH = type(Path())
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (bool, int, float, str, list, tuple, dict, set)}


class Outgoing:
    """`body` holds all but the `large` arrays, which are not copied, and which are sent one by one after it."""

    def __init__(self, value: Any) -> None:
        try:
            self._encode(value, self._plain)
        except (
            RecursionError,
            PolytrainError,
        ):  # it holds itself, or a part that its class leaves out of a pickle
            self._encode(value, self._pickled)

    def _encode(self, value: Any, rewrite: Callable[[Any], Any]) -> None:
        self.large: list[np.ndarray] = []
        self._objects: list[Any] = []
        self._small: dict[str, np.ndarray] = {}
        plain = rewrite(value)
        sealed = self._plain(pickles.seal(self._objects)) if self._objects else None
        text = json.dumps([plain, sealed, [array.nbytes for array in self.large]], allow_nan=False)
        self.body = b"".join(tensors.to_chunks(self._small | {"json": np.frombuffer(text.encode(), np.uint8)}))
        self.has_pickle = sealed is not None

    def _plain(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind is float:
            return value if math.isfinite(value) else snapshot.encode(value, "", {})
        if value is None or kind in (bool, int, str):
            return value
        if kind is list or kind is tuple:
            return [kind.__name__, list(map(self._plain, value))]
        if kind is dict:
            return ["dict", list(map(self._plain, value)), list(map(self._plain, value.values()))]
        if kind is np.ndarray or isinstance(value, np.generic):
            return self._numpy(value)
        if kind in (bytes, bytearray):
            return [kind.__name__, self._memory(np.frombuffer(value, np.uint8))]
        if kind is complex:
            return ["complex", self._plain((value.real, value.imag))]
        if kind is range:
            return ["range", value.start, value.stop, value.step]
        if kind is _PATH:
            return ["path", str(value)]
        if kind is type and value in _FACTORIES.values():
            return ["factory", value.__name__]
        if classes.base_of(kind) is None:
            return self._pickled(value)
        items, attributes = classes.take_apart(value)
        pairs = [[name, self._plain(attribute)] for name, attribute in attributes.items()]
        return ["instance", classes.name_of(kind), list(map(self._plain, items)), pairs]

    def _numpy(self, value: Any) -> Any:
        if type(value) in (np.str_, np.bytes_):
            return ["text", self._plain(value.item())]
        if (dtype := _description(value.dtype)) is None:
            return self._pickled(value)
        if value.dtype.hasobject:
            return ["objects", self._plain(dtype), value.shape, [self._plain(item) for item in value.flat]]
        if isinstance(value, np.generic):
            return ["scalar", self._plain(dtype), value.tobytes().hex()]
        return ["array", self._plain(dtype), value.shape, self._memory(value)]

    def _memory(self, array: np.ndarray) -> Any:
        if array.nbytes < LARGE_BYTES and len(self._small) < _MOST_SMALL_ARRAYS:
            return snapshot.encode(as_bytes(array), str(len(self._small)), self._small)
        self.large.append(array)
        return len(self.large) - 1

    def _pickled(self, value: Any) -> Any:
        self._objects.append(value)
        return ["pickled", len(self._objects) - 1]


class Incoming:
    """Fill the buffers in `large`, and then call `value`."""

    def __init__(self, body: bytes) -> None:
        self._small = tensors.from_bytes(body)
        self._plain, self._sealed, sizes = json.loads(self._small.pop("json").tobytes())
        self.large = [np.empty(size, np.uint8) for size in sizes]
        self._objects: list[Any] = []

    def value(self, *, expects_pickle: bool = False) -> Any:
        """`expects_pickle` says that this process needed a pickle for its own part of the same call."""
        if self._sealed is not None:
            self._objects = pickles.unseal(*self._rich(self._sealed), expected=expects_pickle)
        return self._rich(self._plain)

    def _rich(self, plain: Any) -> Any:
        if type(plain) is not list:
            return snapshot.decode(plain, self._small) if type(plain) is dict else plain
        match plain:
            case ["list", items]:
                return list(map(self._rich, items))
            case ["tuple", items]:
                return tuple(map(self._rich, items))
            case ["dict", keys, items]:
                return dict(zip(map(self._rich, keys), map(self._rich, items), strict=True))
            case ["instance", name, items, pairs]:
                attributes = {key: self._rich(attribute) for key, attribute in pairs}
                return classes.put_together(classes.named(name), list(map(self._rich, items)), attributes)
            case ["array", dtype, shape, memory]:
                return self._memory(memory).view(self._rich(dtype)).reshape(shape)
            case ["scalar", dtype, digits]:
                return np.frombuffer(bytearray.fromhex(digits), self._rich(dtype))[0]
            case ["objects", dtype, shape, items]:
                objects = np.fromiter(map(self._rich, items), object, len(items))
                return objects.astype(self._rich(dtype), copy=False).reshape(shape)
            case ["text", text]:
                return (np.str_ if isinstance(text, str) else np.bytes_)(self._rich(text))
            case ["bytes" | "bytearray" as name, memory]:
                return (bytes if name == "bytes" else bytearray)(self._memory(memory).data)
            case ["complex", parts]:
                return complex(*self._rich(parts))
            case ["range", start, stop, step]:
                return range(start, stop, step)
            case ["path", text]:
                return Path(text)
            case ["factory", name]:
                return _FACTORIES[name]
            case ["pickled", number]:
                return self._objects[number]
        raise ValueError(f"a message holds the unknown tag {plain[:1]}")

    def _memory(self, memory: Any) -> np.ndarray:
        return self.large[memory] if isinstance(memory, int) else self._rich(memory)


def as_bytes(array: np.ndarray) -> np.ndarray:
    """A view, unless the array is not contiguous."""
    return np.ravel(array).view(np.uint8)


@cache
def _description(dtype: np.dtype) -> Any:
    """What `np.dtype` makes this very type from, or None. bfloat16 goes by its name, and a record by its fields."""
    descriptions: list[Any] = [dtype.descr] if dtype.names else [dtype.str, dtype.name, dtype.char]
    for description in descriptions:
        with suppress(TypeError, ValueError):
            if (made := np.dtype(description)) == dtype and made.kind == dtype.kind and dtype.itemsize:
                return None if dtype.hasobject and dtype.names else description
    return None
