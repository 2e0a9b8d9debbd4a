"""Faster gradients for 3×3 convolutions on a CPU, by Winograd's minimal filtering (Lavin and Gray, 2016).

With AVX2, torch takes two to four times as long for a kernel's gradient as for the forward pass. This way needs a
quarter to a half of the products, and is off by about 2e-6 in float32. The forward pass stays torch's.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

# Other instruction sets get other kernels from torch, and were not measured.
_CPU_GAINS = torch.backends.cpu.get_cpu_capability() == "AVX2"
# Below these, the transforms cost more than they save.
_FEWEST_TILES, _FEWEST_PRODUCTS = 64, 2**23
_FEWEST_CHANNELS, _FEWEST_CHANNELS_FOR_INPUTS = 64, 256
_CELLS_IN_THE_CACHE = 2**18


class _Transforms(NamedTuple):
    """Each takes a flattened square to its values at the points, where a convolution is a product."""

    inputs: Tensor
    outputs: Tensor
    kernel: Tensor

    @staticmethod
    def at(*points: float) -> "_Transforms":
        def powers(count: int) -> np.ndarray:
            """The last row is for the point at infinity."""
            return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

        along_an_axis = np.linalg.inv(powers(len(points) + 1)).T, powers(len(points) - 1), powers(3)
        return _Transforms(
            *(torch.from_numpy(np.kron(matrix, matrix).astype(np.float32)) for matrix in along_an_axis)
        )


_BY_TILE_SIDE = {4: _Transforms.at(0, 1, -1, 0.5, -2), 2: _Transforms.at(0, 1, -1)}


def _tiles(x: Tensor, transform: Tensor, side: int, border: int, widest: int) -> Iterator[Tensor]:
    """From channels-first images to parts of (points, tiles, channels), each of whole rows of tiles, in order."""
    _, channels, height, width = x.shape
    widths = (0, 0, border, border + -width % side, border, border + -height % side)
    size, tiles_a_part = side + 2 * border, max(widest, _CELLS_IN_THE_CACHE / (widest * side**2))
    rows = math.ceil(tiles_a_part / math.ceil(width / side))
    for images in x.movedim(1, -1).split(max(1, rows // math.ceil(height / side))):
        padded = functional.pad(images, widths) if any(widths) else images
        for part in padded.unfold(1, size, side).unfold(2, size, side).permute(4, 5, 0, 1, 2, 3).split(rows, 3):
            yield (transform @ part.reshape(transform.shape[1], -1)).view(len(transform), -1, channels)


def _kernel_gradient(x: Tensor, gradient: Tensor, side: int) -> Tensor:
    transforms, widest = _BY_TILE_SIDE[side], max(x.shape[1], gradient.shape[1])
    gradients = _tiles(gradient, transforms.outputs, side, 0, widest)
    inputs = _tiles(x, transforms.inputs, side, 1, widest)
    products = (gradient.mT @ other for gradient, other in zip(gradients, inputs, strict=True))
    total = sum(products, next(products))
    return (transforms.kernel.T @ total.transpose(0, 1)).unflatten(1, (3, 3)).movedim(-1, 1)


def _input_gradient(weight: Tensor, gradient: Tensor, side: int) -> Tensor:
    """The convolution of the output's gradient with the flipped kernel."""
    transforms, (images, _, height, width) = _BY_TILE_SIDE[side], gradient.shape
    columns, channels = math.ceil(width / side), weight.shape[1]
    kernel = (transforms.kernel.flip(1) @ weight.movedim(1, -1).flatten(1, 2)).transpose(0, 1)
    parts = [
        (transforms.outputs.T @ (part @ kernel).flatten(1)).view(side, side, -1, columns, channels)
        for part in _tiles(gradient, transforms.inputs, side, 1, max(weight.shape[:2]))
    ]
    rows = torch.cat([part.permute(2, 0, 3, 1, 4) for part in parts])
    return rows.reshape(images, -1, columns * side, channels)[:, :height, :width].movedim(-1, 1)


class WinogradConvolution(torch.autograd.Function):
    """Of channels-first images, with a stride and a padding of 1."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, weight: Tensor, bias: Tensor | None, side: int) -> Tensor:
        return functional.conv2d(x, weight, bias, padding=1)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, weight, _, context.side = inputs
        context.save_for_backward(x, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        (x, weight), (wants_x, _, wants_bias, _) = context.saved_tensors, context.needs_input_grad
        if wants_x and min(weight.shape[:2]) >= _FEWEST_CHANNELS_FOR_INPUTS:
            of_x = _input_gradient(weight, gradient, context.side)
        else:
            of_x, _, _ = torch.ops.aten.convolution_backward(
                gradient, x, weight, None, (1, 1), (1, 1), (1, 1), False, (0, 0), 1, (wants_x, False, False)
            )
        of_bias = gradient.sum((0, 2, 3)) if wants_bias else None
        return of_x, _kernel_gradient(x, gradient, context.side), of_bias, None


def tile_side(layer: Any, x: Tensor) -> int | None:
    """For a channels-last input. None where torch's own gradients are to be used."""
    if torch.compiler.is_compiling() or not (
        _CPU_GAINS and x.is_cpu and x.ndim == 4 and x.dtype == torch.float32
    ):
        return None
    if torch.is_autocast_enabled("cpu") or not (torch.is_grad_enabled() and layer.weight.requires_grad):
        return None
    outputs, inputs, *kernel = layer.weight.shape
    if kernel != [3, 3] or layer.groups > 1 or not layer.stride == layer.padding == layer.dilation == (1, 1):
        return None
    if min(inputs, outputs) < _FEWEST_CHANNELS or x.numel() * outputs < _FEWEST_PRODUCTS:
        return None
    images, height, width, _ = x.shape
    for side in _BY_TILE_SIDE:
        if images * math.ceil(height / side) * math.ceil(width / side) >= max(
            _FEWEST_TILES, inputs * side**2 / 64
        ):
            return side
    return None
