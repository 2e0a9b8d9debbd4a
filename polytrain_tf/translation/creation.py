"""Operators that make new tensors, at random or not."""

import math
from typing import Any

import tensorflow as tf

from polytrain_tf import precision
from polytrain_tf.translation.table import aligned, current, laid_out, operator, uniform
from polytrain_tf.translation.values import Value, as_shape, sizes_of, typed


@operator("full")
def _full(sizes: Any, value: Any, *options: Any) -> tf.Tensor:
    return tf.broadcast_to(typed(value, current.dtype), as_shape(sizes))


@laid_out("full_like fill.Scalar")
def _full_like(x: Value, value: Any, *options: Any) -> Value:
    return x.like(_full(sizes_of(x.stored), value))


operator("empty empty_strided empty_permuted")(lambda sizes, *options: _full(sizes, 0))
operator("scalar_tensor")(lambda value, dtype: typed(value, current.dtype))


@laid_out("copy")
def _copy(x: Value, source: Any) -> Value:
    (target, values), order = aligned([x, source])
    return Value(tf.broadcast_to(typed(values, x.dtype), as_shape(sizes_of(target))), order)


@operator("arange.start_step")
def _arange(start: Any, end: Any, step: Any, dtype: Any = None) -> tf.Tensor:
    wide = precision.available(tf.float64) if current.dtype.is_floating else tf.int64
    if any(map(tf.is_tensor, (start, end, step))):
        return tf.range(*(typed(bound, wide) for bound in (start, end, step)))
    return start + step * tf.cast(tf.range(max(math.ceil((end - start) / step), 0)), wide)


def _normal(sizes: Any) -> tf.Tensor:
    # The smallest draw is 0, whose quantile is infinite.
    return tf.math.ndtri(tf.maximum(uniform(sizes, current.dtype), 2**-25))


def _randint(low: Any, high: Any, sizes: Any, *options: Any) -> tf.Tensor:
    wide = precision.available(tf.float64)
    return typed(low, tf.int64) + tf.cast(uniform(sizes, wide) * typed(high - low, wide), tf.int64)


operator("rand")(lambda sizes, dtype: uniform(sizes, current.dtype))
operator("rand_like")(lambda x, dtype: uniform(sizes_of(x), current.dtype))
operator("uniform")(lambda x, low, high: low + (high - low) * uniform(sizes_of(x), current.dtype))
operator("randn")(lambda sizes, dtype: _normal(sizes))
operator("randn_like")(lambda x, dtype: _normal(sizes_of(x)))
operator("normal_functional")(lambda x, mean, deviation: mean + deviation * _normal(sizes_of(x)))
operator("randint.low")(_randint)
operator("randint.default")(lambda high, sizes, dtype: _randint(0, high, sizes))
operator("randperm")(lambda length, dtype: tf.argsort(uniform([length]), stable=True))


@operator("bernoulli")
def _bernoulli(x: tf.Tensor, chance: Any = None) -> tf.Tensor:
    return uniform(sizes_of(x)) < typed(x if chance is None else chance, tf.float32)


def dropped(x: tf.Tensor, chance: float) -> tuple[tf.Tensor, tf.Tensor]:
    kept = uniform(sizes_of(x)) < 1 - chance
    return x * (tf.cast(kept, x.dtype) * (1 / (1 - chance) if chance < 1 else 0)), kept


@laid_out("native_dropout")
def _dropout(x: Value, chance: float, training: bool | None) -> tuple[Value, ...]:
    return tuple(map(x.like, dropped(x.stored, 0 if training is False else chance)))
