"""Chooses the shapes that a function is traced for, so that batches of ever new shapes share a few graphs."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import tensorflow as tf

from polytrain.utils import origins
from polytrain_tf import ops

Shapes = list[list[int | None]]
"""One for each tensor. None is a size that the graph leaves open."""

EXACT_TRACES, MOST_TRACES = 3, 16

# Code that is written for unknown sizes. The networks of the families are written as a user's are.
_PREPARED = {"tensorflow", "keras", "keras_hub", "numpy", *origins.PACKAGES}


def fits(shapes: Shapes, traced: Shapes) -> bool:
    """An axis of size 1 is never left open, as broadcasting and many checks treat it otherwise."""
    return all(
        size == wanted or (wanted is None and size != 1)
        for shape, other in zip(shapes, traced, strict=True)
        for size, wanted in zip(shape, other, strict=True)
    )


def relaxed(shapes: Shapes, earlier: list[Shapes], rows_too: bool) -> Shapes:
    """`shapes`, less the sizes that have changed. A few numbers of rows are usual, as a last batch is short."""

    def size(tensor: int, axis: int) -> int | None:
        size_now = shapes[tensor][axis]
        seen = {size_now, *(other[tensor][axis] for other in earlier)}
        changes = len(seen) > 1 if axis else rows_too and (None in seen or len(seen) > EXACT_TRACES)
        return None if changes and size_now != 1 else size_now

    return [[size(tensor, axis) for axis in range(len(shape))] for tensor, shape in enumerate(shapes)]


def is_exact(shapes: Shapes) -> bool:
    return not any(None in shape for shape in shapes)


@contextmanager
def refusing_unknown_sizes() -> Iterator[None]:
    """A model that reads an open size gets None, and `table[: x.shape[1]]` would then silently be all of the table."""
    places: list[str] = []
    originals = {
        name: getattr(tf.TensorShape, name) for name in ("__getitem__", "__iter__", "as_list", "__eq__")
    }

    def watched(name: str) -> Callable[..., object]:
        def method(shape: tf.TensorShape, *arguments: object) -> object:
            result = originals[name](shape, *arguments)
            read = result if name == "__getitem__" else shape
            if read is None or (isinstance(read, tf.TensorShape) and None in (read._dims or ())):
                frame = sys._getframe(1)
                module = frame.f_globals.get("__name__", "")
                if not _is_prepared(module):
                    places.append(f"{frame.f_code.co_filename}, line {frame.f_lineno}")
            return result

        return method

    try:
        for name in originals:
            setattr(tf.TensorShape, name, watched(name))
        with ops.open_sizes():
            yield
    finally:
        for name, original in originals.items():
            setattr(tf.TensorShape, name, original)
        if places:
            raise ValueError(f"a size is read from .shape in {places[0]}")


def _is_prepared(module: str) -> bool:
    package = module.partition(".")[0]
    return package in _PREPARED and not module.startswith("polytrain.families")
