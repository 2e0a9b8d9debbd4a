"""V-Net (Milletari et al., 2016)."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

from polytrain import nn, ops
from polytrain.errors import PolytrainError
from polytrain.ops import Tensor

Norm = Literal["batch", "group", "instance", "none"]


class _Parts(NamedTuple):
    kernel: int
    norm: Norm
    prelu: bool

    def unit(self, kind: type, inputs: int, outputs: int, *geometry: object) -> nn.Sequential:
        layers = [kind(inputs, outputs, *(geometry or (self.kernel, 1, "same")), bias=self.norm == "none")]
        if self.norm == "batch":
            layers.append(nn.BatchNorm3d(outputs))
        elif self.norm != "none":
            layers.append(nn.GroupNorm(outputs if self.norm == "instance" else math.gcd(outputs, 4), outputs))
        return nn.Sequential(*layers, nn.PReLU(outputs) if self.prelu else nn.ReLU())

    def stage(self, inputs: int, width: int, depth: int) -> nn.Sequential:
        return nn.Sequential(*(self.unit(nn.Conv3d, width if at else inputs, width) for at in range(depth)))


class VNet(nn.Module):
    """V-Net (Milletari et al., 2016), which segments volumes.

    It takes channels-last volumes, and returns a logit for each voxel and class. Each level after the first
    halves the sides, which must divide evenly.

    Args:
        channels: The number of channels, or modalities, in the input.
        classes: The number of classes with the background. For two, the network predicts one logit, and the
            background's is 0.
        width: The number of channels at the first level. Each further level has twice as many.
        depths: The number of convolutions at each level, in the encoder and again in the decoder.
        kernel: The side of the convolutions' kernels, which must be odd.
        norm: The normalisation after each convolution: `"batch"`, `"group"`, `"instance"` or `"none"`.
        prelu: Whether the activation is PReLU in place of ReLU.
        concatenate: Whether skip connections are concatenated, as in the paper, in place of being added.
        dropout: The probability with which dropout zeroes a value at the deepest level.
        slice_axis: A spatial axis that is never halved, and of which only the middle slice is predicted.
    """

    def __init__(
        self,
        channels: int,
        classes: int,
        *,
        width: int = 16,
        depths: Sequence[int] = (1, 2, 3, 3, 3),
        kernel: int = 5,
        norm: Norm = "batch",
        prelu: bool = True,
        concatenate: bool = True,
        dropout: float = 0.0,
        slice_axis: int | None = None,
    ) -> None:
        parts, widths = _Parts(kernel, norm, prelu), [width << level for level in range(len(depths))]
        self.halving = halving = tuple(1 if axis == slice_axis else 2 for axis in range(3))
        self.concatenate, self.slice_axis, self.is_binary = concatenate, slice_axis, classes == 2
        levels = list(zip(widths, depths, strict=True))
        self.first = parts.stage(channels, width, depths[0])
        steps, geometry = list(pairwise(widths)), (halving, halving)
        self.down = nn.ModuleList(parts.unit(nn.Conv3d, narrow, wide, *geometry) for narrow, wide in steps)
        self.encode = nn.ModuleList(parts.stage(width, width, depth) for width, depth in levels[1:])
        self.up = nn.ModuleList(
            parts.unit(nn.ConvTranspose3d, wide, narrow, *geometry) for narrow, wide in steps
        )
        self.decode = nn.ModuleList(
            parts.stage(width << concatenate, width, depth) for width, depth in levels[:-1]
        )
        self.dropout, self.head = nn.Dropout(dropout), nn.Conv3d(width, 1 if self.is_binary else classes, 1)

    def require_fit(self, sides: Sequence[int], name: str) -> None:
        """Raises `PolytrainError` unless the network can take a volume with these `sides`, which the message
        calls `name`.
        """
        multiples = [factor ** len(self.down) for factor in self.halving]
        if any(side % multiple for side, multiple in zip(sides, multiples, strict=True)):
            raise PolytrainError(
                f"{name} is {list(sides)}, but this V-Net needs multiples of {multiples}. Change it."
            )

    def forward(self, volumes: Tensor) -> Tensor:
        self.require_fit(volumes.shape[1:4], "The input's size")
        x, skips = self.first(volumes), []
        x = x + volumes if volumes.shape[-1] == 1 else x
        for down, stage in zip(self.down, self.encode, strict=True):
            skips.append(x)
            x = down(x)
            x = x + stage(x)
        x = self.dropout(x)
        for level in reversed(range(len(skips))):
            x = self.up[level](x)
            if self.concatenate:
                x = x + self.decode[level](ops.concat([x, skips[level]], -1))
            else:
                x = x + skips[level]
                x = x + self.decode[level](x)
        if self.slice_axis is not None:
            x = middle_slice(x, self.slice_axis + 1)
        logits = self.head(x)
        return ops.concat([ops.zeros_like(logits), logits], -1) if self.is_binary else logits


def middle_slice(x: Tensor, axis: int) -> Tensor:
    middle = x.shape[axis] // 2
    return x[(slice(None),) * axis + (slice(middle, middle + 1),)]
