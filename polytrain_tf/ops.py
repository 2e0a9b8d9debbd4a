"""`polytrain.ops` on TensorFlow tensors, with torch's arithmetic."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

import polytrain.ops
from polytrain.ops import Axes
from polytrain_keras import is_a
from polytrain_tf import precision
from polytrain_tf.step.reductions import reporting as reporting_reductions  # noqa: F401

TENSOR_TYPES = (tf.Tensor, tf.Variable)

abs, exp, log, log1p, sqrt, square = tf.abs, tf.exp, tf.math.log, tf.math.log1p, tf.sqrt, tf.square
tanh, sigmoid, softplus = tf.tanh, tf.sigmoid, tf.nn.softplus
relu, silu = precision.keeping_half(tf.nn.relu), precision.keeping_half(tf.nn.silu)
softmax, log_softmax = tf.nn.softmax, tf.nn.log_softmax
sign, expm1 = tf.sign, tf.math.expm1
zeros_like, ones_like, stop_gradient = tf.zeros_like, tf.ones_like, tf.stop_gradient
mean, max, min, argmax = tf.reduce_mean, tf.reduce_max, tf.reduce_min, tf.argmax
permute_dims, expand_dims, squeeze = precision.keeping_half(tf.transpose), tf.expand_dims, tf.squeeze
concat, stack, flip = tf.concat, tf.stack, tf.reverse


def asarray(value: Any, like: tf.Tensor, dtype: Any) -> tf.Tensor:
    return tf.constant(np.asarray(value, precision.available(dtype).as_numpy_dtype))


def astype(x: tf.Tensor, dtype: Any) -> tf.Tensor:
    return tf.cast(x if precision.narrow(x) is x else precision.widened(x), precision.available(dtype))


def add(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    sources = precision.narrow(a), precision.narrow(b)
    return precision.shown(tf.add(*sources)) if sources[0].dtype == sources[1].dtype else a + b


def matmul(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    if len(b.shape) == 1:
        return matmul(a, b[:, None])[..., 0]
    if len(a.shape) == 1:
        return matmul(a[None], b)[..., 0, :]
    return precision.product(tf.matmul, a, b)


def attention(
    query: tf.Tensor,
    key: tf.Tensor,
    value: tf.Tensor,
    mask: tf.Tensor | None,
    is_causal: bool,
    scale: Any = None,
    drop: Callable[[tf.Tensor], tf.Tensor] | None = None,
) -> tf.Tensor:
    """TensorFlow has no one kernel for it, and XLA fuses these. A query that may see no key gives zeros."""
    query = query * (query.shape[-1] ** -0.5 if scale is None else scale)
    scores, lowest = precision.product(partial(tf.matmul, transpose_b=True), query, key), query.dtype.min
    if is_causal:
        queries, keys = (tf.range(tf.shape(sequence)[-2]) for sequence in (query, key))
        is_earlier = queries[:, None] >= keys
        if mask is None:
            scores += tf.where(is_earlier, tf.zeros((), query.dtype), lowest)
    if mask is not None:
        is_seen = mask if mask.dtype == tf.bool else mask > -np.inf
        is_seen = is_seen & is_earlier if is_causal else is_seen
        added = tf.zeros((), query.dtype) if mask.dtype == tf.bool else tf.cast(mask, query.dtype)
        scores += tf.where(is_seen, added, lowest)
    weights = tf.nn.softmax(scores)
    y = precision.product(tf.matmul, weights if drop is None else drop(weights), value)
    return y if mask is None else y * tf.cast(tf.reduce_any(is_seen, -1, keepdims=True), y.dtype)


@precision.keeping_half
def gelu(x: tf.Tensor) -> tf.Tensor:
    if precision.is_for_litert():
        return tf.nn.gelu(x)  # which its converter knows by its form
    # tf.nn.gelu rounds its constant to float32.
    return 0.5 * x * (1 + tf.math.erf(x * 0.5**0.5))


def _both_tensors(a: Any, b: Any) -> tuple[tf.Tensor, tf.Tensor]:
    dtype = (a if tf.is_tensor(a) else b).dtype
    return tf.convert_to_tensor(a, dtype), tf.convert_to_tensor(b, dtype)


def _sharing_ties(extreme: Any, a: Any, b: Any) -> tf.Tensor:
    """At a tie TensorFlow gives the whole gradient to the first argument."""
    a, b = _both_tensors(a, b)
    return tf.where(a == b, 0.5 * a + 0.5 * b, extreme(a, b)) if a.dtype.is_floating else extreme(a, b)


def maximum(a: Any, b: Any) -> tf.Tensor:
    return _sharing_ties(tf.maximum, a, b)


def minimum(a: Any, b: Any) -> tf.Tensor:
    return _sharing_ties(tf.minimum, a, b)


def clip(x: tf.Tensor, low: float | None, high: float | None) -> tf.Tensor:
    x = x if low is None else tf.maximum(*_both_tensors(x, low))
    return x if high is None else tf.minimum(*_both_tensors(x, high))


def where(condition: tf.Tensor, a: Any, b: Any) -> tf.Tensor:
    return tf.where(condition, *_both_tensors(a, b))


def sum(x: tf.Tensor, axis: Axes, keepdims: bool) -> tf.Tensor:
    return tf.reduce_sum(x if x.dtype.is_floating else tf.cast(x, tf.int64), axis, keepdims)


def vector_norm(x: tf.Tensor) -> tf.Tensor:
    return tf.sqrt(2 * tf.nn.l2_loss(x))


def any(x: tf.Tensor, axis: Axes, keepdims: bool) -> tf.Tensor:
    return tf.reduce_any(tf.cast(x, tf.bool), axis, keepdims)


def top_k(x: tf.Tensor, k: int) -> tuple[tf.Tensor, tf.Tensor]:
    values, places = tf.math.top_k(x, k)
    return values, tf.cast(places, tf.int64)


def size_along(x: tf.Tensor, axis: int) -> tf.Tensor:
    """For a size that is not known while tracing."""
    return tf.shape(x, tf.int64)[axis]


_open_sizes: list[None] = []


@contextmanager
def open_sizes() -> Iterator[None]:
    """Inside, any size may be None, and not only the batch's."""
    _open_sizes.append(None)
    try:
        yield
    finally:
        _open_sizes.pop()


