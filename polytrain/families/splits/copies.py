"""Finds the samples of one split that are copies of samples in another."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import cast

import numpy as np

from polytrain.data import Videos, Volumes
from polytrain.data.datasets.base import ImageReader
from polytrain.data.io.images import is_deep, read_bands, read_image
from polytrain.data.io.libraries import library
from polytrain.data.listing import duplicates
from polytrain.data.loading.prefetch import prefetch
from polytrain.errors import PolytrainError
from polytrain.families.splits.pool import SamplePool

# More pictures than this that look alike are a fixed camera's, and only their identical pixels make them copies.
_MOST_ALIKE = 10
# Resizing and JPEG's rounding move no pixel of a small version by more.
_SIDE, _TOLERANCE = 64, 12


class CopyFinder:
    """A preview of each sample finds candidates, whose pixels then decide. Only polytrain's readers have previews."""

    def __init__(self, pool: SamplePool) -> None:
        self.pool, count, filled = pool, len(pool), list(filter(len, pool.datasets.values()))
        self._previews = self._alike = np.arange(count)
        self._are_images = all(hasattr(samples, "image_file") for samples in filled)
        if len(filled) > 1 and self._are_images:
            thumbnails = duplicates.thumbnails(count, self._file, pool.cache)
            self._previews = np.fromiter((hash(row.tobytes()) for row in thumbnails), np.int64, count)
            alike = duplicates.look_alikes(thumbnails)
            is_few = np.bincount(alike)[alike] <= min(_MOST_ALIKE, max(count // 4, 2))
            self._alike = np.where(is_few, alike, ~np.arange(count))
        elif len(filled) > 1 and all(hasattr(samples, "preview") for samples in filled):
            self._previews = np.fromiter(prefetch(self._preview, range(count), pool.workers), np.int64, count)

    def among(self, numbers: Sequence[int], others: Sequence[int]) -> dict[int, int]:
        """For each of `numbers` that has a copy among `others`, one such copy."""
        found: dict[int, int] = {}
        for ours, theirs in _sharing(self._previews, numbers, others):
            known = {self._pixels(number): number for number in theirs}
            found |= {at: known[key] for at in ours if (key := self._pixels(at)) and key in known}
        for ours, theirs in _sharing(self._alike, numbers, others):
            for at in set(ours) - found.keys():
                if originals := [other for other in theirs if _is_resaved(self._file(at), self._file(other))]:
                    found[at] = originals[0]
        return dict(sorted(found.items()))

    def _file(self, number: int) -> Path:
        samples, index = self.pool.locate(number)
        return cast(ImageReader, samples).image_file(index)

    def _preview(self, number: int) -> int:
        samples, index = self.pool.locate(number)
        with suppress(PolytrainError):  # reported when it is read as a sample
            return hash(cast(Videos | Volumes, samples).preview(index))
        return number

    def _pixels(self, number: int) -> tuple[tuple[int, ...], bytes] | None:
        samples, index = self.pool.locate(number)
        with suppress(PolytrainError):
            pixels = _stored(self._file(number)) if self._are_images else samples[index].image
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
    return read_bands(path) if is_deep(path) else read_image(path)


def _is_resaved(*paths: Path) -> bool:
    """Colours are compared coarsely, as JPEG keeps little of them."""

    def distance(mode: str, side: int) -> int:
        small = (picture.convert(mode).resize((side, side), pillow.Resampling.BILINEAR) for picture in pictures)
        return np.abs(np.subtract(*(np.asarray(picture, int) for picture in small))).max()

    pillow = library("PIL.Image")
    with suppress(PolytrainError):
        if not any(map(is_deep, paths)):
            pictures = [pillow.fromarray(read_image(path)) for path in paths]
            fine = min(_SIDE, max(min(*pictures[0].size, *pictures[1].size) // 2, 8))
            return max(distance("L", fine), distance("RGB", 4)) <= _TOLERANCE
    return False
