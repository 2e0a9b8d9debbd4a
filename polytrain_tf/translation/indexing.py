"""Operators that read or write at places which a tensor names."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import tensorflow as tf

from polytrain.ops import Tensor
from polytrain_tf.translation.table import laid_out, operator
from polytrain_tf.translation.values import Value, as_shape, size_of, sizes_of, typed


@laid_out("index_select")
def _index_select(x: Value, dim: int, places: Value) -> Value:
    return x.like(tf.gather(x.stored, tf.reshape(places.stored, [-1]), axis=x.axis(dim)))


@operator("embedding")
def _embedding(table: Tensor, places: Tensor, padding: int, by_frequency: bool, sparse: bool) -> Tensor:
    if by_frequency:
        raise ValueError("scale_grad_by_freq is not translated")
    rows = tf.gather(table, places)
    return rows if padding < 0 else tf.where(places[..., None] == padding, tf.stop_gradient(rows), rows)


@operator("_embedding_bag _embedding_bag_forward_only")
def _embedding_bag(
    table: Tensor,
    places: Tensor,
    starts: Tensor,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    factors: Tensor | None,
    has_end: bool,
    padding: int,
) -> tuple[Tensor]:
    rows, count = _embedding(table, places, -1, by_frequency, sparse), size_of(starts, 0) - has_end
    rows = rows if factors is None else rows * factors[:, None]
    bags = tf.searchsorted(starts, tf.range(size_of(places, 0), dtype=starts.dtype), side="right") - 1
    bags = tf.where((places == padding) | (bags >= typed(count, bags.dtype)), -1, bags)
    sizes = tf.math.unsorted_segment_sum(tf.ones_like(rows[:, :1]), bags, count)
    if mode == 2:
        return (tf.where(sizes > 0, tf.math.unsorted_segment_max(rows, bags, count), 0),)
    return (tf.math.unsorted_segment_sum(rows, bags, count) / (tf.maximum(sizes, 1) if mode else 1),)


def _coordinates(x: Tensor, indices: Sequence[Tensor | None]) -> tuple[list[int], Tensor, list[int]]:
    """The order that puts the indexed axes first, the places along them, and torch's order of the result's axes."""
    columns: list[Tensor | None] = []
    for index in indices:
        is_mask = index is not None and index.dtype in (tf.bool, tf.uint8)
        columns += (
            tf.unstack(tf.where(index), len(index.shape), 1) if is_mask and index is not None else [index]
        )
    found = {axis: tf.cast(column, tf.int64) for axis, column in enumerate(columns) if column is not None}
    zeros = reduce(tf.add, map(tf.zeros_like, found.values()))
    places = tf.stack(
        [tf.where(column < 0, column + size_of(x, axis), column) + zeros for axis, column in found.items()], -1
    )
    rest, rank = [axis for axis in range(len(x.shape)) if axis not in found], len(zeros.shape)
    # Indexed axes that are neighbours stay where they were.
    before = min(found) if max(found) - min(found) < len(found) else 0
    order = [*range(before, before + rank), *range(before), *range(before + rank, rank + len(rest))]
    return [*found, *rest], places, order


@operator("index.Tensor _unsafe_index")
def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Value:
    axes, places, order = _coordinates(x, indices)
    return Value(tf.gather_nd(tf.transpose(x, axes), places), order)


@operator("index_put _unsafe_index_put")
def _index_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, adds: bool) -> Any:
    values, mask = tf.cast(values, x.dtype), indices[0]
    if len(indices) == 1 and mask is not None and mask.dtype == tf.bool and not len(values.shape):
        # No shape depends on the mask, so XLA takes it too.
        return tf.where(
            mask[(..., *[None] * (len(x.shape) - len(mask.shape)))], x + values if adds else values, x
        )
    axes, places, order = _coordinates(x, indices)
    x = tf.transpose(x, axes)
    shape = as_shape([*sizes_of(places)[:-1], *sizes_of(x)[places.shape[-1] :]])
    values = tf.broadcast_to(Value(values).with_rank(len(order)).laid_out(order), shape)
    return Value((tf.tensor_scatter_nd_add if adds else tf.tensor_scatter_nd_update)(x, places, values), axes)


def _cut_to(x: Tensor, like: Tensor, but: int | None = None) -> Tensor:
    ends = [
        None if axis == but or (size is not None and size == x.shape[axis]) else size_of(like, axis)
        for axis, size in enumerate(like.shape)
    ]
    return x[tuple(slice(end) for end in ends)] if any(end is not None for end in ends) else x


@operator("gather")
def _gather(x: Tensor, dim: int, places: Tensor, sparse: bool) -> Value:
    rank, dim = len(x.shape), dim % len(x.shape)
    order = [*(axis for axis in range(rank) if axis != dim), dim]
    x, places = Value(_cut_to(x, places, dim)).laid_out(order), Value(places).laid_out(order)
    return Value(tf.gather(x, places, axis=rank - 1, batch_dims=rank - 1), order)


def _flat_places(x: Tensor, dim: int, places: Tensor) -> Tensor:
    """Where in the flattened `x` each of `places` points."""
    flat, rank = tf.zeros_like(places, tf.int64), len(x.shape)
    for axis in range(rank):
        counted = tf.range(size_of(places, axis), dtype=tf.int64)[(..., *[None] * (rank - 1 - axis))]
        flat = flat * size_of(x, axis) + (tf.cast(places, tf.int64) if axis == dim % rank else counted)
    return tf.reshape(flat, [-1])


def _scatter(how: str, x: Tensor, dim: int, places: Tensor, source: Any, with_self: bool = True) -> Tensor:
    source = typed(source, x.dtype)
    source = _cut_to(source, places) if len(source.shape) else tf.fill(tf.shape(places), source)
    at, flat, values = _flat_places(x, dim, places), tf.reshape(x, [-1]), tf.reshape(source, [-1])
    if how in ("set", "sum") and with_self:
        write = tf.tensor_scatter_nd_update if how == "set" else tf.tensor_scatter_nd_add
        return tf.reshape(write(flat, at[:, None], values), as_shape(sizes_of(x)))
    length = size_of(flat, 0)
    if with_self:
        at, values = tf.concat([at, tf.range(length, dtype=tf.int64)], 0), tf.concat([values, flat], 0)
    segments = getattr(tf.math, f"unsorted_segment_{how.removeprefix('a')}")(values, at, length)
    is_reached = tf.math.unsorted_segment_sum(tf.ones_like(at), at, length) > 0
    return tf.reshape(tf.where(is_reached, tf.cast(segments, x.dtype), flat), as_shape(sizes_of(x)))


operator("scatter.src scatter.value")(partial(_scatter, "set"))
operator("scatter_add")(partial(_scatter, "sum"))
operator("scatter_reduce")(
    lambda x, dim, at, source, how, with_self: _scatter(how, x, dim, at, source, with_self)
)
operator("nonzero")(lambda x: tf.where(tf.cast(x, tf.bool)))


@operator("masked_scatter")
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    mask = tf.broadcast_to(mask, as_shape(sizes_of(x)))
    counts = tf.cumsum(tf.reshape(tf.cast(mask, tf.int64), [-1]))
    values = tf.gather(tf.pad(tf.reshape(source, [-1]), [[1, 0]]), counts)
    return tf.where(mask, tf.reshape(values, as_shape(sizes_of(x))), x)


@operator("masked_select")
def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    shape = tf.broadcast_dynamic_shape(tf.shape(x), tf.shape(mask))
    return tf.boolean_mask(*(tf.reshape(tf.broadcast_to(tensor, shape), [-1]) for tensor in (x, mask)))
