"""Augmentation of volumes, whose images are floating-point and normalised already."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from polytrain.data.samples import Sample
from polytrain.data.transforms import Rng, random_corner
from polytrain.data.windows import overlap_of


@dataclass(frozen=True)
class RandomBlock:
    """A crop that may be shifted up to `shift` voxels further, out of the volume too, where it is 0 and background.

    With the chance `warp`, it is turned by up to `rotate` degrees about each axis and zoomed by up to `zoom`.
    """

    size: Sequence[int]
    foreground: float = 0.0
    shift: int = 0
    warp: float = 0.0
    rotate: float = 0.0
    zoom: float = 0.0

    def __call__(self, sample: Sample, rng: Rng) -> Sample:
        assert sample.mask is not None
        corner = random_corner(sample, self.size, rng, self.foreground, [0])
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
    chances: Sequence[float]
    """One for each axis."""

    def __call__(self, sample: Sample, rng: Rng) -> Sample:
        axes = tuple(np.flatnonzero(rng.random(len(self.chances)) < self.chances).tolist())
        return sample._replace(image=np.flip(sample.image, axes), mask=np.flip(np.asarray(sample.mask), axes))


@dataclass(frozen=True)
class IntensityJitter:
    """Bends each channel between its extremes by a power within a factor 1 + `gamma` of 1, scales it by up to
    `contrast` and adds up to `brightness`.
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
