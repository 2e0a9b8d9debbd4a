"""Which of a Keras layer's weights have another form than the same layer's in torch."""

import math
from collections.abc import Mapping

import keras

from polytrain.optim.layouts import WeightLayout, kernel_layout


def of(model: keras.Layer, variables: Mapping[str, keras.Variable]) -> dict[str, WeightLayout]:
    """For kernels and biases. Other weights, such as an embedding's table, are as in torch."""
    owners = {id(weight): layer for layer in model._flatten_layers() for weight in layer._trainable_variables}
    return {
        name: _layout(weight, owners.get(id(weight)))
        for name, weight in variables.items()
        if ("kernel" in weight.name or weight.name == "bias") and len(weight.shape) > 1
    }


def _layout(weight: keras.Variable, layer: keras.Layer) -> WeightLayout:
    shape, rank = tuple(weight.shape), len(weight.shape)
    depthwise = keras.layers.DepthwiseConv1D, keras.layers.DepthwiseConv2D
    if weight.name == "bias":
        # Those of attention and of a GRU have two axes.
        return WeightLayout(tuple(range(rank)), (math.prod(shape),))
    if weight.name == "depthwise_kernel" or isinstance(layer, depthwise):
        # The last two axes are the channel and its multiplier, which together number torch's filters.
        return WeightLayout((rank - 2, rank - 1, *range(rank - 2)), (shape[-2] * shape[-1], 1, *shape[:-2]))
    if weight.name == "kernel" and isinstance(layer, keras.layers.EinsumDense):
        # Attention keeps its heads on an axis of their own, among the outputs or among the inputs.
        _, labels, result = layer.equation.replace("->", ",").split(",")
        outputs = [axis for axis in range(rank) if labels[axis] in result]
        inputs = [axis for axis in range(rank) if labels[axis] not in result]
        sides = tuple(math.prod(shape[axis] for axis in side) for side in (outputs, inputs))
        return WeightLayout((*outputs, *inputs), sides)
    return kernel_layout(shape)
