"""The transforms of images, with their masks and boxes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from polytrain.data.io.libraries import opencv
from polytrain.data.samples import Sample, Transform

ImageSize = int | Sequence[int]
Rng = np.random.Generator

_LUMA = np.array([0.299, 0.587, 0.114])
# ImageNet's mean colour, which pretrained networks see as zero.
GREY = (124, 116, 104)


def _pair(size: ImageSize) -> tuple[int, int]:
    return (size[0], size[1]) if isinstance(size, Sequence) else (size, size)


def resize(sample: Sample, height: int, width: int) -> Sample:
    old_height, old_width, channels = sample.image.shape
    if (height, width) == (old_height, old_width):
        return sample
    cv2, mask, boxes = opencv(), sample.mask, sample.boxes
    # Plain bilinear sampling skips pixels once it shrinks by over half.
    method = cv2.INTER_AREA if 2 * height < old_height or 2 * width < old_width else cv2.INTER_LINEAR
    # OpenCV shrinks at most four bands at a time.
    parts = [sample.image] if channels <= 4 else np.split(sample.image, range(4, channels, 4), -1)
    parts = [cv2.resize(part, (width, height), interpolation=method) for part in parts]
    parts = [part.reshape(height, width, -1) for part in parts]
    image = parts[0] if channels <= 4 else np.concatenate(parts, -1)
    if mask is not None:
        rows = (2 * np.arange(height) + 1) * old_height // (2 * height)
        mask = mask.take(rows, 0).take((2 * np.arange(width) + 1) * old_width // (2 * width), 1)
    if boxes is not None:
        boxes = boxes * ([width / old_width, height / old_height] * 2)
    return sample._replace(image=image, mask=mask, boxes=boxes)


def crop(
    sample: Sample, top: int, left: int, height: int, width: int, ignore_index: int = 255, visible: float = 0.0
) -> Sample:
    """Cuts out a window, which is grey with an ignored mask where it leaves the image.

    A box is kept only if the share `visible` of its area is inside.
    """
    old_height, old_width, channels = sample.image.shape
    rows = slice(max(top, 0), min(top + height, old_height))
    columns = slice(max(left, 0), min(left + width, old_width))

    def window(array: np.ndarray, fill: int | Sequence[int]) -> np.ndarray:
        inside = array[rows, columns]
        if inside.shape[:2] == (height, width):
            return inside
        dtype = np.result_type(array.dtype, np.min_scalar_type(np.max(fill)))
        canvas = np.full((height, width, *array.shape[2:]), fill, dtype)
        canvas[rows.start - top : rows.stop - top, columns.start - left : columns.stop - left] = inside
        return canvas

    mask = None if sample.mask is None else window(sample.mask, ignore_index)
    fill = GREY if channels == 3 and not sample.is_standardised else 0
    sample = sample._replace(image=window(sample.image, fill), mask=mask)
    if sample.boxes is None:
        return sample
    boxes = np.clip(sample.boxes - [left, top] * 2, 0, [width, height] * 2)
    before, after = (np.prod(corners[:, 2:] - corners[:, :2], 1) for corners in (sample.boxes, boxes))
    kept = (boxes[:, 2:] > boxes[:, :2]).all(1) & (after >= visible * before)
    labels = None if sample.box_labels is None else sample.box_labels[kept]
    return sample._replace(boxes=boxes[kept], box_labels=labels)


class Compose:
    """Applies several transforms, one after the other.

    Args:
        *transforms: The transforms, in the order in which they are applied.

    Examples:
        >>> transform = transforms.Compose(transforms.ResizeShorterSide(16), transforms.RandomCrop(12))
        >>> sample = data.Sample(np.zeros((40, 60, 3), np.uint8), mask=np.zeros((40, 60), np.uint8))
        >>> changed = transform(sample, np.random.default_rng(0))
        >>> changed.image.shape, changed.mask.shape
        ((12, 12, 3), (12, 12))
    """

    def __init__(self, *transforms: Transform) -> None:
        self.transforms = transforms

    def __call__(self, sample: Sample, rng: Rng) -> Sample:
        for transform in self.transforms:
            sample = transform(sample, rng)
        return sample


@dataclass(frozen=True)
class Resize:
    """Resizes an image to a fixed size, whatever its proportions. A mask takes the label of the nearest pixel.

    Args:
        size: The new height and width.
    """

    size: ImageSize

    def __call__(self, sample: Sample, rng: Rng) -> Sample:
        return resize(sample, *_pair(self.size))


def _scaled(sample: Sample, factor: float) -> Sample:
    return resize(sample, *(max(1, round(side * factor)) for side in sample.image.shape[:2]))


@dataclass(frozen=True)
class ResizeShorterSide:
    """Resizes an image so that its shorter side has a given length, and keeps its proportions.

    Args:
        size: The new length of the shorter side, in pixels.
    """

    size: int

    def __call__(self, sample: Sample, rng: Rng) -> Sample:
        return _scaled(sample, self.size / min(sample.image.shape[:2]))


@dataclass(frozen=True)
class LimitAspect:
    """Cuts both ends off an image that is very long, which would fill the memory once its shorter side is enlarged."""

    ratio: int = 64

    def __call__(self, sample: Sample, rng: Rng) -> Sample:
        longest = self.ratio * min(sides := sample.image.shape[:2])
        size = [min(side, longest) for side in sides]
        return sample if max(sides) <= longest else CenterCrop(size)(sample, rng)


@dataclass(frozen=True)
class FitInside:
    """Resizes an image to the largest size that fits inside a frame.

    Args:
        size: The frame's height and width.
        stretch: Whether the image fills the frame, in place of keeping its proportions.
        scale: The lowest and the highest of a random factor on the fitted size. Above 1, the image outgrows the
            frame.
    """

    size: ImageSize
    stretch: bool = False
    scale: tuple[float, float] = (1.0, 1.0)

    def filled(self, old: Sequence[int], factor: float = 1.0) -> list[int]:
        """Returns the height and width that an image of the size `old` gets, at the given `factor` of `scale`."""
        ratios = np.divide(_pair(self.size), old)
        sides = (ratios if self.stretch else ratios.min()) * factor * np.array(old)
        return [max(1, round(side)) for side in sides]

    def __call__(self, sample: Sample, rng: Rng) -> Sample:
        return resize(sample, *self.filled(sample.image.shape[:2], rng.uniform(*self.scale)))


@dataclass(frozen=True)
class RandomScale:
    """Resizes an image by a random factor, and keeps its proportions.

    Args:
        low: The lowest factor.
        high: The highest factor.
    """

    low: float
    high: float

    def __call__(self, sample: Sample, rng: Rng) -> Sample:
        return _scaled(sample, rng.uniform(self.low, self.high))


@dataclass(frozen=True)
class CenterCrop:
    """Cuts out the centre of an image. An image that is too small is padded.

    Args:
        size: The crop's height and width.
        ignore_index: The label that the mask is padded with.
    """

    size: ImageSize
    ignore_index: int = 255

    def __call__(self, sample: Sample, rng: Rng) -> Sample:
        top, left = (np.subtract(sample.image.shape[:2], _pair(self.size)) // 2).tolist()
        return crop(sample, top, left, *_pair(self.size), self.ignore_index)


@dataclass(frozen=True)
class RandomCrop:
    """Cuts out a window at a random position. An image that is too small is padded.

    Args:
        size: The crop's height and width.
        foreground: The probability that the crop is placed on an object. One of the sample's classes is then
            drawn evenly, which favours the small ones, and the crop holds a pixel of that class or the centre
            of one of its boxes.
        background: The label of a class in the mask that `foreground` never draws.
        ignore_index: The label that the mask is padded with. `foreground` never draws it either.
        visible: The share of a box's area that must be inside the crop for the box to be kept.
    """

    size: ImageSize
    foreground: float = 0.0
    background: int | None = None
    ignore_index: int = 255
    visible: float = 0.0

    def __call__(self, sample: Sample, rng: Rng) -> Sample:
        skipped = self.background, self.ignore_index
        top, left = random_corner(sample, _pair(self.size), rng, self.foreground, skipped)
        return crop(sample, top, left, *_pair(self.size), self.ignore_index, self.visible)


def random_corner(
    sample: Sample, size: Sequence[int], rng: Rng, foreground: float, skipped: Sequence[int | None]
) -> list[int]:
    """Where a crop of any number of axes starts. It is negative where the image is the smaller."""
    spare = np.subtract(sample.image.shape[:-1], size)
    low, high = np.minimum(spare, 0), np.maximum(spare, 0)
    is_biased = (sample.mask is not None or sample.boxes is not None) and rng.random() < foreground
    if is_biased and (point := _foreground_point(sample, rng, skipped)) is not None:
        low, high = np.maximum(low, point - size + 1), np.minimum(high, point)
    return rng.integers(low, high, endpoint=True).tolist()


def _foreground_point(sample: Sample, rng: Rng, skipped: Sequence[int | None]) -> np.ndarray | None:
    if sample.mask is not None:
        present = np.flatnonzero(np.bincount(sample.mask.ravel()))
        if classes := [label for label in present if label not in skipped]:
            cell = rng.choice(np.flatnonzero(sample.mask == rng.choice(classes)))
            return np.array(np.unravel_index(cell, sample.mask.shape))
    elif sample.boxes is not None and sample.box_labels is not None and len(sample.boxes):
        box = rng.choice(sample.boxes[sample.box_labels == rng.choice(np.unique(sample.box_labels))])
        return ((box[:2] + box[2:]) // 2)[::-1].astype(int).clip(0, np.subtract(sample.image.shape[:2], 1))
    return None


@dataclass(frozen=True)
class RandomResizedCrop:
    """Cuts out a random part of an image, whose sides have a ratio between 3:4 and 4:3, and resizes it.

    Args:
        size: The height and width of the result.
        area: The smallest and the largest share of the image's area that the part covers.
    """

    size: ImageSize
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
    """Pads the bottom and the right of an image to a fixed size. An image that is larger is cut off there.

    Args:
        size: The height and width of the result.
        ignore_index: The label that the mask is padded with.
    """

    size: ImageSize
    ignore_index: int = 255

    def __call__(self, sample: Sample, rng: Rng) -> Sample:
        return crop(sample, 0, 0, *_pair(self.size), self.ignore_index)


@dataclass(frozen=True)
class PadToMultiple:
    """Pads the bottom and the right of an image until each side is a multiple of a given number.

    Args:
        multiple: The number that must divide both sides.
        ignore_index: The label that the mask is padded with.
    """

    multiple: int
    ignore_index: int = 255

    def __call__(self, sample: Sample, rng: Rng) -> Sample:
        height, width = (side + -side % self.multiple for side in sample.image.shape[:2])
        return crop(sample, 0, 0, height, width, self.ignore_index)


@dataclass(frozen=True)
class HorizontalFlip:
    """Mirrors an image from left to right, at random.

    Args:
        chance: The probability of a flip.
    """

    chance: float = 0.5

    def __call__(self, sample: Sample, rng: Rng) -> Sample:
        if rng.random() >= self.chance:
            return sample
        image, mask, boxes = sample.image, sample.mask, sample.boxes
        if boxes is not None:
            boxes = boxes[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [image.shape[1], 0] * 2
        image = opencv().flip(image, 1).reshape(image.shape) if image.shape[-1] <= 4 else image[:, ::-1]
        return sample._replace(image=image, mask=None if mask is None else mask[:, ::-1], boxes=boxes)


@dataclass(frozen=True)
class ColorJitter:
    """Changes the brightness, then the contrast, then the saturation of an RGB image by random factors.

    Args:
        brightness: The largest relative change of brightness. With 0.2, the factor lies between 0.8 and 1.2.
        contrast: The largest relative change of contrast.
        saturation: The largest relative change of saturation.
    """

    brightness: float = 0.0
    contrast: float = 0.0
    saturation: float = 0.0

    def __call__(self, sample: Sample, rng: Rng) -> Sample:
        amounts = np.array([self.brightness, self.contrast, self.saturation])
        if not amounts.any():
            return sample
        brightness, contrast, saturation = np.maximum(rng.uniform(1 - amounts, 1 + amounts), 0)
        if sample.is_standardised:
            # Bands are no colours, and their zero is their mean.
            return sample._replace(image=sample.image * np.float32(contrast) + np.float32(2 * (brightness - 1)))
        cv2 = opencv()
        # All three are affine in the colour, so one pass applies them.
        mixing = brightness * contrast * (saturation * np.eye(3) + (1 - saturation) * _LUMA)
        offset = brightness * (1 - contrast) * (_LUMA @ cv2.mean(sample.image)[:3])
        return sample._replace(image=cv2.transform(sample.image, np.column_stack([mixing, [offset] * 3])))
