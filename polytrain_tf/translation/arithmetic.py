"""Operators that work on each value by itself, and arithmetic on sizes."""

import math
import operator as python
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from polytrain.ops import Tensor
from polytrain_tf import ops, precision
from polytrain_tf.translation.table import aligned, current, laid_out, operator, pointwise
from polytrain_tf.translation.values import Value, typed


def _own_type(x: Any, *others: Any) -> tf.DType:
    return x.dtype


def _common_type(*operands: Any) -> tf.DType:
    """In which a comparison is made. As in torch, a number or a scalar takes the type of a tensor of its kind."""
    tensors = sorted(
        (operand for operand in operands if hasattr(operand, "dtype")), key=lambda tensor: -tensor.dtype.size
    )
    floats = [tensor for tensor in tensors if tensor.dtype.is_floating]
    if floats:
        return next((tensor for tensor in floats if len(tensor.shape)), floats[0]).dtype
    return tf.float32 if any(isinstance(operand, float) for operand in operands) else tf.int64


_ANGLES = "acos acosh asin asinh atan atanh cos cosh sin sinh tan tanh"
for _name in f"{_ANGLES} erf erfc erfinv exp expm1 lgamma log log1p reciprocal rsqrt sigmoid sqrt".split():
    pointwise(_name)(getattr(tf.math, _name))
pointwise("neg")(tf.negative)
pointwise("log2")(lambda x: tf.math.log(x) / math.log(2))
pointwise("log10")(lambda x: tf.math.log(x) / math.log(10))
pointwise("abs", dtype=_own_type)(lambda x: x if x.dtype.is_unsigned else tf.abs(x))
pointwise("sign")(tf.sign)
pointwise("isnan", dtype=_common_type)(lambda x: x != x)
pointwise("isinf", dtype=_common_type)(lambda x: tf.math.is_inf(x) if x.dtype.is_floating else x != x)
pointwise("alias clone lift_fresh_copy _to_copy prims.convert_element_type")(lambda x, *options: x)
pointwise("detach")(tf.stop_gradient)


def _truncated(x: Tensor) -> Tensor:
    return tf.sign(x) * tf.floor(tf.abs(x))


