"""Pixel-adaptive mask refinement, and the pseudo masks that are drawn from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from types import ModuleType

import numpy as np

from polytrain import ops
from polytrain.ops import Tensor

_SHARPNESS = 10.0
# In steps of 1/255. Rounding errors in a flat area must not pass for edges.
_LEAST_SPREAD = 0.1


@dataclass(frozen=True)
class Refinement:
    """Each of `iterations` replaces a pixel's scores by a mean of its eight neighbours' at each dilation.

    The mean is weighted by softmax(-10 × |difference in colour| / the neighbourhood's standard deviation).
    """

    dilations: tuple[int, ...] = (1, 2, 4, 8, 12, 24)
    iterations: int = 10

    def __call__(self, images: Tensor, masks: Tensor) -> Tensor:
        """Both are channels-last and of one size. The images are not normalised."""
        rows, height, width, classes = masks.shape
        neighbours = ops.asarray(_neighbours(height, width, self.dilations), like=masks, dtype="int64")

        def by_pixel(x: Tensor) -> Tensor:
            """With the rows last, a neighbour is one long run of memory."""
            return ops.permute_dims(ops.reshape(x, (rows, height * width, x.shape[-1])), (1, 2, 0))

        colours = by_pixel(images)
        steps = ops.take(colours, neighbours) - colours[:, None]
        # The pixel itself counts once for each dilation, with a step of 0.
        count = 9 * len(self.dilations)
        variance = (ops.sum(ops.square(steps), 1) - ops.square(ops.sum(steps, 1)) / count) / (count - 1)
        spread = ops.sqrt(ops.clip(variance, min=0.0)) + _LEAST_SPREAD
        affinity = ops.softmax(-_SHARPNESS * ops.mean(ops.abs(steps) / spread[:, None], 2, keepdims=True), 1)
        scores = by_pixel(masks)
        # Repeated for each class once, as a product that broadcasts over short rows is slow.
        affinity = ops.concat([affinity] * classes, 2)
        for _ in range(self.iterations):
            scores = ops.sum(ops.take(scores, neighbours) * affinity, 1)
        return ops.reshape(ops.permute_dims(scores, (2, 0, 1)), (-1, height, width, classes))


@cache
def _neighbours(height: int, width: int, dilations: Sequence[int]) -> np.ndarray:
    """For each pixel, its neighbours' indices in the flat image. Past the edge, the edge repeats."""
    steps = [(gap * y, gap * x) for gap in dilations for y in (-1, 0, 1) for x in (-1, 0, 1) if y or x]
    down, right = np.transpose(steps)
    y, x = np.divmod(np.arange(height * width)[:, None], width)
    return ((y + down).clip(0, height - 1) * width + (x + right).clip(0, width - 1)).astype(np.int32)


@dataclass(frozen=True)
class Thresholds:
    """A pixel is sure of a class where its score is over a share of that class's highest, and over `floor`."""

    foreground: float = 0.6
    background: float = 0.7
    floor: float = 0.2

    def __call__(self, masks: Tensor) -> Tensor:
        shares = ops.asarray([self.background] + [self.foreground] * (masks.shape[-1] - 1), like=masks)
        thresholds = ops.clip(ops.max(masks, (1, 2), keepdims=True) * shares, min=self.floor)
        return ops.astype(masks > thresholds, masks.dtype)


def pseudo_masks(sure: Tensor, tags: Tensor, library: ModuleType = ops) -> Tensor:
    """One-hot, and all zeros where a pixel is sure of none of its image's classes, or of several.

    `tags` has a flag for each class, the background too. `library` is `ops` or NumPy.
    """
    sure = sure * tags[:, None, None]
    return library.where(library.sum(sure, -1, keepdims=True) == 1, sure, 0.0)
