"""The types that a pass is traced in: half precision for products, as torch's autocast gives it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf


class _Autocast(threading.local):
    half_type: str | None = None
    has_float64 = True


_current = _Autocast()


@contextmanager
def autocast(half_type: str | None) -> Iterator[None]:
    before, _current.half_type = _current.half_type, half_type
    try:
        yield
    finally:
        _current.half_type = before


@contextmanager
def without_float64() -> Iterator[None]:
    _current.has_float64 = False
    try:
        yield
    finally:
        _current.has_float64 = True


def available(dtype: Any) -> tf.DType:
    dtype = tf.as_dtype(dtype)
    return tf.float32 if dtype == tf.float64 and not _current.has_float64 else dtype


def product(function: Callable[[tf.Tensor, tf.Tensor], tf.Tensor], a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """`function(a, b)` in half precision, with a float32 result.

    TensorFlow does not promote types, so a half result would break any user's code that mixes it with a weight.
    """
    if _current.half_type is None or a.dtype != tf.float32:
        return function(a, b)
    return tf.cast(function(tf.cast(a, _current.half_type), tf.cast(b, _current.half_type)), tf.float32)


def widened(value: Any) -> Any:
    """Half precision as float32, and anything else as it is."""
    return (
        tf.cast(value, tf.float32)
        if tf.is_tensor(value) and value.dtype in (tf.float16, tf.bfloat16)
        else value
    )
