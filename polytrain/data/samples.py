"""Samples whose image, mask and boxes stay together, and the data set that feeds them to a Trainer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from polytrain.tree import Tree


class Sample(NamedTuple):
    image: np.ndarray
    """uint8, (height, width, channels). A video has its frames first, and a volume is three axes of float32."""
    label: Any = None
    """A class, or an array of the classes in the image."""
    mask: np.ndarray | None = None
    """Class indices, (height, width)."""
    boxes: np.ndarray | None = None
    """(n, 4): left, top, right and bottom, in pixels."""
    box_labels: np.ndarray | None = None
    origin: tuple[int, ...] | None = None
    """The sample's number, and its height and width before any transform, where a metric needs them."""


Transform = Callable[[Sample, np.random.Generator], Sample]


class Samples(list[Sample]):
    """Samples in memory, with the names of their classes."""

    def __init__(self, samples: Sequence[Sample], classes: Sequence[str]) -> None:
        super().__init__(samples)
        self.classes = list(classes)


def mask_or_label(sample: Sample) -> Tree:
    return sample.label if sample.mask is None else sample.mask


@dataclass
class Transformed:
    """A data set of `(image, targets)`, made from one of `Sample`s.

    With `weights`, a shuffled epoch draws samples with those chances, and with replacement.
    """

    samples: Any
    transform: Transform | None = None
    targets: Callable[[Sample], Tree] = mask_or_label
    weights: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[np.ndarray, Tree]:
        return self.sample(index, np.random.default_rng(index))

    def sample(self, index: int, rng: np.random.Generator) -> tuple[np.ndarray, Tree]:
        sample = self.samples[index] if self.transform is None else self.transform(self.samples[index], rng)
        return sample.image, self.targets(sample)

    def order(self, rng: np.random.Generator) -> np.ndarray:
        if self.weights is None:
            return rng.permutation(len(self))
        return rng.choice(len(self), len(self), p=self.weights / np.sum(self.weights))


def balanced_weights(counts: np.ndarray) -> np.ndarray:
    """Chances that give each class an equal share, spread over the samples that hold it.

    `counts` has a row for each sample and a column for each class.
    """
    holds = counts > 0
    return (holds / np.maximum(holds.sum(0), 1)).sum(1)
