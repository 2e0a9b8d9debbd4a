"""Augmentation. A transform is a function of a `Sample` and a NumPy generator, and draws from nothing else.

Sizes are (height, width), or one number for both. Boxes follow the image; one with no area left is dropped.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from polytrain.data.files import opencv
from polytrain.data.samples import Sample, Transform

__all__ = [
    "CenterCrop",
    "ColorJitter",
    "Compose",
    "FitInside",
    "HorizontalFlip",
    "PadTo",
    "PadToMultiple",
    "RandomCrop",
    "RandomResizedCrop",
    "RandomScale",
    "Resize",
    "ResizeShorterSide",
]

Size = int | Sequence[int]
Rng = np.random.Generator

_LUMA = np.array([0.299, 0.587, 0.114])
# ImageNet's mean colour, which pretrained networks see as zero.
_GREY = (124, 116, 104)


def _pair(size: Size) -> tuple[int, int]:
    return (size[0], size[1]) if isinstance(size, Sequence) else (size, size)


def resize(sample: Sample, height: int, width: int) -> Sample:
    old_height, old_width, channels = sample.image.shape
    if (height, width) == (old_height, old_width):
        return sample
    cv2, mask, boxes = opencv(), sample.mask, sample.boxes
    # Plain bilinear sampling skips pixels once it shrinks by over half.
    method = cv2.INTER_AREA if 2 * height < old_height or 2 * width < old_width else cv2.INTER_LINEAR
    image = cv2.resize(sample.image, (width, height), interpolation=method).reshape(height, width, channels)
    if mask is not None:
        rows = (2 * np.arange(height) + 1) * old_height // (2 * height)
        mask = mask.take(rows, 0).take((2 * np.arange(width) + 1) * old_width // (2 * width), 1)
    if boxes is not None:
        boxes = boxes * ([width / old_width, height / old_height] * 2)
    return sample._replace(image=image, mask=mask, boxes=boxes)


def crop(
    sample: Sample, top: int, left: int, height: int, width: int, ignore_index: int = 255, visible: float = 0.0
) -> Sample:
    """Where the window leaves the image, it is grey and its mask is ignored. A box needs the share `visible` inside."""
    old_height, old_width, channels = sample.image.shape
    rows = slice(max(top, 0), min(top + height, old_height))
    columns = slice(max(left, 0), min(left + width, old_width))

    def window(array: np.ndarray, fill: Any) -> np.ndarray:
        inside = array[rows, columns]
        if inside.shape[:2] == (height, width):
            return inside
        dtype = np.result_type(array.dtype, np.min_scalar_type(np.max(fill)))
        canvas = np.full((height, width, *array.shape[2:]), fill, dtype)
        canvas[rows.start - top : rows.stop - top, columns.start - left : columns.stop - left] = inside
        return canvas

    mask = None if sample.mask is None else window(sample.mask, ignore_index)
    sample = sample._replace(image=window(sample.image, _GREY if channels == 3 else 0), mask=mask)
    if sample.boxes is None:
        return sample
    boxes = np.clip(sample.boxes - [left, top] * 2, 0, [width, height] * 2)
    before, after = (np.prod(each[:, 2:] - each[:, :2], 1) for each in (sample.boxes, boxes))
    kept = (boxes[:, 2:] > boxes[:, :2]).all(1) & (after >= visible * before)
    labels = None if sample.box_labels is None else sample.box_labels[kept]
    return sample._replace(boxes=boxes[kept], box_labels=labels)


class Compose:
    def __init__(self, *transforms: Transform) -> None:
        self.transforms = transforms

    def __call__(self, sample: Sample, rng: Rng) -> Sample:
        for transform in self.transforms:
            sample = transform(sample, rng)
        return sample


@dataclass(frozen=True)
class Resize:
    size: Size

    def __call__(self, sample: Sample, rng: Rng) -> Sample:
        return resize(sample, *_pair(self.size))


def _scaled(sample: Sample, factor: float) -> Sample:
    return resize(sample, *(max(1, round(side * factor)) for side in sample.image.shape[:2]))


@dataclass(frozen=True)
class ResizeShorterSide:
    size: int

    def __call__(self, sample: Sample, rng: Rng) -> Sample:
        return _scaled(sample, self.size / min(sample.image.shape[:2]))


@dataclass(frozen=True)
class FitInside:
    """Resizes to the largest that fits `size`, or with `stretch` to just that, times a factor drawn from `scale`."""

    size: Size
    stretch: bool = False
    scale: tuple[float, float] = (1.0, 1.0)

    def filled(self, old: Sequence[int], factor: float = 1.0) -> list[int]:
        ratios = np.divide(_pair(self.size), old)
        return [
            max(1, round(side)) for side in (ratios if self.stretch else ratios.min()) * factor * np.array(old)
        ]

    def __call__(self, sample: Sample, rng: Rng) -> Sample:
        return resize(sample, *self.filled(sample.image.shape[:2], rng.uniform(*self.scale)))


@dataclass(frozen=True)
class RandomScale:
    low: float
    high: float

    def __call__(self, sample: Sample, rng: Rng) -> Sample:
        return _scaled(sample, rng.uniform(self.low, self.high))


@dataclass(frozen=True)
class CenterCrop:
    size: Size
    ignore_index: int = 255

    def __call__(self, sample: Sample, rng: Rng) -> Sample:
        (height, width), (old_height, old_width) = _pair(self.size), sample.image.shape[:2]
        return crop(
            sample, (old_height - height) // 2, (old_width - width) // 2, height, width, self.ignore_index
        )


@dataclass(frozen=True)
class RandomCrop:
    """With the chance `foreground`, the crop holds a pixel of a class that is drawn evenly from the mask's
    classes other than `background`, which favours the small ones; or the centre of a box that is drawn so.
    A box is dropped unless the share `visible` of it is left.
    """

    size: Size
    foreground: float = 0.0
    background: int | None = None
    ignore_index: int = 255
    visible: float = 0.0

    def __call__(self, sample: Sample, rng: Rng) -> Sample:
        corner = random_corner(
            sample, _pair(self.size), rng, self.foreground, (self.background, self.ignore_index)
        )
        return crop(sample, corner[0], corner[1], *_pair(self.size), self.ignore_index, self.visible)


def random_corner(
    sample: Sample, size: Sequence[int], rng: Rng, foreground: float, skipped: Sequence[Any]
) -> list[int]:
    """Where a crop of any number of axes starts. It is negative where the image is the smaller."""
    spare = np.subtract(sample.image.shape[:-1], size)
    low, high = np.minimum(spare, 0), np.maximum(spare, 0)
    is_biased = (sample.mask is not None or sample.boxes is not None) and rng.random() < foreground
    if is_biased and (point := _foreground_point(sample, rng, skipped)) is not None:
        low, high = np.maximum(low, point - size + 1), np.minimum(high, point)
    return rng.integers(low, high, endpoint=True).tolist()


def _foreground_point(sample: Sample, rng: Rng, skipped: Sequence[Any]) -> np.ndarray | None:
    if sample.mask is not None:
        if classes := [
            label for label in np.flatnonzero(np.bincount(sample.mask.ravel())) if label not in skipped
        ]:
            cell = rng.choice(np.flatnonzero(sample.mask == rng.choice(classes)))
            return np.array(np.unravel_index(cell, sample.mask.shape))
    elif sample.boxes is not None and sample.box_labels is not None and len(sample.boxes):
        box = rng.choice(sample.boxes[sample.box_labels == rng.choice(np.unique(sample.box_labels))])
        return ((box[:2] + box[2:]) // 2)[::-1].astype(int).clip(0, np.subtract(sample.image.shape[:2], 1))
    return None


@dataclass(frozen=True)
class RandomResizedCrop:
    """A random share of the area, with sides in a ratio of 3:4 to 4:3, resized to `size`."""

    size: Size
    area: tuple[float, float] = (0.08, 1.0)

    def __call__(self, sample: Sample, rng: Rng) -> Sample:
        old_height, old_width = sample.image.shape[:2]
        area, ratio = rng.uniform(*self.area) * old_height * old_width, (4 / 3) ** rng.uniform(-1, 1)
        height = min(max(1, round(math.sqrt(area / ratio))), old_height)
        width = min(max(1, round(math.sqrt(area * ratio))), old_width)
        top, left = rng.integers([old_height - height, old_width - width], endpoint=True).tolist()
        return resize(crop(sample, top, left, height, width), *_pair(self.size))


@dataclass(frozen=True)
class PadTo:
    """Pads the bottom and the right."""

    size: Size
    ignore_index: int = 255

    def __call__(self, sample: Sample, rng: Rng) -> Sample:
        return crop(sample, 0, 0, *_pair(self.size), self.ignore_index)


@dataclass(frozen=True)
class PadToMultiple:
    """Pads the bottom and the right."""

    multiple: int
    ignore_index: int = 255

    def __call__(self, sample: Sample, rng: Rng) -> Sample:
        height, width = (side + -side % self.multiple for side in sample.image.shape[:2])
        return crop(sample, 0, 0, height, width, self.ignore_index)


@dataclass(frozen=True)
class HorizontalFlip:
    chance: float = 0.5

    def __call__(self, sample: Sample, rng: Rng) -> Sample:
        if rng.random() >= self.chance:
            return sample
        image, mask, boxes = sample.image, sample.mask, sample.boxes
        if boxes is not None:
            boxes = boxes[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [image.shape[1], 0] * 2
        image = opencv().flip(image, 1).reshape(image.shape)
        return sample._replace(image=image, mask=None if mask is None else mask[:, ::-1], boxes=boxes)


@dataclass(frozen=True)
class ColorJitter:
    """Scales brightness, then contrast, then saturation, each by a factor within its amount of 1. For RGB."""

    brightness: float = 0.0
    contrast: float = 0.0
    saturation: float = 0.0

    def __call__(self, sample: Sample, rng: Rng) -> Sample:
        amounts = np.array([self.brightness, self.contrast, self.saturation])
        if not amounts.any():
            return sample
        brightness, contrast, saturation = np.maximum(rng.uniform(1 - amounts, 1 + amounts), 0)
        cv2 = opencv()
        # All three are affine in the colour, so one pass applies them.
        mixing = brightness * contrast * (saturation * np.eye(3) + (1 - saturation) * _LUMA)
        offset = brightness * (1 - contrast) * (_LUMA @ cv2.mean(sample.image)[:3])
        return sample._replace(image=cv2.transform(sample.image, np.column_stack([mixing, [offset] * 3])))