def _require_known(shape: Sequence[Any]) -> None:
    if _open_sizes and None in list(shape):
        raise ValueError(f"an operation needs all sizes of {list(shape)}")


def _with_free_axes(shape: Sequence[Any], x: tf.Tensor) -> list[Any]:
    """In an exported function the batch's size is None, and stands for that of `x`."""
    _require_known(shape)
    return [tf.shape(x)[0] if size is None else size for size in shape]


@precision.keeping_half
def reshape(x: tf.Tensor, shape: Sequence[Any]) -> tf.Tensor:
    shape = list(shape)
    if _open_sizes and shape.count(None) == 1 and -1 not in shape:
        shape[shape.index(None)] = -1
    if shape[:1] == [None] and -1 in shape:
        # Worked out here, as later layers need to know every size but the batch's.
        shape[shape.index(-1)] = math.prod(x.shape[1:]) // -math.prod(shape[1:])
    return tf.reshape(x, _with_free_axes(shape, x))


def broadcast_to(x: tf.Tensor, shape: Sequence[Any]) -> tf.Tensor:
    return tf.broadcast_to(x, _with_free_axes(shape, x))


def pad(x: tf.Tensor, widths: Sequence[tuple[int, int]], value: float) -> tf.Tensor:
    return tf.pad(x, widths, constant_values=asarray(value, x, x.dtype))


def take(x: tf.Tensor, indices: tf.Tensor, axis: int) -> tf.Tensor:
    return tf.gather(x, indices, axis=axis)


