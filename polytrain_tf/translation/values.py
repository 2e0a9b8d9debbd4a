"""Tensors whose axes are stored in any order, so that a network stays channels-last without transposes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from polytrain.utils import tree

Order = tuple[int, ...]
DynamicSize = Any
"""A number, or a scalar tensor in a graph that serves several shapes."""


class Value:
    """A tensor as torch sees it. Its axis `order[k]` is the `k`-th axis of `stored`."""

    def __init__(self, stored: tf.Tensor, order: Sequence[int] | None = None) -> None:
        self.stored, self.rank, self.dtype = stored, len(stored.shape), stored.dtype
        self.order: Order = tuple(range(self.rank) if order is None else order)
        self._layouts = {self.order: stored}

    def axis(self, dim: int) -> int:
        """Where torch's `dim` is stored."""
        return self.order.index(dim % self.rank)

    @property
    def shape(self) -> tuple[int | None, ...]:
        return tuple(self.stored.shape[self.axis(dim)] for dim in range(self.rank))

    def size(self, dim: int) -> DynamicSize:
        return size_of(self.stored, self.axis(dim))

    def laid_out(self, order: Sequence[int]) -> tf.Tensor:
        if (order := tuple(order)) not in self._layouts:
            self._layouts[order] = tf.transpose(self.stored, [self.order.index(dim) for dim in order])
        return self._layouts[order]

    @property
    def plain(self) -> tf.Tensor:
        return self.laid_out(range(self.rank))

    def like(self, stored: tf.Tensor) -> "Value":
        return Value(stored, self.order)

    def without(self, dims: Sequence[int], stored: tf.Tensor) -> "Value":
        """A value that lacks `dims`, and has the other axes in the same order."""
        gone = {dim % self.rank for dim in dims}
        return Value(
            stored, [dim - sum(removed < dim for removed in gone) for dim in self.order if dim not in gone]
        )

    def with_rank(self, rank: int) -> "Value":
        """With leading axes of size 1, as broadcasting adds them."""
        if not (added := rank - self.rank):
            return self
        return Value(self.stored[(tf.newaxis,) * added], [*range(added), *(dim + added for dim in self.order)])

    @property
    def elements(self) -> int:
        return math.prod(1000 if size is None else size for size in self.stored.shape)


def channels_last(rank: int) -> Order:
    return 0, *range(2, rank), 1


def size_of(x: tf.Tensor, axis: int) -> DynamicSize:
    return tf.shape(x, tf.int64)[axis] if x.shape[axis] is None else x.shape[axis]


def sizes_of(x: tf.Tensor) -> list[DynamicSize]:
    return [size_of(x, axis) for axis in range(len(x.shape))]


def as_shape(sizes: Sequence[DynamicSize]) -> Any:
    if any(map(tf.is_tensor, sizes)):
        return tf.stack([tf.cast(size, tf.int64) for size in sizes])
    return np.array(sizes, np.int64)


def known(*sizes: DynamicSize) -> list[int]:
    """For an operator that cannot serve open sizes. The caller then traces each shape by itself."""
    if any(size is None or tf.is_tensor(size) for size in sizes):
        raise ValueError("it needs sizes that are known as it is traced")
    return list(sizes)


def typed(value: Any, dtype: tf.DType) -> tf.Tensor:
    """`tf.cast` would round a Python number to float32 first."""
    if tf.is_tensor(value):
        return tf.cast(value, dtype)
    with np.errstate(over="ignore"):
        return tf.constant(np.array(value).astype(dtype.as_numpy_dtype))


def plain(arguments: Any) -> Any:
    return tree.map_leaves(lambda leaf: leaf.plain if isinstance(leaf, Value) else leaf, arguments)


def along(x: tf.Tensor, axis: int, index: Any) -> tf.Tensor:
    return x[(slice(None),) * (axis % len(x.shape)) + (index,)]


def at_end(function: Callable[[tf.Tensor], tf.Tensor], x: Value, dim: int) -> Value:
    """For a function that works on the last axis."""
    order = (*(axis for axis in x.order if axis != dim % x.rank), dim % x.rank)
    return Value(function(x.laid_out(order)), order)
