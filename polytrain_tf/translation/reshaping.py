"""Operators that move, cut and join axes. Most of them keep a value's layout, or change only its tag."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from polytrain_tf.translation.table import current, laid_out
from polytrain_tf.translation.values import DynamicSize, Value, along, as_shape, known, sizes_of, typed


@laid_out("permute")
def _permute(x: Value, dims: Sequence[int]) -> Value:
    sources = [dim % x.rank for dim in dims]
    return Value(x.stored, [sources.index(dim) for dim in x.order])


@laid_out("view _unsafe_view")
def _view(x: Value, sizes: Sequence[DynamicSize]) -> Value:
    if None not in x.shape and not any(map(tf.is_tensor, sizes)) and x.elements:
        sizes = [x.elements // -math.prod(sizes) if size == -1 else size for size in sizes]
        if (order := _order_after_view(x, sizes)) is not None:
            return Value(tf.reshape(x.stored, as_shape([sizes[dim] for dim in order])), order)
    return Value(tf.reshape(x.plain, as_shape(sizes)))


def _order_after_view(x: Value, sizes: Sequence[int]) -> list[int] | None:
    """The new axes as they lie in the stored tensor. None if axes are joined that do not lie side by side."""
    shape = known(*x.shape)
    stored = [dim for dim in x.order if shape[dim] != 1]
    old, new = sorted(stored), [dim for dim, size in enumerate(sizes) if size != 1]
    if stored == old:
        return list(range(len(sizes)))
    groups = {}
    while old:
        joined, parts = [old.pop(0)], [new.pop(0)]
        while gap := math.prod(shape[dim] for dim in joined) - math.prod(sizes[dim] for dim in parts):
            parts.append(new.pop(0)) if gap > 0 else joined.append(old.pop(0))
        start = stored.index(joined[0])
        if stored[start : start + len(joined)] != joined:
            return None
        groups[start] = parts
    ones = [dim for dim, size in enumerate(sizes) if size == 1]
    return ones + [dim for start in sorted(groups) for dim in groups[start]]


@laid_out("unsqueeze")
def _unsqueeze(x: Value, dim: int) -> Value:
    dim %= x.rank + 1
    axis = x.axis(dim - 1) + 1 if dim else 0
    order = [axis + (axis >= dim) for axis in x.order]
    return Value(tf.expand_dims(x.stored, axis), [*order[:axis], dim, *order[axis:]])


@laid_out("squeeze.dim squeeze.dims")
def _squeeze(x: Value, dims: Any) -> Value:
    dims = [dim for dim in np.atleast_1d(dims).tolist() if x.rank and x.shape[dim] == 1]
    return x.without(dims, tf.squeeze(x.stored, list(map(x.axis, dims)))) if dims else x


@laid_out("expand")
def _expand(x: Value, sizes: Sequence[DynamicSize], implicit: bool = False) -> Value:
    x = x.with_rank(len(sizes))
    grows = [
        x.shape[dim] == 1 and (tf.is_tensor(size) or size not in (-1, 1)) for dim, size in enumerate(sizes)
    ]
    wanted = [sizes[dim] if grows[dim] else x.size(dim) for dim in x.order]
    return x.like(tf.broadcast_to(x.stored, as_shape(wanted))) if any(grows) else x


@laid_out("repeat")
def _repeat(x: Value, counts: Sequence[DynamicSize]) -> Value:
    x = x.with_rank(len(counts))
    return x.like(tf.tile(x.stored, as_shape([counts[dim] for dim in x.order])))


def _span(start: DynamicSize, end: DynamicSize, step: DynamicSize) -> slice:
    return slice(start, None if isinstance(end, int) and end >= 2**31 else end, step)


@laid_out("slice")
def _slice(x: Value, dim: int, start: DynamicSize, end: DynamicSize, step: DynamicSize) -> Value:
    return x.like(along(x.stored, x.axis(dim), _span(start, end, step)))


laid_out("select")(lambda x, dim, index: x.without([dim], along(x.stored, x.axis(dim), index)))
laid_out("flip")(lambda x, dims: x.like(tf.reverse(x.stored, list(map(x.axis, dims)))))


@laid_out("roll")
def _roll(x: Value, shifts: Sequence[DynamicSize], dims: Sequence[int]) -> Value:
    if not dims:
        return _view(_roll(_view(x, [-1]), shifts, [0]), list(map(x.size, range(x.rank))))
    for shift, dim in zip(shifts, dims, strict=True):
        cut = -shift % x.size(dim)
        x = _cat([_slice(x, dim, cut, None, 1), _slice(x, dim, 0, cut, 1)], dim)
    return x


@laid_out("split_with_sizes")
def _split(x: Value, sizes: Sequence[DynamicSize], dim: int) -> list[Value]:
    sizes = as_shape(sizes) if any(map(tf.is_tensor, sizes)) else list(sizes)
    return list(map(x.like, tf.split(x.stored, sizes, x.axis(dim))))


@laid_out("unbind")
def _unbind(x: Value, dim: int) -> list[Value]:
    return [x.without([dim], part) for part in tf.unstack(x.stored, axis=x.axis(dim))]


@laid_out("cat")
def _cat(parts: Sequence[Value], dim: int) -> Value:
    # torch passes over an empty vector among tensors of any rank.
    parts = [part for part in parts if part.shape != (0,)] or parts
    largest = max(parts, key=lambda part: part.elements)
    tensors = [tf.cast(part.laid_out(largest.order), current.dtype) for part in parts]
    return largest.like(tf.concat(tensors, largest.axis(dim)))


@laid_out("constant_pad_nd")
def _pad(x: Value, widths: Sequence[DynamicSize], value: Any) -> Value:
    """The widths come in pairs, from the last axis backwards, and a negative one cuts."""
    pairs: list[list[DynamicSize]] = [[0, 0] for _ in range(x.rank)]
    for at in range(len(widths) // 2):
        before, after = widths[2 * at : 2 * at + 2]
        is_open = tf.is_tensor(before) or tf.is_tensor(after)
        cut = [
            tf.maximum(typed(-padding, tf.int64), 0) if is_open else max(-padding, 0)
            for padding in (before, after)
        ]
        if is_open or any(cut):
            x = _slice(x, -1 - at, cut[0], x.size(-1 - at) - cut[1], 1)
        pairs[x.axis(-1 - at)] = [before + cut[0], after + cut[1]]
    padded = [
        axis for axis, pair in enumerate(pairs) if any(tf.is_tensor(padding) or padding for padding in pair)
    ]
    # The kernel takes six axes at most, which it finds by joining those that are not padded.
    paddings = tf.stack([as_shape(pair) for pair in pairs]) if padded else None
    return x.like(tf.pad(x.stored, paddings, constant_values=typed(value, x.dtype))) if padded else x


@laid_out("slice_scatter")
def _slice_scatter(
    x: Value, source: Value, dim: int, start: DynamicSize, end: DynamicSize, step: DynamicSize
) -> Value:
    span = _span(start, end, step)
    if tf.is_tensor(step) or step != 1:
        places = tf.range(x.size(dim))[span]
        order = (dim % x.rank, *(axis for axis in x.order if axis != dim % x.rank))
        new = tf.cast(source.laid_out(order), x.dtype)
        return Value(tf.tensor_scatter_nd_update(x.laid_out(order), places[:, None], new), order)
    before = _slice(x, dim, 0, 0 if start is None else start, 1)
    return _cat([before, source, _slice(x, dim, before.size(dim) + source.size(dim), None, 1)], dim)


@laid_out("select_scatter")
def _select_scatter(x: Value, source: Value, dim: int, index: DynamicSize) -> Value:
    return _slice_scatter(x, _unsqueeze(source, dim), dim, index % x.size(dim), None, 1)


@laid_out("unfold")
def _unfold(x: Value, dim: int, size: int, step: int) -> Value:
    axis, last = x.axis(dim), x.rank
    places = tf.range(0, x.size(dim) - size + 1, step, tf.int64)[:, None] + tf.range(size, dtype=tf.int64)
    return Value(tf.gather(x.stored, places, axis=axis), [*x.order[: axis + 1], last, *x.order[axis + 1 :]])


@laid_out("diagonal")
def _diagonal(x: Value, offset: int, first: int, second: int) -> tf.Tensor:
    pair = first % x.rank, second % x.rank
    matrices = x.laid_out([*(dim for dim in range(x.rank) if dim not in pair), *pair])
    rows, columns = known(*matrices.shape[-2:])
    places = np.diagonal(np.arange(rows * columns).reshape(rows, columns), offset)
    return tf.gather(
        tf.reshape(matrices, as_shape([*sizes_of(matrices)[:-2], rows * columns])), places, axis=-1
    )


@laid_out("as_strided")
def _as_strided(
    x: Value,
    sizes: Sequence[DynamicSize],
    strides: Sequence[DynamicSize],
    offset: DynamicSize,
    order: Sequence[int] | None,
    start: int,
) -> tf.Tensor:
    """The strides count in torch's memory, where the axes of `x` lie in `order` from `start` on."""
    if order is None:
        raise ValueError("its input has gaps in memory")
    places = typed(0 if offset is None else offset - start, tf.int64)
    for size, stride in zip(sizes, strides, strict=True):
        places = places[..., None] + tf.range(size, dtype=tf.int64) * stride
    return tf.gather(tf.reshape(x.laid_out(order), [-1]), places)