def take_along_last_axis(x: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    return tf.gather(x, indices, axis=len(x.shape) - 1, batch_dims=len(x.shape) - 1)


def mix_along(x: tf.Tensor, axis: int, weights: np.ndarray) -> tf.Tensor:
    """Replace an axis by weighted sums of its cells, one for each row of `weights`."""
    before, after = x.shape[1:axis].as_list(), x.shape[axis + 1 :].as_list()
    mixed = tf.matmul(asarray(weights, x, x.dtype), tf.reshape(x, [-1, x.shape[axis], int(np.prod(after))]))
    return tf.ensure_shape(
        tf.reshape(mixed, [-1, *before, len(weights), *after]), [x.shape[0], *before, len(weights), *after]
    )


def _linear_weights(old: int, new: int) -> np.ndarray:
    centres = np.clip((np.arange(new) + 0.5) * old / new - 0.5, 0, old - 1)
    return np.maximum(1 - np.abs(centres[:, None] - np.arange(old)), 0)


def _nearest_cells(old: int, new: int) -> np.ndarray:
    # In float32, as torch does it, so that a centre on a border falls on the same side.
    centres = ((np.arange(new) + 0.5) * (np.float32(old) / np.float32(new))).astype(np.float32)
    return np.minimum(centres.astype(np.int32), old - 1)


def resize(x: tf.Tensor, size: tuple[int, ...], mode: str) -> tf.Tensor:
    if mode == "linear" and len(size) == 2 and x.dtype == tf.float32:
        return tf.image.resize(x, size)
    # tf.image.resize takes only images, and returns float32 whatever it is given.
    for axis, new in enumerate(size, 1):
        if (old := x.shape[axis]) == new:
            continue
        if mode == "linear":
            x = mix_along(x, axis, _linear_weights(old, new))
        else:
            x = tf.gather(x, _nearest_cells(old, new), axis=axis)
    return x


def cross_entropy(logits: tf.Tensor, labels: tf.Tensor, ignore_index: int | None) -> tf.Tensor:
    if ignore_index is None:
        return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
    counted = labels != ignore_index
    return where(counted, tf.nn.sparse_softmax_cross_entropy_with_logits(where(counted, labels, 0), logits), 0)


def focal_loss(logits: tf.Tensor, labels: tf.Tensor, alpha: float, gamma: float, weights: Any) -> tf.Tensor:
    labels, axes = labels[..., None], list(range(1, len(logits.shape)))
    absent = tf.cast(labels >= -1, logits.dtype) * (1 - alpha)
    present = asarray(alpha, logits, logits.dtype) * (1 if weights is None else weights[..., None])

    def parts(x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor, tf.Tensor]:
        """A present class's loss is an absent one's of -x."""
        is_present = labels == np.arange(x.shape[-1])
        x = tf.where(is_present, -x, x)
        chance = tf.sigmoid(x)
        return is_present, chance, tf.square(chance) if gamma == 2 else chance**gamma, tf.nn.softplus(x)

    @tf.custom_gradient
    def loss(x: tf.Tensor) -> tuple[tf.Tensor, Any]:
        def backward(gradient: tf.Tensor) -> tf.Tensor:
            is_present, chance, focus, surprise = parts(x)
            slope = focus * (chance + gamma * (1 - chance) * surprise)
            return slope * tf.where(is_present, -present, absent) * tf.reshape(gradient, [-1] + [1] * len(axes))

        is_present, _, focus, surprise = parts(x)
        return tf.reduce_sum(focus * surprise * tf.where(is_present, present, absent), axes), backward

    return loss(tf.convert_to_tensor(logits))


def saved_value(value: Any, most_bytes: int) -> tuple[int, Callable[[], bool], Callable[[], Any]] | None:
    """For a variable: the size of a copy, what tells whether it has changed, and what puts it back."""
    if isinstance(value, tf.random.Generator):
        value = value.state
    elif is_a(value, "Variable"):
        value = value._value
    if not (isinstance(value, tf.Variable) and tf.executing_eagerly()):
        return None
    # The copy shares the variable's memory until that is written to.
    copy = tf.identity(value)

    def has_changed() -> bool:
        return not np.array_equal(value.numpy(), copy.numpy())

    return 0, has_changed, lambda: has_changed() and value.assign(copy)


polytrain.ops._register(sys.modules[__name__])
