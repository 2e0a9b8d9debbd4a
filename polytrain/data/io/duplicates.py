"""Finds the files that show the same thing, which a split must keep on one side."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from polytrain.data.io import files, index
from polytrain.data.io.fingerprints import file_digest
from polytrain.errors import PolytrainError, warn
from polytrain.storage.paths import AnyPath

_SIDE, _CHUNK = 16, 256
# Thumbnails of a resized or recompressed copy correlate above this, and those of two photographs hardly ever do.
_CORRELATION = 0.995
# Such a pair shares all bits in at least one table 999 times in 1,000.
_TABLES, _BITS = 8, 16


def joined(groups: Sequence[str], paths: Sequence[Path | AnyPath]) -> Sequence[str]:
    """`groups`, with those that hold identical or near-identical files under one name: the first of theirs."""

    def read(start: int) -> tuple[list[str | None], bytes]:
        own = paths[start : start + _CHUNK]
        return list(map(file_digest, own)), b"".join(map(_thumbnail, own))

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        parts = list(pool.map(read, range(0, len(paths), _CHUNK)))
    index.save()
    digests = [own for part, _ in parts for own in part]
    thumbnails = np.frombuffer(b"".join(part for _, part in parts), np.uint8).reshape(len(paths), _SIDE**2)
    alike = _components(_similar_pairs(thumbnails), len(paths))
    # A fixed camera makes all pictures alike, and nothing would be left to validate on.
    if (is_crowd := np.bincount(alike)[alike] > max(10, len(paths) // 10)).any():
        warn(
            f"{is_crowd.sum():,} pictures, such as {paths[int(is_crowd.argmax())]}, look nearly the same, which is too "
            "many to keep on one side of the split. If they are frames of a few videos, split the data yourself."
        )
    pairs = [
        *_equal_pairs(digests),
        *_equal_pairs([None if many else own for own, many in zip(alike.tolist(), is_crowd, strict=True)]),
    ]
    if not pairs:
        return groups
    components = _components([*pairs, *_equal_pairs(groups)], len(paths)).tolist()
    names: dict[int, str] = {}
    for component, group in zip(components, groups, strict=True):
        names[component] = min(group, names.get(component, group))
    if len(names) == 1 < len(set(groups)):
        warn(
            f"All samples, such as {paths[0]}, are copies of each other, so validation says nothing about new data."
        )
        return groups
    return [names[own] for own in components]


def _thumbnail(path: Path | AnyPath) -> bytes:
    if isinstance(path, Path) and path.name.lower().endswith(files.IMAGE_SUFFIXES):
        try:
            return index.remembered("thumbnail", _SIDE**2, path, lambda: files.thumbnail(path, _SIDE).tobytes())
        except PolytrainError:
            pass  # reported when it is read as a sample
    return bytes(_SIDE**2)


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
    codes = np.concatenate([np.packbits(directions(own) @ planes > 0, 1).view(np.uint16) for own in blocks])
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
    from scipy.sparse import coo_array, csgraph

    edges = coo_array((np.ones(len(pairs), bool), tuple(np.transpose(pairs))), (count, count))
    return csgraph.connected_components(edges, directed=False)[1]
