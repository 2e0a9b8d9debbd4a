"""Pooling whose gradient is the same in every run. torch's kernels for these add in any order on a GPU, and raise."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def must_repeat(x: Tensor) -> bool:
    return x.is_cuda and x.requires_grad and torch.are_deterministic_algorithms_enabled()


def max_3d(layer: Any, x: Tensor) -> Tensor:
    _, places = functional.max_pool3d_with_indices(x.detach(), layer.kernel_size, layer.stride, layer.padding)
    return x.flatten(-3).gather(-1, places.flatten(-3)).view(places.shape)


def average_3d(layer: Any, x: Tensor) -> Tensor:
    x = functional.pad(x, [cells for cells in reversed(layer.padding) for _ in range(2)])
    for axis, size, stride in zip((-3, -2, -1), layer.kernel_size, layer.stride, strict=True):
        x = x.unfold(axis, size, stride).mean(-1)
    return x


def adaptive_average(layer: Any, x: Tensor) -> Tensor:
    if max(layer.output_size) == 1:
        return x.mean(tuple(range(-len(layer.output_size), 0)), keepdim=True)
    for axis, count in enumerate(layer.output_size, -len(layer.output_size)):
        side = x.shape[axis]
        windows = [(index * side // count, -(-(index + 1) * side // count)) for index in range(count)]
        x = torch.cat(
            [x.narrow(axis, start, end - start).mean(axis, keepdim=True) for start, end in windows], axis
        )
    return x
