"""Batches as strategies receive them, and the stacking of samples into them."""

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from polytrain import ops
from polytrain.data.loading import device_tensors
from polytrain.data.loading.device_tensors import as_numpy
from polytrain.errors import PolytrainError
from polytrain.utils import tree
from polytrain.utils.tree import Tree

Moved = TypeVar("Moved")


class Shard(NamedTuple):
    """The rows that one replica takes in one forward pass, as NumPy arrays.

    A strategy with `takes_tensors` is given data that is on a GPU already as the framework's tensors.
    """

    inputs: Tree
    """What the model is called with."""
    targets: Tree
    """What the loss and the metrics compare its outputs with."""
    valid: bool = True
    """False for padding, which keeps a replica without rows in the collectives and contributes nothing."""


def copy_of(shard: Shard) -> Shard:
    targets = tree.map_leaves(device_tensors.copied, shard.targets)
    if isinstance(shard.inputs, tree.WholeBatch):
        return Shard(tree.WholeBatch(targets), targets, shard.valid)
    return Shard(tree.map_leaves(device_tensors.copied, shard.inputs), targets, shard.valid)


class Batch(NamedTuple):
    """This process's part of one step."""

    step: int
    """The number of steps before this one."""
    shards: list[list[Shard]]
    """The data, listed by micro-batch and then by local replica."""
    rows: int
    """The number of samples in the step, over all replicas."""
    ends_epoch: bool
    """Whether this is the last batch of an epoch."""
    rows_are_exact: bool = True
    """False where `rows` is an estimate, as other processes read loaders of their own."""
    repeats: bool = False
    """Whether later batches have these very `shards`, so that a strategy may keep them on the device."""


class Opaque:
    """A framework's own object that holds a batch, such as packed sequences or graphs. It moves itself with `to`."""

    def __init__(self, value: Tree) -> None:
        self.value, self.dtype, self.shape = value, type(value).__name__, (tree.count_rows(value),)


class DeviceCache(Generic[Moved]):
    """Keeps what `move` made of a batch that repeats."""

    def __init__(self, move: Callable[[Batch], Moved]) -> None:
        self._move = move
        self._shards: list[list[Shard]] | None = None

    def __call__(self, batch: Batch) -> Moved:
        if batch.shards is not self._shards:
            self._shards, self._moved = batch.shards, self._move(batch)
        return self._moved


def to_array(value: Tree, float_type: np.dtype) -> np.ndarray:
    """An array that every framework takes as it is."""
    array = value if type(value) is np.ndarray else as_numpy(value)
    kind = array.dtype.kind
    if kind == "f":
        return array.astype(float_type, copy=False)
    if kind not in "biu":
        raise PolytrainError(
            f"The data holds values of type {array.dtype}, such as {array.ravel()[:1].tolist()}. Give numbers: "
            "turn class names and text into indices before they reach the model, and pad rows of different lengths."
        )
    if array.itemsize > 1 and (kind == "u" or not array.dtype.isnative):
        return array.astype(np.int64)
    return array


def _stacked(*leaves: Tree) -> Tree:
    if set(map(type, leaves)) != {np.ndarray}:
        kinds = {(leaf.shape, leaf.device) if device_tensors.is_on_device(leaf) else None for leaf in leaves}
        if len(kinds) == 1 and None not in kinds:
            return ops.stack(leaves)
        leaves = device_tensors.on_host(leaves)
    return np.stack(leaves)


def stack(samples: Sequence[Tree], indices: Sequence[int]) -> Tree:
    """Stack samples whose leaves are arrays."""
    try:
        return tree.map_leaves(_stacked, *samples)
    except (ValueError, KeyError, TypeError, IndexError):
        first = tree.describe(samples[0])
        odd = next((at for at, sample in enumerate(samples) if tree.describe(sample) != first), None)
        if odd is None:
            raise
        raise PolytrainError(
            f"Sample {indices[odd]} is {tree.describe(samples[odd])}, but sample {indices[0]} of the same batch "
            f"is {first}. Crop, resize or pad training samples to one shape, or pass "
            "data.Loader(data, collate=...)."
        ) from None
