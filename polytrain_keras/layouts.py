"""Shows a weight of TensorFlow's or Keras's in the form that the same layer has in torch."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from polytrain import ops
from polytrain.ops import Tensor
from polytrain_keras.models import KerasModel, is_a


class Layout(NamedTuple):
    """A weight comes to torch's form when its `axes` are put in this order, and then joined to `shape`."""

    axes: tuple[int, ...]
    shape: tuple[int, ...]

    def to_torch(self, stored: Tensor) -> Tensor:
        return ops.reshape(ops.permute_dims(stored, self.axes), self.shape)

    def from_torch(self, value: Tensor, stored_shape: Sequence[int]) -> Tensor:
        split = ops.reshape(value, [stored_shape[axis] for axis in self.axes])
        return ops.permute_dims(split, np.argsort(self.axes).tolist())


def kernel_layout(shape: Sequence[int]) -> Layout:
    """Takes (*window, in, out) to (out, in, *window). A dense layer has no window."""
    axes = (len(shape) - 1, len(shape) - 2, *range(len(shape) - 2))
    return Layout(axes, tuple(shape[axis] for axis in axes))


def keras_layouts(model: KerasModel) -> dict[str, Layout]:
    """For kernels and biases. Other weights, such as an embedding's table, are as in torch."""
    owners = {id(own): layer for layer in model.root._flatten_layers() for own in layer._trainable_variables}
    return {
        name: _keras_layout(own, owners.get(id(own)))
        for name, own in model.variables().items()
        if ("kernel" in own.name or own.name == "bias") and len(own.shape) > 1
    }


def _keras_layout(weight: Any, layer: Any) -> Layout:
    shape, rank = tuple(weight.shape), len(weight.shape)
    if weight.name == "bias":
        # Those of attention and of a GRU have two axes.
        return Layout(tuple(range(rank)), (math.prod(shape),))
    if weight.name == "depthwise_kernel" or any(is_a(layer, f"layers.DepthwiseConv{n}D") for n in (1, 2)):
        # The last two axes are the channel and its multiplier, which together number torch's filters.
        return Layout((rank - 2, rank - 1, *range(rank - 2)), (shape[-2] * shape[-1], 1, *shape[:-2]))
    if weight.name == "kernel" and is_a(layer, "layers.EinsumDense"):
        # Attention keeps its heads on an axis of their own, among the outputs or among the inputs.
        _, labels, result = layer.equation.replace("->", ",").split(",")
        outputs = [axis for axis in range(rank) if labels[axis] in result]
        inputs = [axis for axis in range(rank) if labels[axis] not in result]
        sides = tuple(math.prod(shape[axis] for axis in side) for side in (outputs, inputs))
        return Layout((*outputs, *inputs), sides)
    return kernel_layout(shape)
