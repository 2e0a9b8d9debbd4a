"""Views of a recipe's data sets."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from polytrain.data.loading.prefetch import prefetch
from polytrain.data.samples import Sample, SampleSet
from polytrain.data.transforms.images import resize
from polytrain.errors import DamagedFile, listing, warn

T = TypeVar("T")


def name_of(samples: SampleSet, index: int) -> str:
    if known := getattr(samples, "names", None):
        return str(known[index])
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

    def __init__(
        self, samples: SampleSet, factor: Callable[[Sequence[int]], float | None], room: float
    ) -> None:
        self._samples, self._factor, self._room = samples, factor, room
        self._kept: dict[int, Sample] = {}

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> Sample:
        if index in self._kept:
            return self._kept[index]
        sample = self._samples[index]
        if (factor := self._factor(size := sample.image.shape[:2]) or 1) < 1:
            sample = resize(sample, *(max(1, round(side * factor)) for side in size))
        if (taken := sample.image.nbytes + (0 if sample.mask is None else sample.mask.nbytes)) <= self._room:
            self._kept[index], self._room = sample, self._room - taken
        return sample


@dataclass
class Truth(Generic[T]):
    """`read(samples, index)` by a sample's number. A split is opened when first asked for, as prediction has none."""

    split: Callable[[str], View]
    read: Callable[[View, int], T]

    def __getitem__(self, number: int) -> T:
        return self.read(self.split("train"), ~number) if number < 0 else self.read(self.split("val"), number)


def undamaged(samples: SampleSet, split: str, workers: int) -> list[int]:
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


class Tile(NamedTuple):
    outer: tuple[slice, slice]
    """What the network sees."""
    inner: tuple[slice, slice]
    """The part of the image that this tile answers for."""

    @property
    def within(self) -> tuple[slice, ...]:
        """Where `inner` lies in `outer`."""
        pairs = zip(self.inner, self.outer, strict=True)
        return tuple(slice(inner.start - outer.start, inner.stop - outer.start) for inner, outer in pairs)


def tiles(size: Sequence[int], side: int | None, margin: int = 0) -> Iterator[Tile]:
    """The inner parts cover the image once. One that has no more pixels than a tile stays whole, unless it is very long."""
    if side is None or (size[0] * size[1] <= side**2 and max(size) <= 4 * side):
        side, margin = max(size), 0

    def along(length: int) -> Iterator[tuple[slice, slice]]:
        step = length if length <= side else side - 2 * margin
        for start in range(0, length, step):
            first = max(min(start - margin, length - side), 0) if margin else start
            yield slice(first, min(first + side, length)), slice(start, min(start + step, length))

    return (Tile((rows[0], columns[0]), (rows[1], columns[1])) for rows, columns in product(*map(along, size)))


class Tiled:
    """Samples with masks, of which the large ones come as several. Each pixel is still scored once."""

    def __init__(self, samples: View, side: int) -> None:
        self._samples, self._last = samples, (-1, Sample(np.zeros(0)))
        self._tiles = [(at, tile) for at in range(len(samples)) for tile in tiles(samples.image_size(at), side)]

    def __len__(self) -> int:
        return len(self._tiles)

    def __getitem__(self, index: int) -> Sample:
        at, tile = self._tiles[index]
        if (last := self._last)[0] != at:
            self._last = last = at, self._samples[at]
        sample = last[1]
        return sample._replace(image=sample.image[tile.inner], mask=np.asarray(sample.mask)[tile.inner])

    def names(self) -> list[str]:
        names = self._samples.names()
        return [names[at] for at, _ in self._tiles]
