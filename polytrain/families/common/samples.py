"""Views of a recipe's data sets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from polytrain.data.loading.prefetch import prefetch
from polytrain.data.samples import Sample
from polytrain.data.transforms.images import resize
from polytrain.errors import DamagedFile, listing, warn


def name_of(samples: Any, index: int) -> str:
    if known := getattr(samples, "names", None):
        return str(known[index])
    # Some readers make their list of paths anew each time.
    if hasattr(samples, "image_file"):
        return str(samples.image_file(index))
    return str(paths[index]) if (paths := getattr(samples, "paths", None)) else f"sample {index}"


@dataclass
class View:
    """The samples at `indices`, each with its `origin`. Methods that take an index are passed on.

    Training samples are numbered down from -1, so that one metric can find the truth of both splits.
    """

    samples: Any
    indices: Sequence[int]
    is_training: bool
    is_standardised: bool = False

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Sample:
        sample = self.samples[self.indices[index]]
        origin = ~index if self.is_training else index, *sample.image.shape[:2]
        return sample._replace(origin=origin, is_standardised=self.is_standardised)

    def names(self) -> list[str]:
        return [name_of(self.samples, index) for index in self.indices]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "samples":
            raise AttributeError(name)
        found = getattr(self.samples, name)
        return (lambda index: found(self.indices[index])) if callable(found) else found


@dataclass
class Picked:
    """Samples of several data sets as one. Methods that take an index are passed on, and all else is `first`'s."""

    picks: Sequence[tuple[Any, int]]
    names: Sequence[str]
    first: Any

    def __len__(self) -> int:
        return len(self.picks)

    def __getitem__(self, index: int) -> Sample:
        samples, inner = self.picks[index]
        return samples[inner]

    def __getattr__(self, name: str) -> Any:
        if name in ("first", "picks") or name.startswith("__"):
            raise AttributeError(name)
        if not callable(found := getattr(self.first, name)):
            return found
        return lambda index: getattr(self.picks[index][0], name)(self.picks[index][1])


class Shrunk:
    """Samples that are shrunk by `factor(size)` where that is below 1. The first `room` bytes of them stay in memory."""

    def __init__(self, samples: Any, factor: Callable[[Sequence[int]], float], room: float) -> None:
        self._samples, self._factor, self._room = samples, factor, room
        self._kept: dict[int, Sample] = {}

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> Sample:
        if index in self._kept:
            return self._kept[index]
        sample = self._samples[index]
        if (factor := self._factor(size := sample.image.shape[:2])) < 1:
            sample = resize(sample, *(max(1, round(side * factor)) for side in size))
        if (taken := sum(own.nbytes for own in (sample.image, sample.mask) if own is not None)) <= self._room:
            self._kept[index], self._room = sample, self._room - taken
        return sample


@dataclass
class Truth:
    """`read(samples, index)` by a sample's number. A split is opened when first asked for, as prediction has none."""

    split: Callable[[str], View]
    read: Callable[[View, int], Any]

    def __getitem__(self, number: int) -> Any:
        return self.read(self.split("train"), ~number) if number < 0 else self.read(self.split("val"), number)


def undamaged(samples: Any, split: str, workers: int) -> list[int]:
    """Reads every sample, and warns of those that cannot be read."""

    def damage(index: int) -> str | None:
        try:
            samples[index]
        except DamagedFile as error:
            return error.file
        return None

    found = list(prefetch(damage, range(len(samples)), workers))
    if damaged := [file for file in found if file is not None]:
        warn(f"Damaged samples are skipped in the {split} split: {len(damaged)}, in {listing(damaged, 20)}.")
    return [index for index, file in enumerate(found) if file is None]
