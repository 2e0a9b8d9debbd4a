"""Made-up images of coloured rectangles, in which the colour tells the class."""

import numpy as np

from polytrain.data.samples import Sample

CLASSES = ("grey", "red", "green", "blue")
_COLOURS = np.array([[120, 120, 120], [210, 50, 50], [50, 200, 60], [50, 70, 220]])


def scene(rng: np.random.Generator, size: tuple[int, int], labels: list[int]) -> Sample:
    """A noisy grey image with one rectangle for each of `labels`, and its mask."""
    mask, sides = np.zeros(size, np.uint8), np.array(size)
    for label in labels:
        extent = rng.integers(sides // 3, sides * 2 // 3, endpoint=True)
        top, left = rng.integers(sides - extent, endpoint=True)
        mask[top : top + extent[0], left : left + extent[1]] = label
    return Sample(painted(rng, mask), mask=mask)


def painted(rng: np.random.Generator, mask: np.ndarray) -> np.ndarray:
    return (_COLOURS[mask] + rng.integers(-30, 30, (*mask.shape, 3))).astype(np.uint8)
