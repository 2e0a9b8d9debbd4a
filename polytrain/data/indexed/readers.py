"""Turns planned rows into shards, from arrays or from a data set."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import count, groupby
from typing import Any

import numpy as np

from polytrain.data.indexed.draws import DataDraws
from polytrain.data.indexed.plan import PlannedStep, ShardRows
from polytrain.data.loading import device_tensors, fingerprints, generators, holdings
from polytrain.data.loading.batch import Shard, copy_of, stack, to_array
from polytrain.data.loading.collation import add_note, note_origin
from polytrain.data.loading.device_tensors import as_numpy
from polytrain.data.loading.fingerprints import Fingerprint
from polytrain.data.loading.sample_weights import Absent, Weighted
from polytrain.data.loading.source import Reading
from polytrain.data.loading.text import TextUse, as_array, is_text
from polytrain.errors import PolytrainError, listing
from polytrain.utils import seeding, tree
from polytrain.utils.tree import Tree, WholeBatch

_COMPARED_ROWS = 64


class RowReader:
    length: int
    draws: DataDraws
    targets: Tree = None
    """All of them, where they are arrays."""
    advice: str | None = None
    is_on_device = False
    """Whether samples were seen to be on a GPU."""

    def refresh(self) -> None:
        """The data may have been changed."""

    @abstractmethod
    def train_shard(self, rows: ShardRows) -> Shard: ...

    @abstractmethod
    def eval_shards(self, indices: np.ndarray) -> list[Shard]: ...

    @abstractmethod
    def fingerprint(self) -> Fingerprint | None: ...

    @abstractmethod
    def compared_samples(self, number: int) -> list[Tree]:
        """About so many, which are the same wherever the data is."""

    def train_step(self, step: PlannedStep) -> tuple[list[list[Shard]], int, bool]:
        return [[self.train_shard(rows) for rows in micro] for micro in step.rows], step.size, step.ends_epoch


class ArrayReader(RowReader):
    """With `is_whole`, `inputs` are all of the batch, for a model that computes its own loss."""

    def __init__(self, inputs: Tree, targets: Tree, reading: Reading, is_whole: bool = False) -> None:
        self._float_type, self._keeps_text = reading.float_type, reading.parts.text.is_given
        self._is_whole, self.draws = is_whole, DataDraws()
        self._inputs = _as_arrays(inputs, reading.name, reading.parts.text)
        self.targets = _as_arrays(targets, reading.name, TextUse())
        arrays = tree.leaves((self._inputs, self.targets))
        lengths = {len(array) if array.ndim else -1 for array in arrays}
        if len(lengths) != 1 or -1 in lengths:
            raise PolytrainError(
                f"The arrays of {reading.name} are {tree.describe(arrays)}. Each needs one row for each sample."
            )
        self.length = lengths.pop()
        if targets is None and type(inputs) is tuple and len(inputs) > 1:
            self.advice = "Each array of the tuple was taken for an input. Leave out any targets."

    def train_shard(self, rows: ShardRows) -> Shard:
        def take(array: np.ndarray) -> np.ndarray:
            taken = array.take(rows.indices, 0) if array.flags.c_contiguous else array[rows.indices]
            is_kept = self._keeps_text and array.dtype.hasobject and is_text(taken)
            return taken if is_kept else to_array(taken, self._float_type)

        inputs = tree.map_leaves(take, self._inputs)
        if self._is_whole:
            return Shard(WholeBatch(inputs), inputs, rows.valid)
        return Shard(inputs, tree.map_leaves(take, self.targets), rows.valid)

    def eval_shards(self, indices: np.ndarray) -> list[Shard]:
        return [self.train_shard(ShardRows(indices, 0, 0))]

    def fingerprint(self) -> Fingerprint:
        return {"arrays": fingerprints.digests((self._inputs, self.targets))}

    def compared_samples(self, number: int) -> list[Tree]:
        return [self.eval_shards(fingerprints.spread(self.length, _COMPARED_ROWS))[0][:2]]


def _as_arrays(part: Tree, name: str, text: TextUse) -> Tree:
    """Tuples and dicts hold several arrays. A list is one array."""
    if isinstance(part, dict):
        columns = text.given_columns(dict(part))
        columns.update({key: _as_arrays(branch, name, text) for key, branch in columns.items()})
        return columns
    if isinstance(part, tuple):
        branches = tuple(_as_arrays(branch, name, text) for branch in part)
        return type(part)(*branches) if type(part) in (Weighted, Absent) else branches
    if text.is_given and is_text(part):
        return as_array(part)
    try:
        return None if part is None else as_numpy(part)
    except ValueError:
        raise PolytrainError(
            f"The rows of {name} differ in shape. Resize or pad them to one. If the list holds several inputs or "
            "targets, each needs one row for each sample."
        ) from None


class SampleReader(RowReader):
    def __init__(self, data: Any, reading: Reading) -> None:
        self._data, self._reading, self._collate = data, reading, reading.collate
        self.draws = DataDraws(reading.step_generators)
        self.refresh()
        shapes = [getattr(leaf, "shape", ()) for leaf in tree.leaves(data[:1] if type(data) is list else None)]
        if all(shapes) and len({shape[:1] for shape in shapes}) == 1:
            self.advice = (
                "A list holds samples. If its items are batches, pass data.Loader(batches, batched=True)."
            )

    def refresh(self) -> None:
        self.length = len(self._data)
        self.draws.search(self._data, self._collate)

    def __reduce__(self) -> tuple[object, ...]:
        variables = holdings.variables((self._data, self._collate))
        return _in_worker, (variables, self._data, self._reading)

    def train_shard(self, rows: ShardRows) -> Shard:
        indices = rows.indices.tolist()
        samples = self._read_all(indices, rows.epoch, count(rows.first_position), hasattr(self._data, "sample"))
        try:
            return self._shard(samples, indices, rows.valid)
        except Exception as error:
            add_note(error, self.advice)
            raise

    def eval_shards(self, indices: np.ndarray) -> list[Shard]:
        """Neighbours of one shape share a shard, so that no sample is padded for the sake of another."""
        numbers = indices.tolist()
        samples = self._read_all(numbers, seeding.EVALUATION, numbers, not hasattr(self._data, "__getitem__"))
        if self._collate is not None:
            return [self._shard(samples, numbers)]
        runs = groupby(zip(samples, numbers, strict=True), lambda pair: tree.signature(pair[0]))
        columns = (zip(*run, strict=True) for _, run in runs)
        return [self._shard(alike, their_numbers) for alike, their_numbers in columns]

    def _shard(self, samples: Sequence[Tree], indices: Sequence[int], valid: bool = True) -> Shard:
        inputs, targets = stack(samples, indices) if self._collate is None else samples[0]
        shard = Shard(inputs, targets, valid)
        if not device_tensors.has_any(shard):
            return shard
        self.is_on_device = True
        if not self._reading.keeps_tensors:
            return device_tensors.on_host(shard)
        # A collate function may fill the same memory again.
        return shard if self._collate is None else copy_of(shard)

    def probe(self, index: int, seed: int) -> Tree:
        """One sample, as evaluation reads it, with all generators seeded by `seed` meanwhile."""
        with generators.preserved({**generators.in_use(), **self.draws.held}) as sources:
            generators.seed_all(sources, seed)
            sample = self._read(
                index, None if hasattr(self._data, "__getitem__") else np.random.default_rng(seed)
            )
            return sample if self._collate is None else self._collated([sample], [index])

    def fingerprint(self) -> Fingerprint | None:
        return fingerprints.of_samples(self.probe, range(self.length))

    def compared_samples(self, number: int) -> list[Tree]:
        return [self.probe(index, 0) for index in fingerprints.spread(self.length, number).tolist()]

    def _read_all(self, indices: list[int], epoch: int, positions: Iterable[int], with_rng: bool) -> list[Tree]:
        """Each sample as a pair. With a collate function, their one batch."""
        samples, seed, draws = [], self._reading.seed, self.draws
        with draws.in_need_of_seeds() as sources:
            for index, position in zip(indices, positions, strict=False):
                if sources:
                    draws.seed(sources, seeding.globals_seed(seed, epoch, position))
                samples.append(
                    self._read(index, seeding.sample_rng(seed, epoch, position) if with_rng else None)
                )
            return samples if self._collate is None else [self._collated(samples, indices)]

    def _collated(self, samples: list[Tree], indices: list[int]) -> tuple[Tree, Tree]:
        assert self._collate is not None
        name = self._reading.name.lower()
        try:
            return self._reading.as_pair(self._collate(samples), f"What the collate function made of {name}")
        except Exception as error:
            note_origin(error, f"and collating the samples {listing(map(str, indices))} of {name}")
            raise

    def _read(self, index: int, rng: np.random.Generator | None) -> Tree:
        name = self._reading.name
        try:
            sample = self._data[index] if rng is None else self._data.sample(index, rng)
            return (
                self._reading.as_pair(sample, f"Sample {index} of {name}") if self._collate is None else sample
            )
        except NotImplementedError as error:
            raise PolytrainError(
                f"{name} cannot be indexed at sample {index}. Give it a __getitem__, or batch it in a loader and pass that."
            ) from error
        except Exception as error:
            note_origin(error, f"sample {index} of {name.lower()}{_file_of(self._data, index)}")
            raise


def _in_worker(variables: list[holdings.Variable], data: object, reading: Reading) -> SampleReader:
    """A worker process has the generators to itself, so it seeds them all."""
    holdings.set_variables(variables)
    reader = SampleReader(data, reading)
    reader.draws.uses_global = True
    return reader


def _file_of(data: Any, index: int) -> str:
    """In brackets, for a data set that lists its files as polytrain's readers do."""
    for holder in (data, getattr(data, "samples", data)):
        with suppress(Exception):
            known = getattr(holder, "names", None) or holder.paths
            known = known() if callable(known) else known
            if len(known) == len(data):
                return f" ({known[index]})"
    return ""
