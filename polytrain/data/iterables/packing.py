"""Turns the states of loaders and generators into values that a checkpoint can hold, and back."""

from contextlib import suppress

import numpy as np

from polytrain.data.loading import device_tensors, frameworks
from polytrain.data.loading.device_tensors import as_numpy
from polytrain.utils.tree import Tree

_KIND = "stored as"


def packed(value: Tree) -> Tree:
    """A copy, with long lists as arrays. Raises TypeError if a checkpoint cannot hold it."""
    if value is None or isinstance(value, (bool, int, float, str, np.number, np.bool_)):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return value.copy()
    if isinstance(value, bytes):
        return {_KIND: "bytes", "values": np.frombuffer(value, np.uint8)}
    if device_tensors.is_dense(value):
        return {_KIND: "tensor", "values": as_numpy(value).copy()}
    if type(value) in (list, tuple):
        if len(value) > 16 and set(map(type, value)) == {int}:
            with suppress(OverflowError):
                return {_KIND: type(value).__name__, "values": np.array(value, np.int64)}
        return type(value)(map(packed, value))
    if isinstance(value, dict) and all(isinstance(key, (str, int)) for key in value):
        return {key: packed(part) for key, part in value.items()}
    raise TypeError(f"a checkpoint cannot hold a {type(value).__name__}")


def unpacked(value: Tree, like: object = None) -> Tree:
    """A copy. A tensor is put on the device of `like`."""
    if isinstance(value, dict) and _KIND in value:
        kind, values = value[_KIND], value["values"]
        if kind == "tensor":
            return next(
                (tensors.from_numpy(values, like) for tensors in frameworks.tensor_kinds()), values.copy()
            )
        return values.tobytes() if kind == "bytes" else (tuple if kind == "tuple" else list)(values.tolist())
    if isinstance(value, dict):
        return {key: unpacked(part) for key, part in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(map(unpacked, value))
    return value.copy() if isinstance(value, np.ndarray) else value
