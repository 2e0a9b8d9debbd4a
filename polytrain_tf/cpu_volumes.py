"""3D convolutions on a CPU, without the two ops that are slow there.

With AVX2, Conv3DBackpropFilter takes up to 200 times as long as the forward pass, with oneDNN or without. A strided
Conv3DBackpropInput, which is also the transposed convolution, is the next slowest.
"""

from collections.abc import Callable, Sequence

import tensorflow as tf


def spread(x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """The transposed convolution whose stride is its kernel's size: each voxel becomes a block of its own."""
    *block, outputs, inputs = kernel.shape
    blocks = tf.matmul(tf.reshape(x, [-1, inputs]), tf.reshape(kernel, [-1, inputs]), transpose_b=True)
    blocks = tf.reshape(blocks, [-1, *x.shape[2:4], *block[:2], block[2] * outputs])
    sides = [side * cells for side, cells in zip(x.shape[1:4], block, strict=True)]
    return tf.reshape(tf.transpose(blocks, [0, 3, 1, 4, 2, 5]), [-1, *sides, outputs])


def convolve(x: tf.Tensor, kernel: tf.Tensor, stride: Sequence[int], mode: str) -> tf.Tensor:
    """`mode` is "SAME" only for an odd kernel and a stride of 1."""

    @tf.custom_gradient
    def forward(x: tf.Tensor, kernel: tf.Tensor) -> tuple[tf.Tensor, Callable[..., object]]:
        y = tf.nn.convolution(x, kernel, stride, mode)

        def backward(gradient: tf.Tensor) -> list[tf.Tensor]:
            gradient = tf.ensure_shape(gradient, y.shape)
            return [of(x, kernel, gradient, stride, mode) for of in (_input_gradient, _kernel_gradient)]

        return y, backward

    return forward(x, kernel)


def _input_gradient(
    x: tf.Tensor, kernel: tf.Tensor, gradient: tf.Tensor, stride: Sequence[int], mode: str
) -> tf.Tensor:
    if mode == "SAME":
        return tf.nn.convolution(gradient, tf.linalg.matrix_transpose(tf.reverse(kernel, [0, 1, 2])), 1, mode)
    axes = zip(x.shape[1:4], kernel.shape[:3], stride, strict=True)
    if all(cells == step and side % step == 0 for side, cells, step in axes):
        return spread(gradient, kernel)
    return tf.nn.conv_transpose(gradient, kernel, tf.shape(x), stride, mode)


def _kernel_gradient(
    x: tf.Tensor, kernel: tf.Tensor, gradient: tf.Tensor, stride: Sequence[int], mode: str
) -> tf.Tensor:
    """That of a 2D convolution over slices, each with the neighbours that it sees as more channels."""
    depth, height, width, inputs, outputs = kernel.shape
    if mode == "SAME":
        x = tf.pad(x, [(0, 0), (depth // 2, depth // 2), (0, 0), (0, 0), (0, 0)])
    span = (gradient.shape[1] - 1) * stride[0] + 1
    slices = tf.concat([x[:, start : start + span : stride[0]] for start in range(depth)], -1)
    flat = tf.raw_ops.Conv2DBackpropFilter(
        input=tf.reshape(slices, [-1, *slices.shape[2:]]),
        filter_sizes=[height, width, depth * inputs, outputs],
        out_backprop=tf.reshape(gradient, [-1, *gradient.shape[2:]]),
        strides=[1, *stride[1:], 1],
        padding=mode,
    )
    return tf.transpose(tf.reshape(flat, [height, width, depth, inputs, outputs]), [2, 0, 1, 3, 4])
