"""Turns planned rows into shards, from arrays or from a data set."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby
from pathlib import PurePath
from typing import Any

import numpy as np

from polytrain import seeding, tree
from polytrain.data.batch import Shard, stack, to_array
from polytrain.data.plan import PlannedStep, Rows
from polytrain.errors import PolytrainError
from polytrain.tree import Part, Tree


class Reader:
    length: int

    def train_shard(self, rows: Rows) -> Shard:
        raise NotImplementedError

    def eval_shards(self, indices: np.ndarray) -> list[Shard]:
        raise NotImplementedError

    def train_step(self, step: PlannedStep) -> tuple[list[list[Shard]], int, bool]:
        return [[self.train_shard(rows) for rows in micro] for micro in step.rows], step.size, step.ends_epoch


class ArrayReader(Reader):
    def __init__(self, inputs: Tree, targets: Tree, float_type: np.dtype, name: str) -> None:
        self.float_type = float_type
        self.inputs, self.targets = _as_arrays(inputs, name), _as_arrays(targets, name)
        arrays = tree.leaves((self.inputs, self.targets))
        lengths = {len(array) if array.ndim else -1 for array in arrays}
        if len(lengths) != 1 or -1 in lengths:
            raise PolytrainError(
                f"The arrays of {name} are {tree.describe(arrays)}. Each needs one row for each sample."
            )
        self.length = lengths.pop()

    def train_shard(self, rows: Rows) -> Shard:
        def take(array: np.ndarray) -> np.ndarray:
            return to_array(
                array.take(rows.indices, 0) if array.flags.c_contiguous else array[rows.indices],
                self.float_type,
            )

        return Shard(tree.map_leaves(take, self.inputs), tree.map_leaves(take, self.targets), rows.live)

    def eval_shards(self, indices: np.ndarray) -> list[Shard]:
        return [self.train_shard(Rows(indices, 0, 0))]


def _as_arrays(part: Any, name: str) -> Tree:
    """Tuples and dicts hold several arrays. A list is one array."""
    if isinstance(part, dict):
        return {key: _as_arrays(branch, name) for key, branch in part.items()}
    if isinstance(part, tuple):
        return tuple(_as_arrays(branch, name) for branch in part)
    try:
        return None if part is None else np.asarray(part)
    except ValueError:
        raise PolytrainError(f"The rows of {name} differ in shape. Crop, resize or pad them to one.") from None


@dataclass
class SampleReader(Reader):
    data: Any
    seed: int
    float_type: np.dtype
    name: str
    needs_targets: bool
    parts: tuple[Part, Part] = None, None

    def __post_init__(self) -> None:
        self.length = len(self.data)

    def train_shard(self, rows: Rows) -> Shard:
        augments = hasattr(self.data, "sample")
        indices = rows.indices.tolist()
        samples = [
            self._read(index, seeding.sample_rng(self.seed, rows.epoch, position) if augments else None)
            for position, index in enumerate(indices, rows.first_position)
        ]
        inputs, targets = stack(samples, indices)
        return Shard(inputs, targets, rows.live)

    def eval_shards(self, indices: np.ndarray) -> list[Shard]:
        """Neighbours of one shape share a shard, so that no sample is padded for the sake of another."""
        plain = hasattr(self.data, "__getitem__")
        samples = [
            (self._read(index, None if plain else seeding.sample_rng(self.seed, 0, index)), index)
            for index in indices.tolist()
        ]
        runs = (zip(*run, strict=True) for _, run in groupby(samples, lambda pair: tree.signature(pair[0])))
        return [Shard(*stack(*run)) for run in runs]

    def _read(self, index: int, rng: np.random.Generator | None) -> tuple[Tree, Tree]:
        try:
            sample = self.data[index] if rng is None else self.data.sample(index, rng)
        except NotImplementedError as error:
            raise PolytrainError(
                f"{self.name} cannot be indexed. Give it a __getitem__, or batch it in a loader and pass that."
            ) from error
        return as_pair(
            sample, self.float_type, self.needs_targets, f"Sample {index} of {self.name}", self.parts
        )


def as_pair(
    item: Any, float_type: np.dtype, needs_targets: bool, name: str, parts: tuple[Part, Part] = (None, None)
) -> tuple[Tree, Tree]:
    """The inputs and targets of a sample or a ready batch, as arrays. A dict that is not picked from is both."""
    if parts != (None, None) or isinstance(item, Mapping):
        inputs = tree.part(item, parts[0], "inputs")
        targets = tree.part(item, parts[1], "targets") if needs_targets else None
    elif isinstance(item, (tuple, list)) and len(item) == 2:
        inputs, targets = item[0], item[1] if needs_targets else None
    elif needs_targets:
        found = (
            f"has {len(item)} parts" if isinstance(item, (tuple, list)) else f"is of type {type(item).__name__}"
        )
        raise PolytrainError(
            f"{name} {found}, but it must be a pair (inputs, targets). Pick them with data.Loader(data, inputs=0, "
            "targets=1). To give whole arrays, pass the tuple (x, y)."
        )
    else:
        inputs, targets = item[0] if isinstance(item, (tuple, list)) and len(item) == 1 else item, None

    def convert(part: Any) -> Tree:
        if isinstance(part, Mapping):
            return {key: convert(branch) for key, branch in part.items() if not _is_text(branch)}
        # torch's DataLoader turns a tuple of arrays into a list. A list of numbers is one array.
        holds_arrays = isinstance(part, list) and any(getattr(first, "ndim", 0) > 0 for first in part[:1])
        if isinstance(part, tuple) or holds_arrays:
            return tuple(convert(branch) for branch in part)
        return None if part is None else to_array(part, float_type)

    return convert(inputs), convert(targets)


def _is_text(value: Any) -> bool:
    """Such as the file names that many data sets pass along."""
    first = value[0] if isinstance(value, (list, tuple)) and value else value
    return (
        isinstance(first, (str, bytes, PurePath))
        or getattr(getattr(value, "dtype", None), "name", "") == "string"
    )
