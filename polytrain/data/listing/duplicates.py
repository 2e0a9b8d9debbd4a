"""Finds the files that show the same thing, which a split must keep on one side."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np

from polytrain.data.io.cache import FileCache
from polytrain.data.io.documents import DataFile, by_numbers
from polytrain.data.io.images import IMAGE_SUFFIXES, thumbnail
from polytrain.data.io.libraries import library
from polytrain.data.listing.fingerprints import file_digest
from polytrain.data.listing.folders import are_identical
from polytrain.errors import PolytrainError

_SIDE, _CHUNK = 16, 256
# Thumbnails of a resized or recompressed copy correlate above this, and those of two photographs hardly ever do.
_CORRELATION = 0.995
# Such a pair shares all bits in at least one table 999 times in 1,000.
_TABLES, _BITS = 8, 16
_STRETCHES = 10


def joined(
    groups: Sequence[str], strata: Sequence[Hashable], paths: Sequence[DataFile], cache: FileCache
) -> Sequence[str]:
    """`groups`, with those that hold identical or near-identical files under one name: the first of theirs."""
    digests: list[str | None] = [None] * len(paths)

    def digested(number: int) -> DataFile:
        digests[number] = file_digest(paths[number], cache)
        return paths[number]

    alike = look_alikes(thumbnails(len(paths), digested, cache))
    # A digest has seen only pieces of its file.
    if len(set(groups)) > 1 == len(set(digests)) and all(are_identical(paths[0], path) for path in paths):
        raise PolytrainError(
            f"All samples, such as {paths[0]}, are copies of one file, so none can be held out. Add others, or train "
            "without validation: data.val_share=0 eval.enabled=false."
        )
    pairs = [*_equal_pairs(digests), *_equal_pairs(_stretches(alike, strata, paths))]
    if not pairs:
        return groups
    components = _components([*pairs, *_equal_pairs(groups)], len(paths)).tolist()
    names: dict[int, str] = {}
    for component, group in zip(components, groups, strict=True):
        names[component] = min(group, names.get(component, group))
    # One blank slice in each patient joins them all. A run then leaves the copies out of training.
    return groups if len(names) == 1 else [names[component] for component in components]


def _stretches(alike: np.ndarray, strata: Sequence[Hashable], paths: Sequence[DataFile]) -> list[Hashable]:
    """`alike`, but a fixed camera's pictures, which cannot all stay on one side, are cut into runs of neighbours."""
    keys: list[Hashable] = alike.tolist()
    sizes, crowds = Counter(strata), defaultdict(list)
    most = max(10, len(paths) // 10) if alike.any() else 1
    for number in np.flatnonzero(np.bincount(alike)[alike] > most).tolist():
        crowds[keys[number], strata[number]].append(number)
    too_many = {crowd for (crowd, stratum), numbers in crowds.items() if 2 * len(numbers) > sizes[stratum]}
    for (crowd, stratum), numbers in crowds.items():
        if crowd in too_many:
            numbers.sort(key=lambda number: by_numbers(paths[number]))
            for place, number in enumerate(numbers):
                keys[number] = crowd, stratum, place // math.ceil(len(numbers) / _STRETCHES)
    return keys


def thumbnails(count: int, path_of: Callable[[int], DataFile], cache: FileCache) -> np.ndarray:
    """A row for each file. That of a file which is no image is black."""
    rows = np.zeros((count, _SIDE**2), np.uint8)

    def read(number: int) -> None:
        if isinstance(path := path_of(number), Path) and path.name.lower().endswith(IMAGE_SUFFIXES):
            with suppress(PolytrainError):  # reported when it is read as a sample
                pixels = cache.get("thumbnail", path, lambda: thumbnail(path, _SIDE).tobytes())
                rows[number] = np.frombuffer(pixels, np.uint8)

    chunks = (range(start, min(start + _CHUNK, count)) for start in range(0, count, _CHUNK))
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        list(pool.map(lambda numbers: list(map(read, numbers)), chunks))
    cache.save()
    return rows


def look_alikes(thumbnails: np.ndarray) -> np.ndarray:
    """A number for each picture, which it shares with those that look nearly the same."""
    return _components(_similar_pairs(thumbnails), len(thumbnails))


def _equal_pairs(keys: Sequence[object]) -> list[tuple[int, int]]:
    firsts: dict[object, int] = {}
    found = ((firsts.setdefault(key, number), number) for number, key in enumerate(keys) if key is not None)
    return [pair for pair in found if pair[0] != pair[1]]


def _similar_pairs(thumbnails: np.ndarray) -> list[tuple[int, int]]:
    """By locality-sensitive hashing, so that not all pairs are compared."""

    def directions(numbers: np.ndarray) -> np.ndarray:
        centred = thumbnails[numbers] - thumbnails[numbers].mean(1, keepdims=True, dtype=np.float32)
        length = np.linalg.norm(centred, axis=1, keepdims=True)
        # A flat picture has no direction.
        return np.where(length > _SIDE, centred / np.maximum(length, 1), 0)

    planes = np.random.default_rng(0).normal(size=(_SIDE**2, _TABLES * _BITS)).astype(np.float32)
    blocks = np.array_split(np.arange(len(thumbnails)), len(thumbnails) // 2**14 + 1)
    codes = np.concatenate([np.packbits(directions(part) @ planes > 0, 1).view(np.uint16) for part in blocks])
    shaped, pairs = np.flatnonzero(codes.any(1)), set()
    for table in codes[shaped].T:
        order = np.argsort(table, kind="stable")
        for bucket in np.split(shaped[order], np.flatnonzero(np.diff(table[order])) + 1):
            every = directions(bucket) if len(bucket) > 1 else np.zeros((0, 1))
            for start in range(0, len(every), _CHUNK):
                # The first that is alike is enough to join them all.
                first = (every[start : start + _CHUNK] @ every[: start + _CHUNK].T > _CORRELATION).argmax(1)
                pairs |= set(zip(bucket[first].tolist(), bucket[start : start + _CHUNK].tolist(), strict=True))
        pairs = {pair for pair in pairs if pair[0] != pair[1]}
    return sorted(pairs)


def _components(pairs: Sequence[tuple[int, int]], count: int) -> np.ndarray:
    if not pairs:
        return np.arange(count)
    sparse = library("scipy.sparse")
    edges = sparse.coo_array((np.ones(len(pairs), bool), tuple(np.transpose(pairs))), (count, count))
    return library("scipy.sparse.csgraph").connected_components(edges, directed=False)[1]
