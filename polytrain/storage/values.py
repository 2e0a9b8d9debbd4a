"""Values as strict JSON: exactly, for checkpoints and other replicas, or simplified, for people."""

import math
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np

from polytrain.errors import PolytrainError
from polytrain.utils.sharding import ArrayShard

Json = Any

Tagger = Callable[[Any], tuple[str, object]]
"""For a value that is not of a built-in type below: a tag, and a simpler value that stands for it."""

_BUILT_IN = {type(None), bool, int, float, str, list, tuple, dict}
_READERS: dict[str, Callable[[Any], object]] = {"$float": float, "$tuple": tuple, "$dict": dict}


def encode(value: object, path: str, arrays: MutableMapping[str, Any], tagger: Tagger | None = None) -> Json:
    """A copy of `value`, in which what JSON lacks is an object of one key, its tag.

    Without a `tagger`, arrays are put in `arrays` under their paths, and a subclass is stored as its built-in class.
    """
    if tagger is not None and type(value) not in _BUILT_IN:
        tag, simpler = tagger(value)
        return {tag: encode(simpler, path, arrays, tagger)}
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, (int, str)):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else {"$float": str(value)}
    if isinstance(value, (list, tuple)):
        items = [encode(item, f"{path}/{index}", arrays, tagger) for index, item in enumerate(value)]
        return {"$tuple": items} if isinstance(value, tuple) else items
    if isinstance(value, dict):
        pairs = [
            [encode(key, path, arrays, tagger), encode(item, f"{path}/{key}", arrays, tagger)]
            for key, item in value.items()
        ]
        is_plain = all(isinstance(key, str) and not key.startswith("$") for key, _ in pairs)
        return dict(pairs) if is_plain else {"$dict": pairs}
    if isinstance(value, ArrayShard) or (isinstance(value, np.ndarray) and value.dtype.kind in "biufc"):
        while path in arrays:
            path += "'"
        arrays[path] = value
        return {"$array": path}
    raise PolytrainError(
        f"{path} is of type {type(value).__name__}, which a checkpoint cannot hold. Use numbers, text, NumPy "
        "arrays, and lists, tuples and dicts of them."
    )


def decode(
    value: Json, arrays: Mapping[str, np.ndarray], readers: Mapping[str, Callable[[Any], object]] | None = None
) -> Any:
    """The inverse of `encode`. `readers` has a function for each of a tagger's tags."""
    by_tag = {**_READERS, "$array": arrays.__getitem__, **(readers or {})}

    def decoded(value: Json) -> object:
        if isinstance(value, list):
            return list(map(decoded, value))
        if not isinstance(value, dict):
            return value
        if len(value) == 1 and (tag := next(iter(value))) in by_tag:
            return by_tag[tag](decoded(value[tag]))
        return {key: decoded(item) for key, item in value.items()}

    return decoded(value)


def plain(value: object) -> Json:
    """Without tags: null for NaN and infinity, and text for what JSON has no type for."""
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    if isinstance(value, (np.generic, np.ndarray)):
        return plain(value.tolist())
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, (int, str)) else str(value)
