"""Convolution, pooling and resizing, channels-last."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from types import SimpleNamespace
from typing import Any

import numpy as np
import tensorflow as tf

from polytrain.ops import Tensor
from polytrain_tf import kernels, ops, precision, variables
from polytrain_tf.translation.table import current, laid_out
from polytrain_tf.translation.values import Value, along, channels_last, known

Sizes = Sequence[int]


def _each(sizes: Sizes, dims: int) -> list[int]:
    return known(*sizes) * (dims // len(sizes))


@laid_out("convolution")
def _convolution(
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Value:
    image, kernel = x.laid_out(channels_last(x.rank)), weight.laid_out(variables.kernel_axes(x.rank))
    # A line is convolved as an image of one row.
    added, (channels, groups) = int(x.rank == 3), known(x.shape[1], groups)
    layer = SimpleNamespace(
        in_channels=channels,
        groups=groups,
        dims=x.rank - 2 + added,
        training=True,
        stride=(1,) * added + tuple(_each(stride, x.rank - 2)),
        dilation=[1] * added + _each(dilation, x.rank - 2),
        padding=[0] * added + _each(padding, x.rank - 2),
        output_padding=[0] * added + _each(output_padding, x.rank - 2),
    )
    function = kernels.convolve_transposed if transposed else kernels.convolve
    convolve = partial(function, layer=layer, on_accelerator=current.on_accelerator)
    if current.is_checking and current.on_accelerator and groups > 1 and "CPU" in image.device:
        # On a CPU, only XLA has the gradient of the accelerator's convolution in groups.
        convolve = tf.function(
            lambda x, kernel: function(x, kernel, layer, True), autograph=False, jit_compile=True
        )
    y = precision.product(convolve, *((image[:, None], kernel[None]) if added else (image, kernel)))
    y = kernels.biased(y, bias and bias.plain)
    return Value(tf.squeeze(y, 1) if added else y, channels_last(x.rank))


def _on_images(function: Callable[..., Tensor], dims: int, x: Value, *options: Any) -> Value:
    """Calls `function` with a batch that is channels-last, though `x` may be one sample."""
    batch = x.with_rank(dims + 2)
    y = Value(function(batch.laid_out(channels_last(dims + 2)), *options), channels_last(dims + 2))
    return y if batch is x else y.without([0], y.stored[0])


def _window(x: Tensor, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, rounds_up: bool) -> Any:
    """The pooling window, with the `extra` cells at each axis's end that a last window hangs over."""
    dims = len(x.shape) - 2
    size, stride, padding, dilation = (
        _each(setting, dims) for setting in (size, stride or size, padding, dilation)
    )
    extra = [0] * dims
    for axis, side in enumerate(known(*x.shape[1:-1]) if rounds_up else ()):
        span = dilation[axis] * (size[axis] - 1) + 1
        last = math.ceil((side + 2 * padding[axis] - span) / stride[axis]) * stride[axis]
        last -= stride[axis] * (last >= side + padding[axis])
        extra[axis] = max(last + span - side - 2 * padding[axis], 0)
    widths = [(0, 0), *((cells, cells + more) for cells, more in zip(padding, extra, strict=True)), (0, 0)]
    return SimpleNamespace(
        kernel_size=size, stride=stride, padding=[0] * dims, dilation=dilation, widths=widths, given=padding
    )


def _padded(x: Tensor, window: Any, value: float) -> Tensor:
    return ops.pad(x, window.widths, value) if np.any(window.widths) else x


def _cells(x: Tensor, window: Any) -> Tensor:
    """On a new first axis, each cell of the window with its value in every window."""
    axes = list(zip(known(*x.shape[1:-1]), window.kernel_size, window.stride, window.dilation, strict=True))
    spans = [
        [slice(at * gap, side - (size - 1 - at) * gap, stride) for at in range(size)]
        for side, size, stride, gap in axes
    ]
    return tf.stack([x[(slice(None), *cell)] for cell in product(*spans)])


def _at_largest(values: Tensor, cells: Tensor) -> Tensor:
    return tf.reduce_sum(tf.where(tf.one_hot(tf.argmax(cells), len(cells), True, False, 0), values, 0), 0)


def _max_pool(x: Tensor, *options: Any) -> Tensor:
    padded = _padded(x, window := _window(x, *options), -np.inf)
    if max(window.dilation) == 1:
        return kernels.max_pool(padded, window)
    return _at_largest(cells := _cells(padded, window), cells)


def _max_places(x: Tensor, *options: Any) -> Tensor:
    window, sides = _window(x, *options), known(*x.shape[1:-1])
    places = _padded(tf.reshape(tf.range(math.prod(sides)), [1, *sides, 1]), window, 0)
    return _at_largest(_cells(places, window), _cells(_padded(x, window, -np.inf), window))


def _average_pool(
    x: Tensor,
    size: Sizes,
    stride: Sizes,
    padding: Sizes,
    rounds_up: bool,
    counts_padding: bool,
    divisor: int | None,
) -> Tensor:
    window = _window(x, size, stride, padding, [1], rounds_up)
    y = kernels.average_pool(_padded(x, window, 0), window)
    if divisor is not None:
        return y * (math.prod(window.kernel_size) / divisor)
    if not rounds_up and (counts_padding or not any(padding)):
        return y
    factors = np.ones(())
    for axis, side in enumerate(known(*x.shape[1:-1])):
        span, cells = window.kernel_size[axis], window.given[axis]
        starts, margin = np.arange(y.shape[axis + 1]) * window.stride[axis] - cells, cells * counts_padding
        factors = (
            factors[..., None] * span / (np.minimum(starts + span, side + margin) - np.maximum(starts, -margin))
        )
    return y * ops.asarray(factors[..., None], y, y.dtype)


