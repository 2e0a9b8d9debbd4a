"""The samples of several splits, numbered in one row, with their names and digests."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import TypeGuard

import numpy as np

from polytrain.data import Volumes
from polytrain.data.datasets.base import FileReader
from polytrain.data.io.cache import FileCache
from polytrain.data.listing.folders import base_folders, name_within
from polytrain.data.listing.splits import source_of
from polytrain.data.loading.prefetch import prefetch
from polytrain.data.samples import SampleSet
from polytrain.families.common.config import DataKeys
from polytrain.families.common.samples import Picked, name_of
from polytrain.families.splits.split_record import SplitEntry

_CHUNK = 256


def is_reader(samples: object) -> TypeGuard[FileReader | Volumes]:
    """Whether it is one of polytrain's readers, or a view of one. A recipe's `dataset` may give any sequence."""
    return hasattr(samples, "fingerprint")


def is_split_made(samples: object) -> bool:
    return getattr(samples, "is_split_made", False)


def can_be_recorded(samples: object) -> bool:
    return is_reader(samples) or is_split_made(samples)


class SamplePool:
    """Yields a `SplitEntry` for each sample. They are not kept, as a million of them would take half a gigabyte."""

    def __init__(
        self, datasets: Mapping[str, SampleSet], data: DataKeys, workers: int, cache: FileCache
    ) -> None:
        self.datasets, self.workers, self.cache = datasets, workers, cache
        self._folders = base_folders(data.folders())
        self._starts, self._readers = [0, *accumulate(map(len, datasets.values()))], list(datasets.values())
        self.sides = dict(zip(datasets, map(range, self._starts, self._starts[1:]), strict=True))
        self._groups: dict[int, str] = {}

    def __len__(self) -> int:
        return self._starts[-1]

    def locate(self, number: int) -> tuple[SampleSet, int]:
        """The data set of a sample, and its index there."""
        at = bisect_right(self._starts, number) - 1
        return self._readers[at], number - self._starts[at]

    def name(self, number: int) -> str:
        return name_of(*self.locate(number))

    def pick(self, side: str, numbers: Sequence[int], names: Sequence[str] | None = None) -> SampleSet:
        """These samples as one data set, which is that of `side` if they are all of it."""
        if len(numbers) == len(self.sides[side]) and all(map(int.__eq__, numbers, self.sides[side])):
            return self.datasets[side]
        picks = list(map(self.locate, numbers))
        return Picked(picks, names or list(map(self.name, numbers)), (picks or [self.locate(0)])[0][0])

    @cached_property
    def _digests(self) -> np.ndarray:
        """Each sample's content and label."""

        def read(number: int) -> list[bytes]:
            samples, index = self.locate(number)
            content, label, group = samples.fingerprint(index) if is_reader(samples) else (None, None, None)
            if group:
                self._groups[number] = group
            return [(content or "").encode(), (label or "").encode()]

        chunks = [range(start, min(start + _CHUNK, len(self))) for start in range(0, len(self), _CHUNK)]
        parts = list(prefetch(lambda numbers: np.array(list(map(read, numbers))), chunks, self.workers))
        self.cache.save()
        return np.concatenate([np.zeros((0, 2), "S1"), *parts])

    def __iter__(self) -> Iterator[SplitEntry]:
        for side, numbers in self.sides.items():
            for number in numbers:
                (content, label), name = self._digests[number], name_within(self.name(number), self._folders)
                group = self._groups.get(number) or source_of(name)
                yield SplitEntry(name, side, content.decode() or None, label.decode() or None, group)
