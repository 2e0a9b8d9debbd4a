"""Operators that reduce, scan or sort along axes, in the layout that their input has."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from polytrain.ops import Tensor
from polytrain_tf.translation.table import current, laid_out, operator
from polytrain_tf.translation.values import Value, along, at_end, known, typed


def _dims(x: Value, dims: Any) -> list[int]:
    """None and an empty list mean all."""
    return (np.atleast_1d([] if dims is None else dims).tolist() or list(range(x.rank))) if x.rank else []


def _reduced(function: Callable[..., Tensor], x: Value, dims: Any = None, keep: bool = False) -> Value:
    dims = _dims(x, dims)
    result = function(x.stored, list(map(x.axis, dims)), keep)
    return x.like(result) if keep else x.without(dims, result)


def _reduction(function: Callable[..., Tensor], x: Value, *options: Any) -> Value:
    """In the type of its result. The options are the dims and whether to keep them, or neither, and may end in a type."""
    x = x.like(tf.cast(x.stored, tf.int32 if x.dtype == current.dtype == tf.bool else current.dtype))
    return _reduced(function, x, *(options[:2] if len(options) > 1 else ()))


for _names, _function in {
    "sum.dim_IntList": tf.reduce_sum,
    "mean": tf.reduce_mean,
    "prod": tf.reduce_prod,
    "amax max.default": tf.reduce_max,
    "amin min.default": tf.reduce_min,
    "any": lambda x, axes, keep: tf.reduce_any(tf.cast(x, tf.bool), axes, keep),
}.items():
    laid_out(_names)(partial(_reduction, _function))


@laid_out("var.correction")
def _variance(x: Value, dims: Any, correction: float | None, keep: bool) -> Value:
    count = typed(math.prod(map(x.size, _dims(x, dims))), x.dtype)
    centred = x.stored - _reduced(tf.reduce_mean, x, dims, True).stored
    total = _reduced(tf.reduce_sum, x.like(tf.square(centred)), dims, keep)
    return total.like(total.stored / tf.maximum(count - (1 if correction is None else correction), 0))


laid_out("var_mean.correction")(
    lambda x, dims, correction, keep: (
        _variance(x, dims, correction, keep),
        _reduced(tf.reduce_mean, x, dims, keep),
    )
)


@laid_out("linalg_vector_norm")
def vector_norm(x: Value, power: float, dims: Any, keep: bool, dtype: Any = None) -> Value:
    """As in torch, the gradient of a norm of zero is zero."""
    values = x.stored if dtype is None else tf.cast(x.stored, current.dtype)
    if power == 0:
        return _reduced(tf.reduce_sum, x.like(tf.cast(values != 0, values.dtype)), dims, keep)
    if power in (1, math.inf, -math.inf):
        function = tf.reduce_sum if power == 1 else tf.reduce_max if power > 0 else tf.reduce_min
        return _reduced(function, x.like(tf.abs(values)), dims, keep)
    is_square = power == 2 and values.dtype.is_floating
    total = _reduced(
        tf.reduce_sum, x.like(tf.square(values) if is_square else tf.abs(values) ** power), dims, keep
    )
    safe = tf.where(is_zero := total.stored == 0, tf.ones_like(total.stored), total.stored)
    return total.like(
        tf.where(is_zero, tf.zeros_like(safe), tf.sqrt(safe) if power == 2 else safe ** (1 / power))
    )


def _ordered(x: Tensor) -> Tensor:
    return tf.cast(x, tf.int32) if x.dtype == tf.bool else x


def _place(function: Callable[..., Tensor], x: Value, dim: int | None, keep: bool) -> Value:
    if dim is None:
        return Value(tf.reshape(function(_ordered(tf.reshape(x.plain, [-1]))), [1] * x.rank * keep))
    places = function(_ordered(x.stored), x.axis(dim))
    return x.like(tf.expand_dims(places, x.axis(dim))) if keep else x.without([dim], places)


def _extreme(function: Callable[..., Tensor], x: Value, dim: int, keep: bool) -> tuple[Value, Value]:
    """Of equal values only the first gets the gradient, as in torch."""
    places = _place(function, x, dim, True)
    counted = tf.range(x.size(dim), dtype=tf.int64)[(..., *[None] * (x.rank - 1 - x.axis(dim)))]
    chosen = tf.where(places.stored == counted, ordered := _ordered(x.stored), tf.zeros((), ordered.dtype))
    return _reduced(tf.reduce_sum, x.like(chosen), dim, keep), _reduced(tf.reduce_sum, places, dim, keep)


laid_out("argmax")(partial(_place, tf.argmax))
laid_out("argmin")(partial(_place, tf.argmin))
laid_out("max.dim")(partial(_extreme, tf.argmax))
laid_out("min.dim")(partial(_extreme, tf.argmin))
laid_out("cumsum")(lambda x, dim, dtype: x.like(tf.cumsum(tf.cast(x.stored, current.dtype), x.axis(dim))))
laid_out("cumprod")(
    lambda x, dim, dtype: x.like(tf.math.cumprod(tf.cast(x.stored, current.dtype), x.axis(dim)))
)
laid_out("_softmax")(lambda x, dim, widens: at_end(tf.nn.softmax, x, dim))
laid_out("_log_softmax")(lambda x, dim, widens: at_end(tf.nn.log_softmax, x, dim))


@laid_out("topk")
def _top(x: Value, count: Any, dim: int, largest: bool, is_sorted: bool = True) -> tuple[Value, Value]:
    def places_in(tensor: Tensor) -> Tensor:
        return tf.math.top_k(_ordered(tensor) if largest else -_ordered(tensor), typed(count, tf.int32))[1]

    places = at_end(places_in, x, dim)
    return at_end(
        lambda tensor: tf.gather(tensor, places.stored, axis=x.rank - 1, batch_dims=x.rank - 1), x, dim
    ), places


laid_out("sort.default")(lambda x, dim, descending: _top(x, x.size(dim), dim, descending))
laid_out("sort.stable")(lambda x, stable, dim, descending: _top(x, x.size(dim), dim, descending))


@laid_out("_fft_c2c")
def _fourier(x: Value, dims: list[int], normalisation: int, is_forward: bool) -> Value:
    sizes = known(*(x.shape[dim] for dim in dims))
    for dim in dims:
        x = at_end(tf.signal.fft if is_forward else tf.signal.ifft, x, dim)
    # By nothing, by the root of the number of values, or by that number, as the inverse has divided already.
    return x.like(x.stored * math.prod(sizes) ** (int(not is_forward) - normalisation / 2))


@laid_out("_fft_r2c")
def _real_fourier(x: Value, dims: list[int], normalisation: int, is_halved: bool) -> Value:
    # The gradient of TensorFlow's real transform is exact only in float32.
    y = _fourier(x.like(tf.cast(x.stored, current.dtype)), dims, normalisation, True)
    return y.like(along(y.stored, y.axis(dims[-1]), slice(x.size(dims[-1]) // 2 + 1))) if is_halved else y


@laid_out("_fft_c2r")
def _inverse_real_fourier(x: Value, dims: list[int], normalisation: int, length: int) -> Value:
    def mirrored(half: Tensor) -> Tensor:
        return tf.concat([half, tf.math.conj(half[..., 1 : (length + 1) // 2][..., ::-1])], -1)

    whole = at_end(mirrored, _fourier(x, dims[:-1], normalisation, False), dims[-1])
    y = _fourier(whole, dims[-1:], normalisation, False)
    return y.like(tf.math.real(y.stored))


@operator("_pdist_forward")
def _pairs(x: Tensor, power: float) -> Tensor:
    first, second = np.triu_indices(known(x.shape[0])[0], 1)
    return _distance(tf.gather(x, first) - tf.gather(x, second), power)


operator("_cdist_forward")(lambda a, b, power, mode: _distance(a[..., None, :] - b[..., None, :, :], power))


def _distance(gaps: Tensor, power: float) -> Tensor:
    return vector_norm(Value(gaps), power, [-1], False).plain
