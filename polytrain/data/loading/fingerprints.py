"""A few numbers by which a resume knows its data again, on any machine and with any number of replicas."""

from __future__ import annotations

import time
from collections.abc import Sequence
from functools import cache
from itertools import zip_longest
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from polytrain.data.iterables.sharing import arrays_of
from polytrain.data.loading import generators, holdings
from polytrain.data.loading.collation import ArrayReader, Reader, SampleReader
from polytrain.utils.arrays import as_numpy

if TYPE_CHECKING:
    from polytrain.data.loading.sources import Reading

Digest = list[float]
"""Two random projections of an array, and its norm."""
Fingerprint = dict[str, Any]

_CHUNK, _MOST_VALUES = 2**16, 2**26
_MOST_SAMPLES, _SECONDS = 64, 0.5
# Relative to the norm. Machines round differently, and their image decoders differ by more.
_ARRAY_TOLERANCE, _SAMPLE_TOLERANCE = 1e-5, 1e-2


def of(reader: Reader, indices: Sequence[int] | None = None) -> Fingerprint | None:
    """Of arrays, their content. Of a data set, those parts of a few samples that are not random."""
    if isinstance(reader, ArrayReader):
        return {"arrays": [_digest(array) for array in arrays_of((reader.inputs, reader.targets))]}
    samples: list[list[Digest | None]] = []
    random_parts, deadline = set(), time.monotonic() + _SECONDS
    indices = range(reader.length) if indices is None else indices
    # Each beginning of this order is spread over the data, so a slow data set can stop early.
    for place in dict.fromkeys((np.arange(_MOST_SAMPLES) * 0.618034 % 1 * len(indices)).astype(int).tolist()):
        try:
            first, second = (
                list(map(_digest, arrays_of(reader.probe(indices[place], seed)))) for seed in (0, 1)
            )
        except Exception:  # training reports the fault when it reads that sample
            break
        random_parts |= {at for at, (one, other) in enumerate(zip_longest(first, second)) if one != other}
        samples.append([*first])
        if len(samples) > 1 and time.monotonic() > deadline:
            break
    samples = [[None if at in random_parts else part for at, part in enumerate(parts)] for parts in samples]
    return {"samples": samples} if samples else None


def of_loader(loader: Any, reading: Reading) -> Fingerprint | None:
    """Of a list of batches, or of the data set that a loader reads by index."""
    if type(loader) in (list, tuple):
        data, collate = loader, itemgetter(0)
    elif any(adapter.batch_sampler(loader) is not None for adapter in generators.loading_modules()):
        data, collate = loader.dataset, loader.collate_fn
    else:
        return None
    # What a data set counts or opens as it is read is put back, so the loader goes on as it would have.
    found = (
        value for _, value in holdings.walk(data, through_code=False) if hasattr(type(value), "__getitem__")
    )
    attributes = [
        (vars(value), dict(vars(value)))
        for value in found
        if hasattr(value, "__dict__") and not isinstance(value, type)
    ]
    try:
        reader = SampleReader(data, 0, reading.float_type, "", reading.needs_targets, reading.parts, collate)
        chosen = getattr(getattr(loader, "sampler", None), "indices", None)
        return of(reader, None if chosen is None else np.sort(as_numpy(chosen)).tolist())
    except (TypeError, NotImplementedError):  # it has no length
        return None
    finally:
        for current, before in attributes:
            current.clear()
            current.update(before)


def differ(saved: Fingerprint | None, now: Fingerprint | None) -> bool:
    """Whether the two are sure to be of different data."""
    if not saved or not now or saved.keys() != now.keys():
        return False
    if "arrays" in saved:
        before, after = saved["arrays"], now["arrays"]
        return len(before) != len(after) or _any_differs(before, after, _ARRAY_TOLERANCE)
    pairs = zip(saved["samples"], now["samples"], strict=False)
    differing = [_any_differs(before, after, _SAMPLE_TOLERANCE) for before, after in pairs]
    # A rare augmentation that cannot be seeded may have gone unnoticed.
    return sum(differing) > len(differing) / 8


def _any_differs(before: list[Digest | None], after: list[Digest | None], tolerance: float) -> bool:
    return any(
        one and other and not np.allclose(one, other, rtol=0, atol=tolerance * one[-1])
        for one, other in zip(before, after, strict=False)
    )


def _digest(array: np.ndarray) -> Digest | None:
    if array.dtype.kind not in "biuf":
        return None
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
