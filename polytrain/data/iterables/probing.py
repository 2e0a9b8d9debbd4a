"""Reads a few samples of a loader's data set, without starting a pass."""

import copy
from contextlib import suppress
from dataclasses import replace
from operator import itemgetter

import numpy as np

from polytrain.data.indexed.readers import SampleReader
from polytrain.data.iterables.user_loader import UserLoader
from polytrain.data.loading import fingerprints, generators, holdings
from polytrain.data.loading.device_tensors import as_numpy
from polytrain.data.loading.source import Reading
from polytrain.utils import tree
from polytrain.utils.tree import Tree

_SAMPLES = 4


def fingerprint(loader: UserLoader, reading: Reading) -> fingerprints.Fingerprint | None:
    """Of a list of batches, or of the data set that a loader reads by index."""
    if type(loader.data) in (list, tuple):
        data, reading, subset = loader.data, replace(reading, collate=itemgetter(0)), None
    elif loader.sampling:
        data, reading, subset = loader.dataset, replace(reading, collate=loader.collate), loader.sampling.subset
    else:
        return None
    # What a data set counts or opens as it is read is put back, so the loader goes on as it would have.
    attributes: list[tuple[Tree, dict[str, object]]] = [
        (vars(value), dict(vars(value)))
        for _, value in holdings.walk(data, through_code=False)
        if hasattr(type(value), "__getitem__") and hasattr(value, "__dict__") and not isinstance(value, type)
    ]
    try:
        reader = SampleReader(data, reading)
        indices = range(reader.length) if subset is None else np.sort(as_numpy(subset)).tolist()
        return fingerprints.of_samples(reader.probe, indices)
    except (TypeError, NotImplementedError):  # it has no length
        return None
    finally:
        for current, before in attributes:
            current.clear()
            current.update(before)


def is_joinable(loader: UserLoader) -> bool:
    """Whether its batches, set one after the other, are the batch of all their samples.

    A collate function may put all first views before all second ones, or number the rows.
    """
    if loader.collate is None or loader.stacks_samples:
        return True
    # A data set may be a stream, and a function may take nothing but its loader's batches.
    with suppress(Exception), generators.left_unchanged(loader.data):
        samples = [loader.dataset[index] for index in range(_SAMPLES)]
        parts = samples, samples, samples[: _SAMPLES // 2], samples[_SAMPLES // 2 :]
        whole, again, first, second = (_arrays(loader.collate(copy.deepcopy(part))) for part in parts)
        joined = [np.concatenate(pair) for pair in zip(first, second, strict=True)]
        # Parts of several lengths, and of other widths, are never joined for the loss.
        is_plain = len(set(map(len, whole))) == 1 and list(map(np.shape, joined)) == list(map(np.shape, whole))
        return not (is_plain and _are_equal(whole, again)) or _are_equal(whole, joined)
    return True


def _arrays(batch: Tree) -> list[np.ndarray]:
    return [as_numpy(leaf) for leaf in tree.leaves(batch) if getattr(leaf, "ndim", 0)]


def _are_equal(first: list[np.ndarray], second: list[np.ndarray]) -> bool:
    return all(np.allclose(*pair, equal_nan=True) for pair in zip(first, second, strict=True))
