"""Batches as strategies receive them, and the stacking of samples into them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from polytrain import tree
from polytrain.errors import PolytrainError
from polytrain.tree import Tree


class Shard(NamedTuple):
    """The rows that one replica takes in one forward pass."""

    inputs: Tree
    targets: Tree
    live: bool = True
    """False for filler, which keeps a replica without rows in the collectives and contributes nothing."""


class Batch(NamedTuple):
    """This process's part of one step."""

    step: int
    shards: list[list[Shard]]
    """By micro-batch, then by local replica."""
    rows: int
    """The samples in the step, over all replicas."""
    ends_epoch: bool
    rows_are_exact: bool = True
    """False where `rows` is an estimate, as other processes read loaders of their own."""
    repeats: bool = False
    """Later batches have these very `shards`, so a strategy may keep them on the device."""


class Held:
    """Keeps what `move` made of a batch that repeats."""

    def __init__(self, move: Callable[[Batch], Any]) -> None:
        self._move = move
        self._shards: Any = None

    def __call__(self, batch: Batch) -> Any:
        if batch.shards is not self._shards:
            self._shards, self._moved = batch.shards, self._move(batch)
        return self._moved


def to_array(value: Any, float_type: np.dtype) -> np.ndarray:
    """An array that every framework takes as it is."""
    array = (
        value
        if type(value) is np.ndarray
        else np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    )
    kind = array.dtype.kind
    if kind == "f":
        return array.astype(float_type, copy=False)
    if kind not in "biu":
        raise PolytrainError(
            f"The data holds values of type {array.dtype}, such as {array.ravel()[:1].tolist()}. Give numbers: "
            "turn class names into indices, and pad rows of different lengths."
        )
    if array.itemsize > 1 and (kind == "u" or not array.dtype.isnative):
        return array.astype(np.int64)
    return array


def stack(samples: Sequence[Tree], indices: Sequence[int]) -> Tree:
    """Stack samples whose leaves are arrays."""
    try:
        return tree.map_leaves(lambda *leaves: np.stack(leaves), *samples)
    except (ValueError, KeyError, TypeError, IndexError):
        first = tree.describe(samples[0])
        odd = next((at for at, sample in enumerate(samples) if tree.describe(sample) != first), None)
        if odd is None:
            raise
        raise PolytrainError(
            f"Sample {indices[odd]} is {tree.describe(samples[odd])}, but sample {indices[0]} of the same batch "
            f"is {first}. Crop, resize or pad training samples to one shape."
        ) from None
