"""Cuts clips from a video's frames."""

from dataclasses import dataclass

import numpy as np

from polytrain.data.samples import Sample, Transform
from polytrain.data.transforms.images import resize


@dataclass(frozen=True)
class _Clips:
    frames: int
    interval: int
    size: int

    def _cut(self, video: np.ndarray, at: float, top: int, left: int, side: int) -> np.ndarray:
        """`at` runs from 0 to 1 over the video. One that is too short loops."""
        start = round(at * max(len(video) - (self.frames - 1) * self.interval - 1, 0))
        numbers = (start + self.interval * np.arange(self.frames)) % len(video)
        frames = np.asarray(video)[numbers, top : top + side, left : left + side]
        return np.stack([resize(Sample(frame), self.size, self.size).image for frame in frames])


@dataclass(frozen=True)
class RandomClip(_Clips):
    """A square whose side is a share within `scale` of the shorter side. `augment` treats all frames alike."""

    scale: tuple[float, float] = (1.0, 1.0)
    augment: Transform | None = None

    def __call__(self, sample: Sample, rng: np.random.Generator) -> Sample:
        sides = np.array(sample.image.shape[1:3])
        side = max(1, round(sides.min() * min(rng.uniform(*self.scale), 1)))
        top, left = rng.integers(sides - side, endpoint=True).tolist()
        clip = self._cut(sample.image, rng.random(), top, left, side)
        if self.augment is not None:
            clip = self.augment(Sample(clip.reshape(-1, self.size, 3)), rng).image.reshape(clip.shape)
        return sample._replace(image=clip)


@dataclass(frozen=True)
class EvenClips(_Clips):
    """`count` clips from the centre, evenly spread in time, on a new first axis."""

    count: int = 1
    scale: float = 1.0

    def __call__(self, sample: Sample, rng: np.random.Generator) -> Sample:
        height, width = sample.image.shape[1:3]
        side = max(1, round(min(height, width) * min(self.scale, 1)))
        times = np.linspace(0, 1, self.count) if self.count > 1 else [0.5]
        clips = [self._cut(sample.image, at, (height - side) // 2, (width - side) // 2, side) for at in times]
        return sample._replace(image=np.stack(clips))
