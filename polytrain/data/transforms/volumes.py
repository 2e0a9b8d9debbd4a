"""Augmentation of volumes, whose images are floating-point and normalised already."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from polytrain.data.loading.windows import overlap_of
from polytrain.data.samples import Sample
from polytrain.data.transforms.images import Rng, random_corner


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
        from scipy.ndimage import affine_transform
        from scipy.spatial.transform import Rotation

        turn = Rotation.from_euler("xyz", rng.uniform(-self.rotate, self.rotate, 3), degrees=True).as_matrix()
        matrix, middle = turn * rng.uniform(1 - self.zoom, 1 + self.zoom), (np.array(self.size) - 1) / 2
        grid = {"matrix": matrix, "offset": corner + middle - matrix @ middle, "output_shape": tuple(self.size)}
        channels = [affine_transform(own, order=1, **grid) for own in np.moveaxis(sample.image, -1, 0)]
        return sample._replace(
            image=np.stack(channels, -1), mask=affine_transform(sample.mask, order=0, **grid)
        )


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
