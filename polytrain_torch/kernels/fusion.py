"""oneDNN's kernels that apply an activation as they write a product. They have no gradient."""

from typing import Any

import torch
from torch import Tensor

_ACTIVATIONS = {"relu": ("relu", ""), "gelu": ("gelu", "none")}
HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def serves(*tensors: Tensor | None) -> bool:
    given = [tensor for tensor in tensors if tensor is not None]
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in given):
        return False
    is_plain = all(tensor.is_cpu and tensor.dtype == torch.float32 for tensor in given)
    return is_plain and HAS_ONEDNN and torch.backends.mkldnn.enabled and not torch.is_autocast_enabled("cpu")


def convolve(layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    """Of a channels-last input."""
    name, algorithm = _ACTIVATIONS[activation]
    geometry = layer.padding, layer.stride, layer.dilation, layer.groups
    y = torch.ops.mkldnn._convolution_pointwise(x.movedim(-1, 1), weight, bias, *geometry, name, [], algorithm)
    return y.movedim(1, -1)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    name, algorithm = _ACTIVATIONS[activation]
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, name, [], algorithm)
