"""Joins a convolution or a linear layer with the cheap layers behind it, which saves passes over its output.

A factor on each output channel is folded into the weights at every call, so there is no copy that could go stale.
"""

import math
from collections.abc import Sequence
from typing import Any

from polytrain import ops
from polytrain.nn.activations import GELU, Identity, ReLU
from polytrain.nn.layers import BatchNorm1d, BatchNorm2d, BatchNorm3d, Conv2d, Conv3d, Linear
from polytrain.ops import Tensor

_PRODUCTS = (Conv2d, Conv3d, Linear)
_NORMS = (BatchNorm1d, BatchNorm2d, BatchNorm3d)
_ACTIVATIONS = {ReLU: "relu", GELU: "gelu"}
# Below these, a pass over the output costs less than one over the weights, or than the choice itself.
_FEWEST_OUTPUTS, _FEWEST_OUTPUTS_A_WEIGHT = 2**15, 2


def in_turn(layers: Sequence[Any], x: Tensor) -> Tensor:
    """Each layer on the output of the one before."""
    at = 0
    while at < len(layers):
        layer, at = layers[at], at + 1
        if not _may_fuse(layer, x):
            x = layer(x)
            continue
        norm = activation = None
        if at < len(layers) and _kind(layers[at]) in (*_NORMS, Identity):
            norm, at = layers[at], at + 1
        if at < len(layers) and _kind(layers[at]) in _ACTIVATIONS:
            activation, at = _ACTIVATIONS[_kind(layers[at])], at + 1
        x = product(layer, x, norm=norm, activation=activation)
    return x


def product(
    layer: Any,
    x: Tensor,
    *,
    norm: Any = None,
    scale: Tensor | None = None,
    residual: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """`activation(norm(layer(x)) * scale + residual)`. The activation is named as in `ops`."""
    norm = None if _kind(norm) is Identity else norm
    if not (_may_fuse(layer, x) and _can_fold(layer, norm, scale, x)):
        y = layer(x) if norm is None else norm(layer(x))
        return finished(y if scale is None else y * scale, residual, activation)
    factor, bias = None, layer.bias
    if norm is not None:
        factor = 1 / ops.sqrt(norm.running_var + norm.eps)
        factor = factor if norm.weight is None else factor * norm.weight
        bias = (-norm.running_mean if bias is None else bias - norm.running_mean) * factor
        bias = bias if norm.bias is None else bias + norm.bias
    if scale is not None:
        factor, bias = scale if factor is None else factor * scale, None if bias is None else bias * scale
    return layer._fused(x, factor, bias, residual, activation)


def finished(y: Tensor, residual: Tensor | None, activation: str | None) -> Tensor:
    y = y if residual is None else ops._of(y).add(y, residual)
    return y if activation is None else getattr(ops, activation)(y)


def _kind(layer: Any) -> Any:
    """The class that describes a twin. None if anything but that class's own `forward` would run with it."""
    return layer._description if getattr(layer, "_is_plain", False) else None


def _outputs(layer: Any, x: Tensor) -> int:
    """An estimate, and 0 for an input whose sizes are open or do not fit."""
    sizes, is_linear = tuple(getattr(x, "shape", ())), isinstance(layer, Linear)
    inputs = layer.in_features if is_linear else layer.in_channels
    if not sizes or not all(type(size) is int for size in sizes) or sizes[-1] != inputs:
        return 0
    if is_linear:
        return math.prod(sizes[:-1]) * layer.out_features
    if len(sizes) != layer.dims + 2:
        return 0
    return math.prod(sizes[:-1]) // math.prod(layer.stride) * layer.out_channels


def _may_fuse(layer: Any, x: Tensor) -> bool:
    is_large = isinstance(layer, _PRODUCTS) and _outputs(layer, x) >= _FEWEST_OUTPUTS
    return is_large and _kind(layer) in _PRODUCTS and layer._can_fuse(x)


def _can_fold(layer: Any, norm: Any, scale: Tensor | None, x: Tensor) -> bool:
    if norm is None and scale is None:
        return True
    if isinstance(layer, Linear):
        channels, weights = layer.out_features, layer.in_features * layer.out_features
    else:
        channels = layer.out_channels
        weights = layer.in_channels // layer.groups * channels * math.prod(layer.kernel_size)
    is_fixed = norm is None or (_kind(norm) in _NORMS and norm.num_features == channels and norm._is_fixed)
    return is_fixed and _outputs(layer, x) >= _FEWEST_OUTPUTS_A_WEIGHT * weights
