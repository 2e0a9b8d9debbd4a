"""Finds a loader's collate function whose batches, set one after the other, are not the batch of all their samples."""

import copy
from contextlib import suppress
from typing import Any

import numpy as np

from polytrain.data.loading import generators
from polytrain.errors import PolytrainError
from polytrain.utils import tree
from polytrain.utils.arrays import as_numpy

_SAMPLES = 4


def require_joinable(loader: Any, name: str) -> None:
    """Such a function may put all first views before all second ones, or number the rows."""
    collate, samples = getattr(loader, "collate_fn", None), getattr(loader, "dataset", None)
    if collate is None or str(getattr(collate, "__module__", "")).startswith("torch."):
        return
    is_joinable = True
    # A data set may be a stream, and a function may take nothing but its loader's batches.
    with suppress(Exception), generators.preserved(generators.in_use(loader)):
        some = [samples[index] for index in range(_SAMPLES)]  # type: ignore[index]
        parts = some, some, some[: _SAMPLES // 2], some[_SAMPLES // 2 :]
        whole, again, first, second = (_arrays(collate(copy.deepcopy(part))) for part in parts)
        joined = [np.concatenate(pair) for pair in zip(first, second, strict=True)]
        # Parts of several lengths, and of other widths, are never joined for the loss.
        is_plain = len(set(map(len, whole))) == 1 and [part.shape for part in joined] == [
            part.shape for part in whole
        ]
        is_joinable = not (is_plain and _are_equal(whole, again)) or _are_equal(whole, joined)
    if not is_joinable:
        raise PolytrainError(
            f"The loss must see the whole batch, but the batches of {name.lower()} cannot be joined: its collate function "
            "makes another batch of all their samples. Pass data.Loader(dataset, collate=...), which collates the whole "
            "batch."
        )


def _arrays(batch: Any) -> list[np.ndarray]:
    return [as_numpy(leaf) for leaf in tree.leaves(batch) if getattr(leaf, "ndim", 0)]


def _are_equal(first: list[np.ndarray], second: list[np.ndarray]) -> bool:
    return all(np.allclose(*pair, equal_nan=True) for pair in zip(first, second, strict=True))
