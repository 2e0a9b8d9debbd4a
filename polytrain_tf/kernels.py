"""Convolution and pooling with torch's geometry.

TensorFlow's "SAME" puts an odd cell of padding at the end, so it is used only where that changes nothing. Where
TensorFlow has no kernel for a case, most of them in float64 on a CPU, a plain and slower path gives the same result.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product
from typing import Any

import numpy as np
import tensorflow as tf

from polytrain_tf import cpu_volumes, ops

Sizes = Sequence[int]


def _widths(padding: Sizes) -> list[tuple[int, int]]:
    return [(0, 0), *((cells, cells) for cells in padding), (0, 0)]


def _padded(x: tf.Tensor, padding: Sizes, value: float = 0.0) -> tf.Tensor:
    return ops.pad(x, _widths(padding), value) if any(padding) else x


def _dilated(kernel: tf.Tensor, dilation: Sizes) -> tf.Tensor:
    """The kernel with zeros between its cells."""
    for axis, gap in enumerate(dilation):
        if gap > 1:
            size = kernel.shape[axis]
            spread = np.eye((size - 1) * gap + 1)[:, ::gap]
            kernel = ops.mix_along(kernel[None], axis + 1, spread)[0]
    return kernel


def _by_group(function: Any, x: tf.Tensor, kernel: tf.Tensor, groups: int) -> tf.Tensor:
    if groups == 1:
        return function(x, kernel)
    pairs = zip(tf.split(x, groups, -1), tf.split(kernel, groups, -1), strict=True)
    return tf.concat([function(part, own) for part, own in pairs], -1)


def convolve(x: tf.Tensor, kernel: tf.Tensor, layer: Any, on_accelerator: bool) -> tf.Tensor:
    if x.shape[-1] != layer.in_channels:
        # TensorFlow would take a multiple of the channels as a request for groups.
        raise ValueError(f"expected {layer.in_channels} channels on the last axis, not {x.shape[-1]}")
    stride, dilation, padding = list(layer.stride), list(layer.dilation), layer.padding
    if max(dilation) > 1 and max(stride) > 1:
        kernel, dilation = _dilated(kernel, dilation), [1] * layer.dims
    spans = zip(padding, dilation, kernel.shape, strict=False)
    keeps_size = max(stride) == 1 and all(2 * cells == gap * (size - 1) for cells, gap, size in spans)
    # oneDNN has only its reference kernel, a hundred times slower, for a padded side that is shorter than the window.
    keeps_size &= all(
        side is None or side >= size for side, size in zip(x.shape[1:-1], kernel.shape, strict=False)
    )
    # The op's own explicit padding would leave oneDNN's kernels for slower ones.
    x, mode = (x, "SAME") if keeps_size else (_padded(x, padding), "VALID")
    if layer.groups == layer.in_channels > 1 and layer.dims == 2 and stride[0] == stride[1]:
        kernel = tf.reshape(kernel, [*kernel.shape[:2], layer.in_channels, -1])
        return tf.nn.depthwise_conv2d(x, kernel, [1, *stride, 1], mode, dilations=dilation)

    def plain(x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        if layer.dims == 3 and not on_accelerator and layer.training and max(dilation) == 1:
            return cpu_volumes.convolve(x, kernel, stride, mode)
        return tf.nn.convolution(x, kernel, stride, mode, dilations=dilation)

    return _by_group(plain, x, kernel, 1 if on_accelerator and layer.dims == 2 else layer.groups)


def convolve_transposed(x: tf.Tensor, kernel: tf.Tensor, layer: Any, on_accelerator: bool) -> tf.Tensor:
    kernel = _dilated(kernel, layer.dilation)
    spans = zip(x.shape[1:-1], layer.stride, kernel.shape, strict=False)
    full = [(size - 1) * stride + span for size, stride, span in spans]

    def plain(x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        if layer.dims == 3 and not on_accelerator and kernel.shape[:3] == layer.stride:
            return cpu_volumes.spread(x, kernel)
        shape = [tf.shape(x)[0] if x.shape[0] is None else x.shape[0], *full, kernel.shape[-2]]
        return tf.nn.conv_transpose(x, kernel, shape, layer.stride, "VALID")

    y = _by_group(plain, x, kernel, layer.groups)
    if any(layer.output_padding):
        y = ops.pad(y, [(0, 0), *((0, cells) for cells in layer.output_padding), (0, 0)], 0.0)
    return (
        y[(slice(None), *(slice(cells, -cells or None) for cells in layer.padding))]
        if any(layer.padding)
        else y
    )


def _window_cells(x: tf.Tensor, layer: Any) -> Iterator[tf.Tensor]:
    """For each cell of the pooling window, its value in every window."""
    for offsets in product(*map(range, layer.kernel_size)):
        axes = zip(offsets, x.shape[1:-1], layer.kernel_size, layer.stride, strict=True)
        yield x[(slice(None), *(slice(at, size - span + at + 1, stride) for at, size, span, stride in axes))]


def max_pool(x: tf.Tensor, layer: Any) -> tf.Tensor:
    # Explicit padding inside the op fails under XLA.
    x = _padded(x, layer.padding, -np.inf)
    if x.dtype == tf.float64:
        # Of equal cells the first takes the gradient, as in torch.
        return reduce(tf.maximum, _window_cells(x, layer))
    return tf.nn.max_pool(x, layer.kernel_size, layer.stride, "VALID")


def average_pool(x: tf.Tensor, layer: Any) -> tf.Tensor:
    x = _padded(x, layer.padding)
    if x.dtype == tf.float64:
        return tf.add_n(list(_window_cells(x, layer))) / int(np.prod(layer.kernel_size))
    return tf.nn.avg_pool(x, layer.kernel_size, layer.stride, "VALID")


def adaptive_average_pool(x: tf.Tensor, sizes: Sizes) -> tf.Tensor:
    if max(sizes) == 1:
        return tf.reduce_mean(x, list(range(1, len(sizes) + 1)), keepdims=True)
    for axis, new in enumerate(sizes, 1):
        old, windows = x.shape[axis], np.arange(new)[:, None]
        inside = (np.arange(old) >= windows * old // new) & (np.arange(old) * new < (windows + 1) * old)
        x = ops.mix_along(x, axis, inside / inside.sum(1, keepdims=True))
    return x
