"""Objects' polygons and run-length encodings, drawn as masks by COCO's rules."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from polytrain.data.io.libraries import library

_CIRCLE_POINTS = 64
# The work of drawing a polygon grows with its length, so none may stray far outside its image.
_MOST_SIDES_AWAY = 4


class Patch(NamedTuple):
    """A small mask, and where it lies in the image."""

    top: int
    left: int
    inside: np.ndarray

    def corners(self) -> np.ndarray:
        return np.add([[0, 0], self.inside.shape[::-1]], [self.left, self.top])


OutlinePart = np.ndarray | Patch
Outline = list[OutlinePart] | dict[str, Any] | None
"""Polygons of the shape (n, 2) and patches, or COCO's run-length encoding. None is for an object with a box alone."""


def polygon(points: ArrayLike) -> np.ndarray:
    found = np.array(points, np.float64).reshape(-1, 2)
    if not np.isfinite(found).all() or not len(found):
        raise ValueError("its points must be pairs of finite numbers")
    return found


def rectangle(left: float, top: float, right: float, bottom: float, degrees: float = 0.0) -> np.ndarray:
    return _turned(polygon([left, top, right, top, right, bottom, left, bottom]), degrees)


def ellipse(x: float, y: float, radius_x: float, radius_y: float, degrees: float = 0.0) -> np.ndarray:
    angles = np.linspace(0, 2 * math.pi, _CIRCLE_POINTS, endpoint=False)
    return _turned(polygon(np.c_[x + radius_x * np.cos(angles), y + radius_y * np.sin(angles)]), degrees)


def _turned(points: np.ndarray, degrees: float) -> np.ndarray:
    if not degrees:
        return points
    cos, sin, centre = math.cos(math.radians(degrees)), math.sin(math.radians(degrees)), points.mean(0)
    return polygon((points - centre) @ [[cos, sin], [-sin, cos]] + centre)


def box_of(parts: Sequence[OutlinePart]) -> list[float]:
    """Left, top, width and height."""
    corners = np.concatenate([part.corners() if isinstance(part, Patch) else part for part in parts])
    return [*corners.min(0).tolist(), *np.ptp(corners, 0).tolist()]


def drawn(outline: Outline, height: int, width: int) -> np.ndarray:
    """Whether each pixel is inside. Raises ValueError for an outline that does not fit the image."""
    coco = library("hotcoco").mask
    if isinstance(outline, dict):
        if list(outline.get("size", ())) != [height, width]:
            raise ValueError(f"its mask is for the size {outline.get('size')}, and not for {[height, width]}")
        if isinstance(counts := outline.get("counts"), list):
            return from_runs(counts, height * width).reshape(width, height).T
        return coco.decode({"size": [height, width], "counts": counts}) > 0
    parts = outline or []
    polygons = [part for part in parts if not isinstance(part, Patch) and len(part) > 2]
    if any(np.abs(part).max() > _MOST_SIDES_AWAY * max(height, width) for part in polygons):
        raise ValueError("a polygon lies far outside the image")
    encoded = [coco.fr_poly(part.ravel().tolist(), height, width) for part in polygons]
    inside = coco.decode(coco.merge(encoded)) > 0 if encoded else np.zeros((height, width), bool)
    for top, left, patch in (part for part in parts if isinstance(part, Patch)):
        patch = patch[max(-top, 0) :, max(-left, 0) :]
        window = inside[max(top, 0) :, max(left, 0) :][: patch.shape[0], : patch.shape[1]]
        window |= patch[: window.shape[0], : window.shape[1]]
    return inside


def from_runs(runs: Sequence[int], length: int) -> np.ndarray:
    """The runs are outside and inside in turn."""
    if sum(runs) != length or min(runs, default=0) < 0:
        raise ValueError("its runs do not add up to its size")
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs)
