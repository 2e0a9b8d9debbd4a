"""Training images that are put together from windows of several (Bochkovskiy et al., 2020)."""

from dataclasses import dataclass

import numpy as np

from polytrain.data.samples import Sample, SampleSet
from polytrain.data.transforms import images


@dataclass(frozen=True)
class Mosaic:
    """With the probability `chance`, four windows of different samples meet at a random point. Else there is one.

    Each shows its image at the size that `fit` gives it, times a factor of its own.
    """

    samples: SampleSet
    size: tuple[int, int]
    fit: images.FitInside
    chance: float
    foreground: float
    visible: float
    max_boxes: int

    def __call__(self, sample: Sample, rng: np.random.Generator) -> Sample:
        if rng.random() >= self.chance:
            return self._window(sample, *self.size, rng)
        row, column = (min(max(round(side * rng.uniform(0.3, 0.7)), 1), side - 1) for side in self.size)
        frames = [
            (top, left, height, width)
            for top, height in ((0, row), (row, self.size[0] - row))
            for left, width in ((0, column), (column, self.size[1] - column))
        ]
        sources = [sample, *(self.samples[index] for index in rng.integers(len(self.samples), size=3).tolist())]
        image = np.zeros((*self.size, sample.image.shape[-1]), sample.image.dtype)
        boxes, labels = np.zeros((0, 4)), np.zeros(0, np.int64)
        for source, at in zip(sources, rng.permutation(4), strict=True):
            top, left, height, width = frames[at]
            part = self._window(source, height, width, rng)
            assert part.boxes is not None and part.box_labels is not None
            # A window whose boxes find no room stays empty, as its objects would be learnt as background.
            if len(boxes) + len(part.boxes) <= self.max_boxes:
                image[top : top + height, left : left + width] = part.image
                boxes = np.concatenate([boxes, part.boxes + [left, top] * 2])
                labels = np.concatenate([labels, part.box_labels])
        return sample._replace(image=image, boxes=boxes, box_labels=labels)

    def _window(self, sample: Sample, height: int, width: int, rng: np.random.Generator) -> Sample:
        old = sample.image.shape[:2]
        factors = np.divide(old, self.fit.filled(old, np.exp(rng.uniform(*np.log(self.fit.scale)))))
        rows, columns = np.maximum(np.round(factors * [height, width]), 1).astype(int).tolist()
        top, left = images.random_corner(sample, (rows, columns), rng, self.foreground, ())
        return images.resize(images.crop(sample, top, left, rows, columns, visible=self.visible), height, width)