def _rounding(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """TensorFlow gives no gradient where torch gives zeros, on which an optimizer still acts."""
    return tf.stop_gradient(function(x)) + 0 * tf.sign(x) if x.dtype.is_floating else x


for _name, _function in {
    "ceil": tf.math.ceil,
    "floor": tf.floor,
    "round.default": tf.round,
    "trunc": _truncated,
}.items():
    pointwise(_name)(partial(_rounding, _function))


def _times(x: Tensor, alpha: Any) -> Tensor:
    return x if not tf.is_tensor(alpha) and alpha == 1 else x * typed(alpha, x.dtype)


pointwise("add", 2)(lambda a, b, alpha: a | b if a.dtype == tf.bool else a + _times(b, alpha))
pointwise("sub", 2)(lambda a, b, alpha: a - _times(b, alpha))
pointwise("mul", 2)(lambda a, b: a & b if a.dtype == tf.bool else a * b)
pointwise("atan2", 2)(tf.atan2)
pointwise("remainder", 2)(tf.math.floormod)
pointwise("maximum", 2)(lambda a, b: a | b if a.dtype == tf.bool else ops.maximum(a, b))
pointwise("minimum", 2)(lambda a, b: a & b if a.dtype == tf.bool else ops.minimum(a, b))


@pointwise("div", 2)
def _divide(a: Tensor, b: Tensor, rounding: str | None = None) -> Tensor:
    if rounding is None:
        return a / b
    if a.dtype.is_floating:
        return tf.stop_gradient(a // b if rounding == "floor" else _truncated(a / b))
    return a // b if rounding == "floor" else tf.truncatediv(a, b)


pointwise("fmod", 2)(lambda a, b: a - b * _divide(a, b, "trunc"))


@pointwise("pow.Tensor_Scalar")
def _power_of_number(x: Tensor, exponent: Any) -> Tensor:
    """TensorFlow's own power is many times slower than a product."""
    quick = {0: tf.ones_like, 1: tf.identity, 2: tf.square, 3: lambda x: tf.square(x) * x, 0.5: tf.sqrt}
    is_quick = not tf.is_tensor(exponent) and exponent in quick
    return quick[exponent](x) if is_quick else tf.pow(x, typed(exponent, x.dtype))


pointwise("pow", 2)(tf.pow)

for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    pointwise(_name, 2, _common_type)(getattr(python, _name))
for _name in ("and", "or", "xor"):
    pointwise(f"logical_{_name} bitwise_{_name}", 2)(getattr(python, f"__{_name}__"))
pointwise("logical_not bitwise_not")(python.invert)


@laid_out("where.self")
def _where(*operands: Value) -> Value:
    (condition, a, b), order = aligned(operands)
    return Value(tf.where(condition, typed(a, current.dtype), typed(b, current.dtype)), order)


pointwise("clamp", 3)(ops.clip)


@pointwise("hardtanh", 3)
def _bounded(x: Tensor, low: Tensor | None, high: Tensor | None) -> Tensor:
    """As `clamp`, but a value on a bound gets no gradient."""
    x = x if low is None else tf.maximum(low, x)
    return x if high is None else tf.minimum(high, x)


@pointwise("hardsigmoid")
def _hard_sigmoid(x: Tensor) -> Tensor:
    y = tf.nn.relu6(x + 3) / 6
    # torch's slope is a sixth in float32, whatever the type.
    return y + (y - tf.stop_gradient(y)) * (6 * float(np.float32(1 / 6)) - 1) if x.dtype == tf.float64 else y


pointwise("relu")(ops.relu)
pointwise("leaky_relu")(lambda x, slope: tf.where(x > 0, x, _times(x, slope)))
pointwise("silu")(lambda x: x * tf.sigmoid(x))
pointwise("hardswish")(lambda x: x * tf.nn.relu6(x + 3) / 6)
pointwise("mish")(lambda x: x * tf.tanh(_softplus(x)))
pointwise("log_sigmoid")(lambda x: -_softplus(-x))


def _softplus(x: Tensor) -> Tensor:
    """TensorFlow's own kernel cuts off in a way that costs float64 its last digits."""
    return (
        ops.maximum(x, 0.0) + tf.math.log1p(tf.exp(-tf.abs(x))) if x.dtype == tf.float64 else tf.nn.softplus(x)
    )


@pointwise("softplus")
def _scaled_softplus(x: Tensor, beta: float, threshold: float) -> Tensor:
    return tf.where(_times(x, beta) > threshold, x, _times(_softplus(_times(x, beta)), 1 / beta))


@pointwise("elu")
def _elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    below = tf.math.expm1(_times(tf.minimum(x, 0), input_scale))
    return _times(tf.where(x > 0, x, _times(below, alpha)), scale)


@pointwise("gelu")
def _gelu(x: Tensor, approximate: str) -> Tensor:
    if approximate == "none":
        return ops.gelu(x)
    return 0.5 * x * (1 + tf.tanh(math.sqrt(2 / math.pi) * x * (1 + 0.044715 * tf.square(x))))


operator("view_as_complex")(lambda x: tf.complex(x[..., 0], x[..., 1]))
operator("view_as_real")(lambda x: tf.stack([tf.math.real(x), tf.math.imag(x)], -1))
pointwise("complex", 2, _own_type)(tf.complex)


def _on_sizes(on_numbers: Callable[..., Any], on_tensors: Callable[..., Any], *operands: Any) -> Any:
    if not any(map(tf.is_tensor, operands)):
        return on_numbers(*operands)
    is_real = on_numbers in (python.truediv, float) or _common_type(*operands).is_floating
    return on_tensors(
        *(typed(operand, precision.available(tf.float64) if is_real else tf.int64) for operand in operands)
    )


_OPERATORS = "add sub mul truediv floordiv mod neg pow eq ne lt le gt ge"
for _name in _OPERATORS.split():
    laid_out(f"python.{_name}")(partial(_on_sizes, getattr(python, _name), getattr(python, _name)))
_FUNCTIONS: dict[str, Any] = {
    "sym_max": (max, tf.maximum),
    "sym_min": (min, tf.minimum),
    "sym_float": (float, tf.identity),
    "sym_int python.trunc": (int, lambda x: tf.cast(x, tf.int64)),
    "floor": (math.floor, lambda x: tf.cast(_rounding(tf.floor, x), tf.int64)),
    "ceil": (math.ceil, lambda x: tf.cast(_rounding(tf.math.ceil, x), tf.int64)),
}
for _name, _pair in _FUNCTIONS.items():
    laid_out(f"python.{_name}")(partial(_on_sizes, *_pair))
laid_out("python.sym_sum")(lambda sizes: sum(sizes))
laid_out("sym_size")(Value.size)
laid_out("sym_numel")(lambda x: math.prod(map(x.size, range(x.rank))))
operator("_local_scalar_dense")(lambda x: tf.reshape(x if x.dtype.is_floating else tf.cast(x, tf.int64), []))
