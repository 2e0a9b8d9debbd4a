"""Normalises volumes, and then augments them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from polytrain.data.io.libraries import library
from polytrain.data.loading.windows import overlap_of
from polytrain.data.samples import Sample
from polytrain.data.transforms.images import Rng, random_corner
from polytrain.errors import PolytrainError


@dataclass(frozen=True)
class Preparation:
    """What is done to a volume once. Each channel is standardised, or with `window` that range becomes -1 to 1."""

    window: tuple[float, float] | None = None
    spacing: Sequence[float] | None = None
    binary: bool = False
    remap: Mapping[int, int] = field(default_factory=dict)
    ignored: int | None = None
    """A label that `binary` leaves as it is."""

    def __call__(self, image: np.ndarray, mask: np.ndarray | None, spacing: np.ndarray | None) -> Sample:
        if self.window is None:
            middle, spread = image.mean((0, 1, 2), np.float64), image.std((0, 1, 2), np.float64)
        else:
            image, middle, spread = image.clip(*self.window), np.mean(self.window), np.ptp(self.window) / 2
        image = (image - np.float32(middle)) / np.where(spread > 0, spread, 1).astype(np.float32)
        if self.binary and mask is not None:
            mask = np.where(mask == self.ignored, mask, mask > 0).astype(np.uint8)
        if self.spacing is not None:
            if spacing is None:
                raise PolytrainError(
                    "TFRecords hold no voxel spacing to resample from. Use NIfTI files, or set "
                    "data.spacing=null if the records already have that spacing."
                )
            sides = np.maximum(1, np.round(image.shape[:3] * spacing / self.spacing)).astype(int)
            image = resampled(image, sides)
            mask = None if mask is None else resampled(mask[..., None], sides, order=0)[..., 0]
        return Sample(image, mask=mask)


def resampled(voxels: np.ndarray, sides: Sequence[int], order: int = 1) -> np.ndarray:
    if tuple(sides) == voxels.shape[:3]:
        return voxels
    zoom = partial(library("scipy.ndimage").zoom, order=order, mode="nearest", grid_mode=True)
    factors = np.divide(sides, voxels.shape[:3])
    return np.stack([zoom(channel, factors) for channel in np.moveaxis(voxels, -1, 0)], -1)


@dataclass(frozen=True)
class RandomBlock:
    """Cuts a block out of a volume at random. Outside the volume, the block is 0 and its mask is background.

    Args:
        size: The block's three sides.
        foreground: The probability that the block is placed on a foreground class, which is drawn evenly.
        shift: The most voxels by which the block is shifted further along each axis, out of the volume too.
        warp: The probability that the block is rotated and zoomed.
        rotate: The largest rotation about each axis, in degrees.
        zoom: The largest relative zoom.
    """

    size: Sequence[int]
    foreground: float = 0.0
    shift: int = 0
    warp: float = 0.0
    rotate: float = 0.0
    zoom: float = 0.0

    def __call__(self, sample: Sample, rng: Rng) -> Sample:
        assert sample.mask is not None
        corner = random_corner(sample, self.size, rng, self.foreground, [0, 255])
        corner += rng.integers(-self.shift, self.shift, 3, endpoint=True)
        cut = self._warped if rng.random() < self.warp else self._straight
        return cut(sample, np.asarray(corner), rng)

    def _straight(self, sample: Sample, corner: np.ndarray, rng: Rng) -> Sample:
        whole, part = overlap_of(corner.tolist(), self.size, sample.image.shape[:3])

        def cut(voxels: np.ndarray) -> np.ndarray:
            block = np.zeros((*self.size, *voxels.shape[3:]), voxels.dtype)
            block[*part] = voxels[*whole]
            return block

        return sample._replace(image=cut(sample.image), mask=cut(np.asarray(sample.mask)))

    def _warped(self, sample: Sample, corner: np.ndarray, rng: Rng) -> Sample:
        affine_transform = library("scipy.ndimage").affine_transform
        angles = rng.uniform(-self.rotate, self.rotate, 3)
        turn = library("scipy.spatial.transform").Rotation.from_euler("xyz", angles, degrees=True).as_matrix()
        matrix, middle = turn * rng.uniform(1 - self.zoom, 1 + self.zoom), (np.array(self.size) - 1) / 2
        grid = {"matrix": matrix, "offset": corner + middle - matrix @ middle, "output_shape": tuple(self.size)}
        channels = [affine_transform(channel, order=1, **grid) for channel in np.moveaxis(sample.image, -1, 0)]
        mask = affine_transform(sample.mask, order=0, **grid)
        return sample._replace(image=np.stack(channels, -1), mask=mask)


@dataclass(frozen=True)
class RandomFlips:
    """Mirrors a volume along each of its axes, at random."""

    chances: Sequence[float]
    """The probability of a flip along each axis."""

    def __call__(self, sample: Sample, rng: Rng) -> Sample:
        axes = tuple(np.flatnonzero(rng.random(len(self.chances)) < self.chances).tolist())
        return sample._replace(image=np.flip(sample.image, axes), mask=np.flip(np.asarray(sample.mask), axes))


@dataclass(frozen=True)
class IntensityJitter:
    """Changes the intensities of each channel by a random gamma correction, scale and offset.

    Args:
        brightness: The largest offset.
        contrast: The largest relative change of scale.
        gamma: The exponent of the gamma correction lies between `1 / (1 + gamma)` and `1 + gamma`.
    """

    brightness: float = 0.0
    contrast: float = 0.0
    gamma: float = 0.0

    def __call__(self, sample: Sample, rng: Rng) -> Sample:
        image = sample.image
        bend, scale, offset = rng.uniform(-1, 1, (3, image.shape[-1])).astype(image.dtype)
        if self.gamma:
            low = image.min((0, 1, 2))
            spread = np.maximum(image.max((0, 1, 2)) - low, 1e-6)
            image = ((image - low) / spread) ** (1 + self.gamma) ** bend * spread + low
        return sample._replace(image=image * (1 + self.contrast * scale) + self.brightness * offset)
