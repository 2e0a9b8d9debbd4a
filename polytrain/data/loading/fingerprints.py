"""A few numbers by which data is known again: after a resume, on another machine, or in another process."""

import time
import zlib
from collections.abc import Callable, Sequence
from functools import cache
from itertools import zip_longest
from typing import Any

import numpy as np

from polytrain.data.loading.batch import Opaque
from polytrain.data.loading.device_tensors import as_numpy
from polytrain.utils import tree
from polytrain.utils.tree import Tree

Digest = list[float] | None
"""Two random projections of an array, and its norm. None for an array that is not compared."""
Fingerprint = dict[str, Any]
"""Under "arrays" a digest of each, or under "samples" a list of them for each of a few samples."""

_CHUNK, _MOST_VALUES = 2**16, 2**26
_MOST_SAMPLES, _SECONDS = 64, 0.5
# Relative to the norm. Machines round differently, and their image decoders differ by more.
_ARRAY_TOLERANCE, _SAMPLE_TOLERANCE = 1e-5, 1e-2
# How many samples the processes compare. If a part of each is random, the rest may be only a label.
_COMPARED_SAMPLES = 4, 24


def arrays_of(batch: Tree) -> list[np.ndarray]:
    """With numbers in place of text."""
    return [array for leaf in tree.leaves(batch) for array in _arrays(leaf)]


def _arrays(leaf: Tree) -> list[np.ndarray]:
    if not isinstance(leaf, Opaque):
        array = as_numpy(leaf)
        return [np.vectorize(_text_checksum, [np.int64])(array) if array.dtype.hasobject else array]
    parts: Tree = leaf.value if isinstance(leaf.value, tuple) else getattr(leaf.value, "to_dict", dict)()
    return [as_numpy(part) for part in tree.leaves(parts) if hasattr(part, "__array__")]


def _text_checksum(text: object) -> int:
    return zlib.crc32(text if isinstance(text, bytes) else str(text).encode(errors="replace"))


def digests(batch: Tree) -> list[Digest]:
    return [_digest(array) if array.dtype.kind in "biuf" else None for array in arrays_of(batch)]


def _digest(array: np.ndarray) -> Digest:
    rows = np.atleast_1d(array)[:: array.size // _MOST_VALUES + 1]
    values = rows.reshape(-1) if rows.flags.c_contiguous else rows.flat
    projections, squares = np.zeros(2), 0.0
    for number, start in enumerate(range(0, rows.size, _CHUNK)):
        chunk = values[start : start + _CHUNK].astype(np.float64)
        chunk[~(np.abs(chunk) < 1e100)] = -1
        projections += _directions()[:, number : number + len(chunk)] @ chunk
        squares += float(chunk @ chunk)
    return [*projections.tolist(), float(squares**0.5)]


@cache
def _directions() -> np.ndarray:
    # NumPy keeps the stream of RandomState the same in all its versions.
    return np.random.RandomState(0).uniform(-1, 1, (2, 2 * _CHUNK))


def _differs(first: Digest, second: Digest, tolerance: float) -> bool:
    return bool(first and second and not np.allclose(first, second, rtol=0, atol=tolerance * first[-1]))


def of_samples(read: Callable[[int, int], Tree], indices: Sequence[int]) -> Fingerprint | None:
    """Of those parts of a few samples that are not random. `read` takes an index and a seed."""
    samples: list[list[Digest]] = []
    random_parts, deadline = set(), time.monotonic() + _SECONDS
    # Each beginning of this order is spread over the data, so a slow data set can stop early.
    for place in dict.fromkeys((np.arange(_MOST_SAMPLES) * 0.618034 % 1 * len(indices)).astype(int).tolist()):
        try:
            first, second = (digests(read(indices[place], seed)) for seed in (0, 1))
        except Exception:  # training reports the fault when it reads that sample
            break
        random_parts |= {at for at, pair in enumerate(zip_longest(first, second)) if pair[0] != pair[1]}
        samples.append(first)
        if len(samples) > 1 and time.monotonic() > deadline:
            break
    samples = [[None if at in random_parts else part for at, part in enumerate(parts)] for parts in samples]
    return {"samples": samples} if samples else None


def differ(saved: Fingerprint | None, now: Fingerprint | None) -> bool:
    """Whether the two are sure to be of different data."""

    def any_differs(before: list[Digest], after: list[Digest], tolerance: float) -> bool:
        return any(_differs(old, new, tolerance) for old, new in zip(before, after, strict=False))

    if not saved or not now or saved.keys() != now.keys():
        return False
    if "arrays" in saved:
        before, after = saved["arrays"], now["arrays"]
        return len(before) != len(after) or any_differs(before, after, _ARRAY_TOLERANCE)
    pairs = zip(saved["samples"], now["samples"], strict=False)
    differing = [any_differs(before, after, _SAMPLE_TOLERANCE) for before, after in pairs]
    # A rare augmentation that cannot be seeded may have gone unnoticed.
    return sum(differing) > len(differing) / 8


def spread(length: int, number: int) -> np.ndarray:
    return np.unique(np.linspace(0, length - 1, number).astype(int))


def are_same_everywhere(
    read: Callable[[int], list[Tree]], gather: Callable[[object], list[Any]]
) -> bool | None:
    """Whether `read` gives the same so many samples on all processes. None if all that would tell is random."""

    def read_digests(number: int) -> list[list[Digest]]:
        try:
            return list(map(digests, read(number)))
        except Exception:  # training or evaluation reports the fault when it reads that sample
            return []

    for number in _COMPARED_SAMPLES:
        chiefs, *others = everyones = gather(local := read_digests(number))
        differing = set().union(*(_differing_parts(chiefs, other) for other in others))
        if not all(everyones) or not differing:
            return True
    # A data set may augment with a generator that cannot be found. Then it does not repeat itself either.
    random = set().union(*(_differing_parts(local, read_digests(number)) for _ in range(2)))
    if not differing <= (random := set().union(*gather(sorted(random)))):
        return False
    return True if _differing_parts(chiefs[1:], chiefs[:-1]) - random else None


def _differing_parts(first: list[list[Digest]], second: list[list[Digest]]) -> set[int]:
    """Which of a sample's arrays differ in any sample, or are missing from it."""
    missing: list[Digest] = []
    return {
        number
        for samples in zip_longest(first, second, fillvalue=missing)
        for number, pair in enumerate(zip_longest(*samples))
        if pair.count(None) == 1 or _differs(pair[0], pair[1], _ARRAY_TOLERANCE)
    }
