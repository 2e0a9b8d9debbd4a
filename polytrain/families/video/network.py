"""C3D (Tran et al., 2015)."""

import math
from collections.abc import Sequence
from string import ascii_lowercase

from polytrain import nn, ops
from polytrain.errors import PolytrainError
from polytrain.families.backbones import ImageNetInput
from polytrain.nn import fusion
from polytrain.ops import Tensor

_MULTIPLES = (1, 2, 4, 8, 8)


class _Features(nn.Module):
    """Has the names of the published weights: conv1, conv2, conv3a, ..., fc6 and fc7."""

    def __init__(
        self,
        shape: Sequence[int],
        width: int,
        depths: Sequence[int],
        batch_norm: bool,
        strided: bool,
        hidden: int,
        dropout: float,
    ) -> None:
        self.order: tuple[str, ...] = ()
        inputs, sides = 3, list(shape)
        for stage, (depth, multiple) in enumerate(zip(depths, _MULTIPLES, strict=False), 1):
            names = [f"{stage}{letter if depth > 1 else ''}" for letter in ascii_lowercase[:depth]]
            for name in names:
                stride = (1, 2, 2) if strided and not self.order else 1
                layer = nn.Conv3d(inputs, inputs := width * multiple, 3, stride, 1, bias=not batch_norm)
                if not batch_norm:
                    layer.weight.init = nn.init.KaimingNormal()
                self._add(f"conv{name}", layer)
                self._add(f"bn{name}", nn.BatchNorm3d(inputs) if batch_norm else nn.Identity())
                if name != names[-1]:
                    self._add(f"relu{name}", nn.ReLU())
            if stage == 1 and strided:
                sides[1:] = [math.ceil(side / 2) for side in sides[1:]]
            elif hidden or stage < len(depths):
                window = [min(side, 2) for side in (sides[0] if stage > 1 else 1, *sides[1:])]
                padding = [int(stage == 5 and axis > 0 and cells > 1) for axis, cells in enumerate(window)]
                self._add(f"pool{stage}", nn.MaxPool3d(window, window, padding))
                sides = [
                    (side + 2 * pad) // cells for side, pad, cells in zip(sides, padding, window, strict=True)
                ]
            # ReLU gives the same after the pooling as before it, on fewer cells.
            self._add(f"relu{names[-1]}", nn.ReLU())
        self.outputs = hidden or inputs
        if hidden:
            self._add("flatten", nn.Flatten())
            for number, size in ((6, inputs * math.prod(sides)), (7, hidden)):
                self._add(f"fc{number}", nn.Linear(size, hidden))
                self._add(f"after{number}", nn.Sequential(nn.ReLU(), nn.Dropout(dropout)))
        else:
            self._add("average", nn.Sequential(nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Dropout(dropout)))

    def _add(self, name: str, layer: nn.Module) -> None:
        setattr(self, name, layer)
        self.order += (name,)

    def forward(self, x: Tensor) -> Tensor:
        return fusion.in_turn([getattr(self, name) for name in self.order], x)


class C3D(nn.Module):
    """C3D (Tran et al., 2015), which classifies clips with 3D convolutions.

    It takes RGB clips of the shape (batch, frames, size, size, 3) with values from 0 to 255, and returns
    logits. If each row has several clips, on an axis after the batch, it returns the logarithm of their mean
    probabilities.

    Args:
        classes: The number of classes.
        frames: The number of frames in a clip.
        size: The side of a frame, in pixels.
        width: The number of channels in the first stage. The later ones have 2, 4, 8 and 8 times as many.
        depths: The number of convolutions in each of up to five stages.
        batch_norm: Whether each convolution is followed by batch norm.
        strided: Whether the first convolution has a stride in place of the first pooling.
        hidden: The width of the fully connected layers fc6 and fc7. With 0, a global average takes their place.
        dropout: The probability with which dropout zeroes a value after those layers, or after the average.
        motion: Whether each clip's mean frame is subtracted, which keeps a network with little data from
            learning the backgrounds.
    """

    def __init__(
        self,
        classes: int,
        frames: int = 16,
        size: int = 112,
        *,
        width: int = 64,
        depths: Sequence[int] = (1, 1, 2, 2, 2),
        batch_norm: bool = False,
        strided: bool = False,
        hidden: int = 4096,
        dropout: float = 0.5,
        motion: bool = False,
    ) -> None:
        if not 0 < len(depths) <= len(_MULTIPLES) or min(depths) < 1:
            raise PolytrainError(
                f"C3D has 1 to 5 stages of a layer or more, but depths is {depths}. Change it."
            )
        self.input, self.motion = ImageNetInput(), motion
        self.backbone = _Features((frames, size, size), width, depths, batch_norm, strided, hidden, dropout)
        self.head = nn.Linear(self.backbone.outputs, classes)

    def forward(self, clips: Tensor) -> Tensor:
        x = self.input(ops.reshape(clips, (-1, *clips.shape[-4:])))
        logits = self.head(self.backbone(2 * (x - ops.mean(x, 1, keepdims=True)) if self.motion else x))
        if len(clips.shape) == 5:
            return logits
        by_clip = ops.log_softmax(
            ops.reshape(ops.astype(logits, x.dtype), (-1, clips.shape[1], logits.shape[-1]))
        )
        highest = ops.max(by_clip, 1)
        return highest + ops.log(ops.mean(ops.exp(by_clip - highest[:, None]), 1))
