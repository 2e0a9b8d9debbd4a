"""Pictures of samples and predictions."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from polytrain.errors import printable

_GAP = 4


def palette() -> np.ndarray:
    """Pascal VOC's 256 colours, which deal a label's bits out to the channels from the top bit down."""
    labels, colours = np.arange(256), np.zeros((256, 3), np.uint8)
    for bit in range(8):
        colours[:, bit % 3] |= ((labels >> bit & 1) << 7 - bit // 3).astype(np.uint8)
    return colours


def tinted(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    shades, colours = (0.35 * np.arange(256)).astype(np.uint8), (0.65 * palette()).astype(np.uint8)
    return shades[visible(image)] + colours[mask.astype(np.uint8)]


def visible(image: np.ndarray) -> np.ndarray:
    """Of standardised bands, the first three as RGB, or the first as grey."""
    if image.dtype == np.uint8:
        return image
    if image.shape[-1] != 3 or image.min() < 0 or image.max() < 16:
        image = 128 + 48 * (image[..., :3] if image.shape[-1] > 2 else image[..., :1].repeat(3, -1))
    return image.clip(0, 255).astype(np.uint8)


@cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    """DejaVu Sans comes with matplotlib, which is slow to import. Pillow's font has only Latin letters."""
    spec = find_spec("matplotlib")
    assert spec is not None and spec.origin is not None
    return ImageFont.truetype(Path(spec.origin).with_name("mpl-data") / "fonts/ttf/DejaVuSans.ttf", size)


def _one_line(text: str) -> str:
    return printable(" ".join(text.split()))[:200]


def boxed(
    image: np.ndarray,
    boxes: np.ndarray,
    labels: np.ndarray,
    classes: Sequence[str],
    scores: np.ndarray | None = None,
) -> np.ndarray:
    picture, unit = Image.fromarray(visible(image)), max(1, max(image.shape) // 500)
    pen, font = ImageDraw.Draw(picture), _font(9 * unit)
    for number in reversed(range(len(boxes))):
        colour, corners = tuple(palette()[labels[number] % 255 + 1].tolist()), boxes[number].tolist()
        text = _one_line(classes[labels[number]]) + ("" if scores is None else f" {scores[number]:.2f}")
        pen.rectangle(corners, outline=colour, width=unit)
        pen.rectangle(pen.textbbox((corners[0] + 1, corners[1] - 1), text, font), fill=colour)
        pen.text((corners[0] + 1, corners[1] - 1), text, "white", font)
    return np.asarray(picture)


def fitted(image: np.ndarray, shortest: int = 128, longest: int = 384) -> np.ndarray:
    """RGB, at a size that is easy to see and quick to write."""
    image = visible(image)
    picture = Image.fromarray(image[..., 0] if image.shape[-1] == 1 else image).convert("RGB")
    factor = min(max(1, shortest / min(picture.size)), longest / max(picture.size))
    size = (max(1, round(picture.width * factor)), max(1, round(picture.height * factor)))
    method = Image.Resampling.NEAREST if factor > 1 else Image.Resampling.BILINEAR
    return np.asarray(picture.resize(size, method))


def captioned(image: np.ndarray, *lines: str) -> np.ndarray:
    strip = Image.new("RGB", (image.shape[1], 13 * len(lines) + 3), "white")
    for number, line in enumerate(lines):
        ImageDraw.Draw(strip).text((2, 1 + 13 * number), _one_line(line), "black", _font(10))
    return np.concatenate([np.asarray(strip), image])


def sheet(tiles: Sequence[np.ndarray], columns: int | None = None) -> np.ndarray:
    height, width = (max(tile.shape[axis] for tile in tiles) + _GAP for axis in (0, 1))
    columns = columns or min(len(tiles), max(1, 1100 // width))
    rows = math.ceil(len(tiles) / columns)
    canvas = np.full((rows * height - _GAP, columns * width - _GAP, 3), 255, np.uint8)
    for number, tile in enumerate(tiles):
        top, left = number // columns * height, number % columns * width
        canvas[top : top + tile.shape[0], left : left + tile.shape[1]] = tile
    return canvas


def panels(pictures: Mapping[str, np.ndarray]) -> np.ndarray:
    """Side by side, each under its title."""
    return sheet([captioned(fitted(picture), title) for title, picture in pictures.items()], len(pictures))
