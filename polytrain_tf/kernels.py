"""Convolution, pooling and norms with torch's geometry.

TensorFlow's "SAME" puts an odd cell of padding at the end, so it is used only where that changes nothing. Where
TensorFlow has no kernel for a case, most of them in float64 on a CPU, a plain and slower path gives the same result.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product
from typing import Any

import numpy as np
import tensorflow as tf

from polytrain_tf import cpu_volumes, ops, precision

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
    return tf.concat([function(part, group_kernel) for part, group_kernel in pairs], -1)


def _patches(x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """A convolution whose windows tile the image, as one product. oneDNN's gradient of it costs more than a small ViT."""
    height, width, channels, outputs = kernel.shape
    rows, columns = x.shape[1] // height, x.shape[2] // width
    tiles = tf.reshape(x[:, : rows * height, : columns * width], [-1, height, columns, width * channels])
    flat = tf.reshape(tf.transpose(tiles, [0, 2, 1, 3]), [-1, height * width * channels])
    y = tf.reshape(tf.matmul(flat, tf.reshape(kernel, [-1, outputs])), [-1, rows, columns, outputs])
    return tf.ensure_shape(y, [x.shape[0], rows, columns, outputs])


def convolve(x: tf.Tensor, kernel: tf.Tensor, layer: Any, on_accelerator: bool) -> tf.Tensor:
    if x.shape[-1] != layer.in_channels:
        # TensorFlow would take a multiple of the channels as a request for groups.
        raise ValueError(f"expected {layer.in_channels} channels on the last axis, not {x.shape[-1]}")
    stride, dilation, padding = list(layer.stride), list(layer.dilation), layer.padding
    is_plain = layer.dims == 2 and layer.groups == 1 and max(dilation) == 1 and not any(padding)
    if is_plain and list(kernel.shape[:2]) == stride and min(stride) > 2 and None not in x.shape[1:]:
        return _patches(x, kernel)
    is_pointwise = is_plain and [*kernel.shape[:2], *stride] == [1] * 4 and None not in x.shape[1:]
    if is_pointwise and layer.training and not on_accelerator:
        # oneDNN's convolution reorders its operands, and its product does not.
        y = tf.matmul(tf.reshape(x, [-1, layer.in_channels]), tf.reshape(kernel, kernel.shape[2:]))
        return tf.ensure_shape(tf.reshape(y, [-1, *x.shape[1:3], y.shape[-1]]), [x.shape[0], None, None, None])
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
        return tf.nn.convolution(x, kernel, stride, mode, _format(x), dilation)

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


def _has_no_kernel(x: tf.Tensor) -> bool:
    return x.dtype == tf.float64 or (len(x.shape) == 5 and precision.is_for_litert())


def _format(x: tf.Tensor) -> str:
    """Without one, the gradient of a 3D convolution or pooling fails when it runs eagerly."""
    return "NHWC" if len(x.shape) == 4 else "NDHWC"


def max_pool(x: tf.Tensor, layer: Any) -> tf.Tensor:
    # Volumes have no kernel in float16.
    return (precision.keeping_half(_max_pool) if len(x.shape) == 4 else _max_pool)(x, layer)


def _max_pool(x: tf.Tensor, layer: Any) -> tf.Tensor:
    # Explicit padding inside the op fails under XLA.
    x = _padded(x, layer.padding, -np.inf)
    if _has_no_kernel(x):
        # Of equal cells the first takes the gradient, as in torch.
        return reduce(tf.maximum, _window_cells(x, layer))
    return tf.nn.max_pool(x, layer.kernel_size, layer.stride, "VALID", _format(x))


def average_pool(x: tf.Tensor, layer: Any) -> tf.Tensor:
    x = _padded(x, layer.padding)
    if _has_no_kernel(x):
        return tf.add_n(list(_window_cells(x, layer))) / int(np.prod(layer.kernel_size))
    return tf.nn.avg_pool(x, layer.kernel_size, layer.stride, "VALID", _format(x))


def adaptive_average_pool(x: tf.Tensor, sizes: Sizes) -> tf.Tensor:
    if max(sizes) == 1:
        return tf.reduce_mean(x, list(range(1, len(sizes) + 1)), keepdims=True)
    for axis, new in enumerate(sizes, 1):
        old, windows = x.shape[axis], np.arange(new)[:, None]
        inside = (np.arange(old) >= windows * old // new) & (np.arange(old) * new < (windows + 1) * old)
        x = ops.mix_along(x, axis, inside / inside.sum(1, keepdims=True))
    return x


@precision.keeping_half
def biased(y: tf.Tensor, bias: Any) -> tf.Tensor:
    if bias is None:
        return y
    bias = tf.cast(bias, y.dtype)
    return tf.nn.bias_add(y, bias) if len(y.shape) > 1 and bias.shape == y.shape[-1:] else y + bias


def shaped_as(y: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    return tf.ensure_shape(tf.reshape(y, tf.shape(x)), x.shape) if None in x.shape else tf.reshape(y, x.shape)


def batch_norm(x: tf.Tensor, weight: Any, bias: Any, eps: float) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The output, the batch's mean and its unbiased variance. The statistics are float32 in half precision too."""
    x = precision.narrow(x)
    image = x if len(x.shape) == 4 else tf.reshape(x, [-1, x.shape[-2] or 1, 1, x.shape[-1]])
    y, mean, variance = tf.raw_ops.FusedBatchNormV3(
        x=image,
        scale=tf.ones(x.shape[-1]) if weight is None else weight,
        offset=tf.zeros(x.shape[-1]) if bias is None else bias,
        mean=[],
        variance=[],
        epsilon=eps,
        is_training=True,
    )[:3]
    return precision.shown(y if image is x else shaped_as(y, x)), mean, variance


def standardised(x: tf.Tensor, axes: list[int], eps: float) -> tf.Tensor:
    centred = x - tf.reduce_mean(x, axes, keepdims=True)
    return centred * tf.math.rsqrt(tf.reduce_mean(tf.square(centred), axes, keepdims=True) + eps)
