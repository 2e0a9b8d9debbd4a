"""Pictures of volumes."""

from collections.abc import Mapping

import numpy as np

from polytrain.families.common import drawing


def draw(image: np.ndarray, masks: Mapping[str, np.ndarray]) -> np.ndarray:
    """For each mask: a slice along each axis through the last mask's middle, and the whole volume from the side."""
    low, high = np.percentile(image[::2, ::2, ::2, 0], [1, 99])
    grey = (255 * ((image[..., 0] - low) / max(high - low, 1e-6)).clip(0, 1)).astype(np.uint8)
    inside = np.argwhere([*masks.values()][-1])
    centre = np.median(inside, 0).astype(int) if len(inside) else np.array(grey.shape) // 2
    tiles = []
    for title, mask in masks.items():
        views = {f"{title}, axis {a}": (grey.take(at, a), mask.take(at, a)) for a, at in enumerate(centre)}
        views[f"{title}, whole"] = grey.mean(0).astype(np.uint8), _first_seen(mask)
        tiles += [
            drawing.captioned(drawing.fitted(np.rot90(_overlaid(*view)), 96, 128), name)
            for name, view in views.items()
        ]
    return drawing.sheet(tiles, 4)


def _first_seen(mask: np.ndarray) -> np.ndarray:
    return np.take_along_axis(mask, (mask > 0).argmax(0)[None], 0)[0]


def _overlaid(grey: np.ndarray, mask: np.ndarray) -> np.ndarray:
    image = np.repeat(grey[..., None], 3, -1)
    return np.where(mask[..., None] > 0, drawing.tinted(image, mask), image)