def _adaptive_average_pool(x: Tensor, sizes: Sizes) -> Tensor:
    return x if list(x.shape[1:-1]) == known(*sizes) else kernels.adaptive_average_pool(x, sizes)


def _adaptive_max_pool(x: Tensor, sizes: Sizes) -> Tensor:
    # From the last axis, so that of equal values the first in torch's order gets the gradient.
    for axis, new in reversed(list(enumerate(known(*sizes), 1))):
        (old,) = known(x.shape[axis])
        windows = [along(x, axis, slice(at * old // new, -(-(at + 1) * old // new))) for at in range(new)]
        moved = [tf.experimental.numpy.moveaxis(window, axis, 0) for window in windows]
        x = tf.stack([_at_largest(window, window) for window in moved], axis)
    return x


for _dims in (2, 3):
    # The places are computed only if they are used.
    laid_out(f"max_pool{_dims}d_with_indices")(
        lambda *arguments, dims=_dims: (
            _on_images(_max_pool, dims, *arguments),
            partial(_on_images, _max_places, dims, *arguments),
        )
    )
    laid_out(f"avg_pool{_dims}d")(partial(_on_images, _average_pool, _dims))
    laid_out(f"_adaptive_avg_pool{_dims}d")(partial(_on_images, _adaptive_average_pool, _dims))
    laid_out(f"adaptive_max_pool{_dims}d")(
        lambda *arguments, dims=_dims: (_on_images(_adaptive_max_pool, dims, *arguments),)
    )


def _kernel(distance: np.ndarray, bend: float | None) -> np.ndarray:
    """The linear one, or Keys's cubic one."""
    x = np.abs(distance)
    if bend is None:
        return np.maximum(1 - x, 0)
    near, far = ((bend + 2) * x - (bend + 3)) * x * x + 1, bend * (((x - 5) * x + 8) * x - 4)
    return np.where(x <= 1, near, np.where(x < 2, far, 0))


def _mixing(old: int, new: int, ratio: float, aligns: bool, is_cubic: bool, smooths: bool) -> np.ndarray:
    """For each new cell, the share of each old one."""
    ratio = (old - 1) / max(new - 1, 1) if aligns else ratio
    centres = np.arange(new) * ratio if aligns and not smooths else (np.arange(new) + 0.5) * ratio - 0.5
    if smooths:
        shares = _kernel((centres[:, None] - np.arange(old)) / max(ratio, 1), -0.5 if is_cubic else None)
        return shares / shares.sum(1, keepdims=True)
    # A cell beyond the edge stands for the one at the edge.
    cells = np.arange(-2, max(old, int(centres[-1])) + 3)
    return (
        _kernel(centres[:, None] - cells, -0.75 if is_cubic else None) @ np.eye(old)[np.clip(cells, 0, old - 1)]
    )


def _resized_axes(
    x: Tensor, sizes: Sizes | None, factors: Sequence[float] | None
) -> list[tuple[int, int, int, float]]:
    """Each axis with its old and new size, and how many old cells a new one spans."""
    old = known(*x.shape[1:-1])
    new = (
        known(*sizes)
        if sizes
        else [int(side * factor) for side, factor in zip(old, factors or (), strict=True)]
    )
    ratios = [1 / factor for factor in factors] if factors else np.divide(old, new)
    return list(zip(range(1, len(old) + 1), old, new, ratios, strict=True))


def _interpolate(
    is_cubic: bool, smooths: bool, x: Tensor, sizes: Sizes | None, aligns: bool, factors: Sequence[float] | None
) -> Tensor:
    axes = _resized_axes(x, sizes, factors)
    is_usual = not (is_cubic or smooths or aligns) and all(ratio == old / new for _, old, new, ratio in axes)
    if is_usual and len(axes) == 2 and x.dtype == tf.float32:
        return tf.image.resize(x, [new for _, _, new, _ in axes])
    for axis, old, new, ratio in axes:
        x = x if old == new else ops.mix_along(x, axis, _mixing(old, new, ratio, aligns, is_cubic, smooths))
    return x


def _nearest(offset: float, x: Tensor, sizes: Sizes | None, factors: Sequence[float] | None) -> Tensor:
    for axis, old, new, ratio in _resized_axes(x, sizes, factors):
        # In float32, as torch does it, so that a centre on a border falls on the same side.
        cells = ((np.arange(new) + offset) * np.float32(ratio)).astype(np.float32).astype(np.int32)
        x = x if old == new else tf.gather(x, np.minimum(cells, old - 1), axis=axis)
    return x


for _dims, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    laid_out(f"upsample_{_linear}{_dims}d.vec")(partial(_on_images, partial(_interpolate, False, False), _dims))
    laid_out(f"upsample_nearest{_dims}d.vec")(partial(_on_images, partial(_nearest, 0), _dims))
    laid_out(f"_upsample_nearest_exact{_dims}d.vec")(partial(_on_images, partial(_nearest, 0.5), _dims))
laid_out("upsample_bicubic2d.vec")(partial(_on_images, partial(_interpolate, True, False), 2))
laid_out("_upsample_bilinear2d_aa.vec")(partial(_on_images, partial(_interpolate, False, True), 2))
laid_out("_upsample_bicubic2d_aa.vec")(partial(_on_images, partial(_interpolate, True, True), 2))
