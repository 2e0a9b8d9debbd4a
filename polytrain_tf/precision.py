"""The types that a pass is traced in: half precision from layer to layer, as torch's autocast gives it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

_HALF_TYPES = (tf.float16, tf.bfloat16)


class _Autocast(threading.local):
    half_type: str | None = None
    has_float64 = True
    for_litert = False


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


@contextmanager
def for_litert() -> Iterator[None]:
    """Inside, operators that LiteRT lacks are written in those that it has."""
    _current.for_litert = True
    try:
        with without_float64():
            yield
    finally:
        _current.for_litert = False


def half_type() -> str | None:
    return _current.half_type


def is_for_litert() -> bool:
    return _current.for_litert


def available(dtype: Any) -> tf.DType:
    dtype = tf.as_dtype(dtype)
    return tf.float32 if dtype == tf.float64 and not _current.has_float64 else dtype


def product(function: Callable[[tf.Tensor, tf.Tensor], tf.Tensor], a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """`function(a, b)` in half precision."""
    if _current.half_type is None or a.dtype != tf.float32:
        return function(a, b)
    return shown(function(*(tf.cast(narrow(operand), _current.half_type) for operand in (a, b))))


def shown(y: tf.Tensor) -> tf.Tensor:
    """A half-precision result as float32, which remembers its source.

    TensorFlow does not promote types, so a half result would break any user's code that mixes it with a weight. Layers
    go on from the source, and a graph drops each cast that nothing reads.
    """
    if y.dtype not in _HALF_TYPES or _current.half_type is None:
        return y
    wide = tf.cast(y, tf.float32)
    wide._half_source = y
    return wide


def narrow(x: Any) -> Any:
    """The half-precision tensor that `x` shows, or else `x`."""
    return getattr(x, "_half_source", x)


def keeping_half(function: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    """For a function of one tensor that has kernels in half precision."""

    def kept(x: tf.Tensor, *arguments: Any, **keywords: Any) -> tf.Tensor:
        y = function(source := narrow(x), *arguments, **keywords)
        return y if source is x else shown(y)

    return kept


def widened(value: Any) -> Any:
    """Half precision as float32 for good, and anything else as it is."""
    if narrow(value) is not value:
        return tf.identity(value)
    return tf.cast(value, tf.float32) if tf.is_tensor(value) and value.dtype in _HALF_TYPES else value
