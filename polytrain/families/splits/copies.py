"""Finds the samples of one split that are copies of samples in another."""

import hashlib
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from polytrain.data.io import files
from polytrain.data.listing import duplicates
from polytrain.data.loading.prefetch import prefetch
from polytrain.errors import PolytrainError

# More pictures than this that look alike are a fixed camera's, and only their identical pixels make them copies.
_MOST_ALIKE = 10
# Resizing and JPEG's rounding move no pixel of a small version by more.
_SIDE, _TOLERANCE = 64, 12


class CopyFinder:
    """Numbers the samples of polytrain's readers in a row. A glance at each finds candidates, whose pixels then decide."""

    def __init__(self, readers: Sequence[Any], workers: int) -> None:
        self._readers, self._starts = readers, [0, *accumulate(map(len, readers))]
        count, filled = self._starts[-1], [reader for reader in readers if len(reader)]
        self._glances = self._alike = np.arange(count)
        if len(filled) < 2:
            return
        self._are_images = all(hasattr(reader, "image_file") for reader in filled)
        if self._are_images:
            thumbnails = duplicates.thumbnails(count, self._file)
            self._glances = np.fromiter((hash(row.tobytes()) for row in thumbnails), np.int64, count)
            alike = duplicates.look_alikes(thumbnails)
            is_few = np.bincount(alike)[alike] <= min(_MOST_ALIKE, max(count // 4, 2))
            self._alike = np.where(is_few, alike, ~np.arange(count))
        elif all(hasattr(reader, "_glance") for reader in filled):
            self._glances = np.fromiter(prefetch(self._glance, range(count), workers), np.int64, count)

    def locate(self, number: int) -> tuple[Any, int]:
        """The reader of a sample, and its index there."""
        at = bisect_right(self._starts, number) - 1
        return self._readers[at], number - self._starts[at]

    def among(self, numbers: Sequence[int], others: Sequence[int]) -> dict[int, int]:
        """For each of `numbers` that has a copy among `others`, one such copy."""
        found: dict[int, int] = {}
        for ours, theirs in _sharing(self._glances, numbers, others):
            known = {self._pixels(number): number for number in theirs}
            found |= {at: known[key] for at in ours if (key := self._pixels(at)) and key in known}
        for ours, theirs in _sharing(self._alike, numbers, others):
            for at in set(ours) - found.keys():
                if originals := [other for other in theirs if _is_resaved(self._file(at), self._file(other))]:
                    found[at] = originals[0]
        return dict(sorted(found.items()))

    def _file(self, number: int) -> Path:
        reader, index = self.locate(number)
        return reader.image_file(index)

    def _glance(self, number: int) -> int:
        reader, index = self.locate(number)
        with suppress(PolytrainError):  # reported when it is read as a sample
            return hash(reader._glance(index))
        return number

    def _pixels(self, number: int) -> tuple[tuple[int, ...], bytes] | None:
        reader, index = self.locate(number)
        with suppress(PolytrainError):
            pixels = _stored(self._file(number)) if self._are_images else reader[index].image
            return pixels.shape, hashlib.sha256(np.ascontiguousarray(pixels).data).digest()
        return None


def _sharing(keys: np.ndarray, a: Sequence[int], b: Sequence[int]) -> list[tuple[list[int], list[int]]]:
    """For each key that both have, the numbers of `a` and of `b` with that key."""
    sides = [np.asarray(numbers, np.int64) for numbers in (a, b)]
    shared = np.intersect1d(keys[sides[0]], keys[sides[1]])
    groups: dict[int, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for side, numbers in enumerate(sides):
        for number in numbers[np.isin(keys[numbers], shared)].tolist():
            groups[keys[number]][side].append(number)
    return list(groups.values())


def _stored(path: Path) -> np.ndarray:
    return files.read_bands(path) if files.is_deep(path) else files.read_image(path)


def _is_resaved(a: Path, b: Path) -> bool:
    """Colours are compared coarsely, as JPEG keeps little of them."""
    from PIL import Image

    with suppress(PolytrainError):
        if files.is_deep(a) or files.is_deep(b):
            return False
        pictures = [Image.fromarray(files.read_image(path)) for path in (a, b)]
        fine = min(_SIDE, max(min(*pictures[0].size, *pictures[1].size) // 2, 8))

        def distance(mode: str, side: int) -> int:
            small = (
                picture.convert(mode).resize((side, side), Image.Resampling.BILINEAR) for picture in pictures
            )
            return np.abs(np.subtract(*(np.asarray(picture, int) for picture in small))).max()

        return max(distance("L", fine), distance("RGB", 4)) <= _TOLERANCE
    return False
