"""ConvNeXt (Liu et al., 2022), with timm's names for its weights."""

from typing import NamedTuple

import numpy as np

from polytrain import nn, ops
from polytrain.nn import fusion
from polytrain.nn.module import walk
from polytrain.ops import Tensor


class _Shape(NamedTuple):
    width: int
    depths: tuple[int, ...]
    weights: str
    is_convolutional: bool
    """Whether timm stores the blocks' matrices as 1×1 kernels."""


SHAPES = {
    "convnext_atto": _Shape(40, (2, 2, 6, 2), "d2_in1k", True),
    "convnext_tiny": _Shape(96, (3, 3, 9, 3), "in12k_ft_in1k", False),
}
_EPS = 1e-6


class _Mlp(nn.Module):
    def __init__(self, width: int, is_convolutional: bool) -> None:
        self.fc1, self.fc2 = (
            nn.Conv2d(*sizes, 1) if is_convolutional else nn.Linear(*sizes)
            for sizes in ((width, 4 * width), (4 * width, width))
        )

    def forward(self, x: Tensor, scale: Tensor, residual: Tensor) -> Tensor:
        hidden = fusion.product(self.fc1, x, activation="gelu")
        return fusion.product(self.fc2, hidden, scale=scale, residual=residual)


class _Block(nn.Module):
    def __init__(self, width: int, is_convolutional: bool) -> None:
        self.conv_dw = nn.Conv2d(width, width, 7, padding=3, groups=width)
        self.norm, self.mlp = nn.LayerNorm(width, _EPS), _Mlp(width, is_convolutional)
        self.gamma: Tensor = nn.Parameter(np.full(width, _EPS))

    def forward(self, x: Tensor) -> Tensor:
        return self.mlp(self.norm(self.conv_dw(x)), self.gamma, x)


class _Stage(nn.Module):
    def __init__(self, inputs: int, width: int, depth: int, is_convolutional: bool) -> None:
        halving = [] if inputs == width else [nn.LayerNorm(inputs, _EPS), nn.Conv2d(inputs, width, 2, 2)]
        self.downsample = nn.Sequential(*halving) if halving else nn.Identity()
        self.blocks = nn.Sequential(*(_Block(width, is_convolutional) for _ in range(depth)))

    def forward(self, x: Tensor) -> Tensor:
        return self.blocks(self.downsample(x))


class _Pooling(nn.Module):
    def __init__(self, width: int) -> None:
        self.norm = nn.LayerNorm(width, _EPS)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(ops.mean(x, (1, 2), keepdims=True))


class ConvNeXt(nn.Module):
    """Gives the output of each of its `stages`, at the strides 4 to 32. Inputs are normalised already.

    With `pooled` and all four stages, the last output is pooled and normalised, as the pretrained classifier saw it.
    """

    stem_kernel = "stem.0.weight"

    def __init__(self, name: str, *, stages: int = 4, pooled: bool = False, bands: int | None = None) -> None:
        shape = SHAPES[name]
        self.bands, self.channels = bands, tuple(shape.width << stage for stage in range(stages))
        self.multiple = 2 << stages
        """Each halving drops what is left over, so sides that are not a multiple of this lose their last pixels."""
        self.stem = nn.Sequential(nn.Conv2d(bands or 3, shape.width, 4, 4), nn.LayerNorm(shape.width, _EPS))
        sizes = zip((shape.width, *self.channels), self.channels, shape.depths, strict=False)
        self.stages = nn.ModuleList(_Stage(*stage, shape.is_convolutional) for stage in sizes)
        self.head = _Pooling(self.channels[-1]) if pooled and stages == len(shape.depths) else None

    def stage_patterns(self) -> list[str]:
        """For the names of each stage's weights."""
        return [f"stages.{stage}.*" for stage in range(len(self.channels))]

    def freeze(self, parts: int) -> None:
        """Keep the first `parts` as they are. The stem is one part, and each stage one."""
        for module in [self.stem, *self.stages][: max(parts, 0)]:
            for _, part in walk(module):
                if isinstance(part, nn.Parameter):
                    part.trainable = False

    def forward(self, x: Tensor) -> list[Tensor]:
        # Nothing would be left of a smaller image.
        lacking = [max(self.multiple - side, 0) if type(side) is int else 0 for side in x.shape[1:3]]
        x = ops.pad(x, [(0, 0), *((0, cells) for cells in lacking), (0, 0)]) if any(lacking) else x
        x, features = self.stem(x), []
        for stage in self.stages:
            x = stage(x)
            features.append(x)
        return features if self.head is None else [*features[:-1], self.head(x)]
