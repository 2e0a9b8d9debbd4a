"""Counts that are numbers where a shape is known, and scalar tensors in a graph that serves several shapes."""

import math
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any

from polytrain import ops
from polytrain.ops import Tensor
from polytrain.utils import tree
from polytrain.utils.tree import Tree


def count(x: Tensor, axes: Iterable[int] | None = None) -> Any:
    """The product of the sizes of `axes`, by default of all."""
    shape = tuple(x.shape)
    chosen = range(len(shape)) if axes is None else axes
    return math.prod([shape[at] if type(shape[at]) is int else ops._of(x).size_along(x, at) for at in chosen])


def rows(part: Tree) -> Any:
    if (shape := getattr(part, "shape", None)) is not None and type(shape[0]) is int:
        return shape[0]
    first = tree.first_with_rows(part)
    return count(first, [0]) if hasattr(first, "shape") else tree.count_rows(first)


def with_unit_axes(x: Tensor, shape: Sequence[Any]) -> Tensor:
    """`x` in a shape that differs from its own only by axes of size 1."""
    if None not in tuple(shape):
        return ops.reshape(x, shape)
    for axis in reversed([at for at, size in enumerate(x.shape) if size == 1]):
        x = ops.squeeze(x, axis)
    for axis in [at for at, size in enumerate(shape) if size == 1]:
        x = ops.expand_dims(x, axis)
    return x


def factor(number: Any, like: Tensor) -> Any:
    """A count, ready to be multiplied with `like`."""
    return number if isinstance(number, (int, float)) else ops.astype(number, like.dtype)


def sides(x: Tensor) -> list[Any]:
    """The sizes of the axes between the first and the last."""
    return [ops._of(x).size_along(x, at) if size is None else size for at, size in enumerate(x.shape)][1:-1]


def scaled(side: Any, by: float, multiple: int = 1) -> Any:
    """Rounded, and then raised to a multiple."""
    # In whole numbers, so that an export with free sizes rounds alike.
    above, below = Fraction(by).limit_denominator(1000).as_integer_ratio()
    size = (2 * side * above + below) // (2 * below)
    size = max(size, 1) if isinstance(size, int) else ops.clip(size, min=1) if hasattr(size, "dtype") else size
    return (size + (multiple - 1)) // multiple * multiple
