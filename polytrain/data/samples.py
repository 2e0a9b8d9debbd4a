"""Samples whose image, mask and boxes stay together, and the data set that feeds them to a Trainer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from polytrain.utils.tree import Tree


class Sample(NamedTuple):
    """An image with whatever is known about it. Transforms keep the image, the mask and the boxes aligned."""

    image: np.ndarray
    """The pixels in uint8, of the shape (height, width, channels). A video has an axis of frames before these.
    A volume has three axes before its channels, and is float32.
    """
    label: Any = None
    """The index of the image's class, or an array of the indices of all classes in it."""
    mask: np.ndarray | None = None
    """The class index of each pixel, in the shape of the image without its channels."""
    boxes: np.ndarray | None = None
    """A row for each box, which holds its left, top, right and bottom in pixels."""
    box_labels: np.ndarray | None = None
    """The class index of each box."""
    origin: tuple[int, ...] | None = None
    """The sample's number, and its height and width before any transform. Recipes set it for metrics that need
    them.
    """
    is_standardised: bool = False
    """Whether `image` holds bands in float32, each with a mean of 0 over the data, in place of RGB."""


Transform = Callable[[Sample, np.random.Generator], Sample]


class SampleSet(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Sample: ...


class Samples(list[Sample]):
    """Samples in memory, with the names of their classes."""

    def __init__(self, samples: Sequence[Sample], classes: Sequence[str]) -> None:
        super().__init__(samples)
        self.classes = list(classes)


def mask_or_label(sample: Sample) -> Tree:
    return sample.label if sample.mask is None else sample.mask


@dataclass
class Transformed:
    """Turns a sequence of `Sample`s into a data set of `(image, targets)` that a Trainer takes.

    Args:
        samples: One of the readers in `polytrain.data`, or any other sequence of `Sample`s.
        transform: A function of a sample and a NumPy generator that returns the changed sample, such as those
            in `data.transforms`.
        targets: A function that takes the targets from a transformed sample. By default they are its mask if it
            has one, and else its label.
        weights: A weight for each sample. A shuffled epoch then draws samples in proportion to them, with
            replacement.
        epoch_length: The number of samples in an epoch, if that differs from the number of `samples`. Some are
            then left out, or drawn again.

    Examples:
        >>> samples = [data.Sample(np.zeros((20, 30, 3), np.uint8), label=1)]
        >>> image, label = data.Transformed(samples, transforms.Resize(8))[0]
        >>> image.shape, label
        ((8, 8, 3), 1)
    """

    samples: SampleSet
    transform: Transform | None = None
    targets: Callable[[Sample], Tree] = mask_or_label
    weights: np.ndarray | None = None
    epoch_length: int | None = None

    def __len__(self) -> int:
        return self.epoch_length or len(self.samples)

    def __getitem__(self, index: int) -> tuple[np.ndarray, Tree]:
        return self.sample(index, np.random.default_rng(index))

    def sample(self, index: int, rng: np.random.Generator) -> tuple[np.ndarray, Tree]:
        """Returns the image and the targets of the sample at `index`, augmented with the generator `rng`."""
        sample = self.samples[index % len(self.samples) if self.epoch_length else index]
        if self.transform is not None:
            sample = self.transform(sample, rng)
        return sample.image, self.targets(sample)

    def order(self, rng: np.random.Generator) -> np.ndarray:
        """Returns the indices of one shuffled epoch, drawn with the generator `rng`."""
        if self.weights is None:
            return np.resize(rng.permutation(len(self.samples)), len(self))
        return rng.choice(len(self.samples), len(self), p=self.weights / np.sum(self.weights))
