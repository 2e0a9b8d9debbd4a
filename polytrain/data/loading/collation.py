"""Turns planned rows into shards, from arrays or from a data set."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from copy import copy
from dataclasses import dataclass
from functools import partial
from itertools import count, groupby
from typing import Any, NamedTuple

import numpy as np

from polytrain.data.loading import device_tensors, generators, holdings
from polytrain.data.loading.batch import Opaque, Shard, copy_of, stack, to_array
from polytrain.data.loading.loader import Subset
from polytrain.data.loading.plan import PlannedStep, Rows
from polytrain.data.loading.sample_weights import Absent, Weighted
from polytrain.data.loading.text import TextUse, WithoutText, as_array, is_text
from polytrain.errors import PolytrainError, listing, printable
from polytrain.utils import seeding, tree
from polytrain.utils.arrays import as_numpy
from polytrain.utils.tree import Items, Part, Tree, Whole


class Parts(NamedTuple):
    """Where a sample or a batch has its inputs and its targets."""

    inputs: Part = None
    targets: Part = None
    whole: type | None = None
    """Where the model computes its own loss: the class of the batches that it is given whole."""
    text: TextUse = TextUse()

    @property
    def are_picked(self) -> bool:
        return self.inputs is not None or self.targets is not None

    def is_whole(self, item: Any) -> bool:
        return self.whole is object or (
            self.whole is not None and isinstance(item, self.whole) and not self.are_picked
        )


PAIR = Parts()
# Training and validation data may share a transform, and are read at the same time.
_held_lock = threading.RLock()


class Reader:
    length: int
    draws = False
    """Whether samples were seen to draw from a global generator. Each is then read with those seeded."""
    draws_held = False
    """The same for the generators that the data set holds, which one thread may use."""
    may_draw = False
    """Whether to keep watch for those."""
    is_on_device = False
    """Whether samples were seen to be on a GPU."""

    def refresh(self) -> None:
        """The data may have been changed."""

    def watching_held(self, work: Callable[[Any], Any], job: Any) -> Any:
        """Raises `HeldDraw` if the job has drawn from a generator of the data set that is not seeded."""
        return work(job)

    def seed_held(self) -> None:
        """From now on."""

    def looking_for_draws(self) -> AbstractContextManager[None]:
        return nullcontext()

    def advising(self) -> AbstractContextManager[None]:
        """Adds to an error inside what may be wrong with the data's form."""
        return nullcontext()

    def train_shard(self, rows: Rows) -> Shard:
        raise NotImplementedError

    def eval_shards(self, indices: np.ndarray) -> list[Shard]:
        raise NotImplementedError

    def probe(self, index: int, seed: int) -> Tree:
        """One sample, as evaluation reads it, with all generators seeded by `seed` meanwhile."""
        raise NotImplementedError

    def train_step(self, step: PlannedStep) -> tuple[list[list[Shard]], int, bool]:
        return [[self.train_shard(rows) for rows in micro] for micro in step.rows], step.size, step.ends_epoch


class ArrayReader(Reader):
    def __init__(self, inputs: Tree, targets: Tree, float_type: np.dtype, name: str, text: TextUse) -> None:
        self.float_type = float_type
        self.inputs, self.targets = _as_arrays(inputs, name, text), _as_arrays(targets, name, TextUse())
        self._keeps_text = text.is_given
        arrays = tree.leaves((self.inputs, self.targets))
        lengths = {len(array) if array.ndim else -1 for array in arrays}
        if len(lengths) != 1 or -1 in lengths:
            raise PolytrainError(
                f"The arrays of {name} are {tree.describe(arrays)}. Each needs one row for each sample."
            )
        self.length = lengths.pop()

    @contextmanager
    def advising(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.targets is None and type(self.inputs) is tuple and len(self.inputs) > 1:
                add_note(error, "Each array of the tuple was taken for an input. Leave out any targets.")
            raise

    def train_shard(self, rows: Rows) -> Shard:
        def take(array: np.ndarray) -> np.ndarray:
            taken = array.take(rows.indices, 0) if array.flags.c_contiguous else array[rows.indices]
            return (
                taken
                if self._keeps_text and array.dtype.hasobject and is_text(taken)
                else to_array(taken, self.float_type)
            )

        return Shard(tree.map_leaves(take, self.inputs), tree.map_leaves(take, self.targets), rows.valid)

    def eval_shards(self, indices: np.ndarray) -> list[Shard]:
        return [self.train_shard(Rows(indices, 0, 0))]


class WholeArrayReader(ArrayReader):
    """Any arrays with one row for each sample, for a model that computes its own loss."""

    def __init__(self, data: Tree, float_type: np.dtype, name: str, text: TextUse) -> None:
        super().__init__(data, None, float_type, name, text)

    def train_shard(self, rows: Rows) -> Shard:
        batch = super().train_shard(rows).inputs
        return Shard(Whole(batch), batch, rows.valid)


def _as_arrays(part: Any, name: str, text: TextUse) -> Tree:
    """Tuples and dicts hold several arrays. A list is one array."""
    if isinstance(part, dict):
        columns = text.sorted_out(dict(part))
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


@dataclass
class SampleReader(Reader):
    data: Any
    seed: int
    float_type: np.dtype
    name: str
    needs_targets: bool
    parts: Parts = PAIR
    collate: Callable[[list[Any]], Any] | None = None
    keeps_tensors: bool = False
    step_generators: Callable[[], generators.Sources] = dict
    """Those that the model and the loss hold."""

    def __post_init__(self) -> None:
        self._is_looking = False
        self.refresh()

    def refresh(self) -> None:
        self.length, inner = len(self.data), self.data
        while isinstance(inner, Subset):
            inner = inner.data
        kind = type(inner)
        is_list = kind is list and self.collate is None
        self._held = {} if is_list else generators.held_by((self.data, self.collate))
        only_holds = (
            kind is list or kind.__name__ == "TensorDataset" or kind.__module__.startswith("polytrain.")
        )
        is_unknown = self.collate is not None or (not only_holds and not hasattr(self.data, "sample"))
        self.may_draw = is_unknown or bool(self._held)

    def __reduce__(self) -> tuple[Any, ...]:
        fields = self.seed, self.float_type, self.name, self.needs_targets, self.parts, self.collate
        return _in_worker, (holdings.variables((self.data, self.collate)), self.data, *fields)

    def watching_held(self, work: Callable[[Any], Any], job: Any) -> Any:
        if self.draws_held or not self._held:
            return work(job)
        before, result = generators.fingerprint(self._held), work(job)
        if generators.fingerprint(self._held) != before:
            raise generators.HeldDraw
        return result

    def seed_held(self) -> None:
        of_step = {id(source.generator) for source in self.step_generators().values()}
        self.draws_held = True
        self.draws |= any(id(source.generator) in of_step for source in self._held.values())

    @contextmanager
    def looking_for_draws(self) -> Iterator[None]:
        self._is_looking = type(self.data) is not list or self.collate is not None
        try:
            yield
        finally:
            self._is_looking = False

    @contextmanager
    def advising(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            shapes = (
                [getattr(leaf, "shape", ()) for leaf in tree.leaves(self.data[0])]
                if type(self.data) is list
                else []
            )
            if all(shapes) and len({shape[:1] for shape in shapes}) == 1:
                add_note(
                    error,
                    "A list holds samples. If its items are batches, pass data.Loader(batches, batched=True).",
                )
            raise

    def train_shard(self, rows: Rows) -> Shard:
        indices = rows.indices.tolist()
        samples = self._read_all(indices, rows.epoch, count(rows.first_position), hasattr(self.data, "sample"))
        if self.collate is not None:
            return self._shard(*samples[0])._replace(valid=rows.valid)
        with self.advising():
            inputs, targets = stack(samples, indices)
        return self._shard(inputs, targets, rows.valid)

    def _shard(self, inputs: Tree, targets: Tree, valid: bool = True) -> Shard:
        shard = Shard(inputs, targets, valid)
        if not device_tensors.has_any(shard):
            return shard
        self.is_on_device = True
        if not self.keeps_tensors:
            return device_tensors.on_host(shard)
        # A collate function may fill the same memory again.
        return shard if self.collate is None else copy_of(shard)

    def eval_shards(self, indices: np.ndarray) -> list[Shard]:
        """Neighbours of one shape share a shard, so that no sample is padded for the sake of another."""
        numbers = indices.tolist()
        read = self._read_all(numbers, seeding.EVALUATION, numbers, not hasattr(self.data, "__getitem__"))
        if self.collate is not None:
            return [self._shard(*read[0])]
        samples = zip(read, numbers, strict=True)
        runs = (zip(*run, strict=True) for _, run in groupby(samples, lambda pair: tree.signature(pair[0])))
        return [self._shard(*stack(*run)) for run in runs]

    def probe(self, index: int, seed: int) -> Tree:
        with generators.preserved({**generators.in_use(), **self._held}) as sources:
            generators.seed_all(sources, seed)
            sample = self._read(
                index, None if hasattr(self.data, "__getitem__") else np.random.default_rng(seed)
            )
            return sample if self.collate is None else self._collated([sample], [index])

    def _read_all(self, indices: list[int], epoch: int, positions: Iterable[int], with_rng: bool) -> list[Tree]:
        """Each sample as a pair. With a collate function, their one batch."""
        samples, seeds_all = [], self.draws or self._is_looking
        shared = generators.in_use() if seeds_all else {}
        held = self._held if seeds_all or self.draws_held else {}
        sources = {**shared, **held}
        with _held_lock if held else nullcontext(), generators.preserved(sources):
            for index, position in zip(indices, positions, strict=False):
                if sources:
                    generators.seed_all(sources, seeding.globals_seed(self.seed, epoch, position))
                before = [generators.fingerprint(kind) for kind in (shared, held) if self._is_looking]
                samples.append(
                    self._read(index, seeding.sample_rng(self.seed, epoch, position) if with_rng else None)
                )
                if self.collate is not None and len(samples) == len(indices):
                    samples = [self._collated(samples, indices)]
                if before:
                    self.draws |= generators.fingerprint(shared) != before[0]
                    if not self.draws_held and generators.fingerprint(held) != before[1]:
                        self.seed_held()
        return samples

    def _collated(self, samples: list[Any], indices: list[int]) -> tuple[Tree, Tree]:
        assert self.collate is not None
        try:
            name = f"What the collate function made of {self.name.lower()}"
            return as_pair(self.collate(samples), self.float_type, self.needs_targets, name, self.parts)
        except Exception as error:
            note_origin(error, f"and collating the samples {listing(map(str, indices))} of {self.name.lower()}")
            raise

    def _read(self, index: int, rng: np.random.Generator | None) -> tuple[Tree, Tree]:
        try:
            sample = self.data[index] if rng is None else self.data.sample(index, rng)
            if self.collate is not None:
                return sample
            return as_pair(
                sample, self.float_type, self.needs_targets, f"Sample {index} of {self.name}", self.parts
            )
        except Exception as error:
            if isinstance(error, NotImplementedError):
                raise PolytrainError(
                    f"{self.name} cannot be indexed at sample {index}. Give it a __getitem__, or batch it in a loader and "
                    "pass that."
                ) from error
            note_origin(error, f"sample {index} of {self.name.lower()}{_file_of(self.data, index)}")
            raise


def _in_worker(variables: list[holdings.Variable], *fields: Any) -> SampleReader:
    """A worker process has the generators to itself, so it seeds them all."""
    holdings.set_variables(variables)
    reader = SampleReader(*fields)
    reader.draws = True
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


def note_origin(error: Exception, origin: str) -> None:
    if type(error) is not PolytrainError or not str(error).startswith("Sample "):
        add_note(error, printable(f"This was raised while reading {origin}."))


def add_note(error: Exception, note: str) -> None:
    """The error keeps its type, so that the user's own `except` still catches it."""
    if type(error) is PolytrainError:
        # The command line shows its message alone.
        error.args = (f"{error} {note}",)
    else:
        error.add_note(note)


def empty_error(name: str) -> PolytrainError:
    return PolytrainError(f"{name} is empty. Give at least one sample.")


def as_pair(
    item: Any, float_type: np.dtype, needs_targets: bool, name: str, parts: Parts = PAIR
) -> tuple[Tree, Tree]:
    """The inputs and targets of a sample or a ready batch, as arrays or as tensors on a GPU.

    A dict that is not picked from is both.
    """
    if parts.is_whole(item):
        if parts.are_picked:
            item = tree.part(item, parts.inputs, "inputs"), tree.part(item, parts.targets, "targets")
        if type(item) in (tuple, list) and any(map(is_text, item)) and not parts.text.is_given:
            item = tuple(None if is_text(own) else own for own in item)
        batch = _converted(_with_items(item), float_type, parts.text)
        return Whole(batch), batch
    if parts.are_picked or isinstance(item, Mapping):
        inputs = tree.part(item, parts[0], "inputs")
        targets = tree.part(item, parts[1], "targets") if needs_targets else None
    elif isinstance(item, Items) and not needs_targets:
        inputs, targets = item, None
    elif isinstance(item, (tuple, list)) and len(item) == 2:
        inputs, targets = _with_items(item)
        targets = targets if needs_targets else None
    elif needs_targets and isinstance(item, (tuple, list)) and len(item) == 3 and not is_text(item[2]):
        inputs, targets = item[0], item[1] if item[2] is None else Weighted(*item[1:])
    elif needs_targets:
        found = (
            f"has {len(item)} parts" if isinstance(item, (tuple, list)) else f"is of type {type(item).__name__}"
        )
        raise PolytrainError(
            f"{name} {found}, but it must be a pair (inputs, targets), or have sample weights as a third part. Pick the "
            "two with data.Loader(data, inputs=0, targets=1). To give whole arrays, pass the tuple (x, y)."
        )
    else:
        inputs, targets = item[0] if isinstance(item, (tuple, list)) and len(item) == 1 else item, None
    # A loss may be run by NumPy or another framework, and Keras takes only a plain dict.
    for_targets = TextUse(read=()) if parts.text.is_given or parts.text.is_unseen else TextUse()
    return _converted(inputs, float_type, parts.text), _converted(targets, float_type, for_targets)


def stacked(samples: list[Any], float_type: np.dtype, text: TextUse) -> Tree:
    """One batch of a stream's samples."""
    rows = [
        _converted(tuple(sample) if type(sample) is list else sample, float_type, text) for sample in samples
    ]
    return stack(rows, range(len(samples)))


def for_samples(collate: Any) -> Any:
    """The collators of Transformers fail on a column of text, which its own Trainer removes for them."""
    return partial(_without_text, collate) if type(collate).__module__.startswith("transformers.") else collate


def _without_text(collate: Callable[[list[Any]], Any], samples: list[Any]) -> Any:
    if isinstance(samples[0], Mapping):
        samples = [{key: own for key, own in sample.items() if not is_text(own)} for sample in samples]
    return collate(samples)


def _with_items(item: Any) -> Any:
    """A list of images beside as long a list of dicts is a detector's batch."""
    if not (
        isinstance(item, (tuple, list)) and len(item) == 2 and all(type(own) in (tuple, list) for own in item)
    ):
        return item
    images, targets = item
    is_detection = len(images) == len(targets) and all(
        isinstance(own, Mapping) and "boxes" in own for own in targets
    )
    return (Items(images), Items(targets)) if is_detection and targets else item


def _converted(part: Any, float_type: np.dtype, text: TextUse) -> Tree:
    if text.is_given and is_text(part):
        return as_array(part)
    if type(part) is np.ndarray:
        return to_array(part, float_type)
    if isinstance(part, Mapping):
        columns = text.sorted_out(copy(part) if type(part) is WithoutText else dict(part))
        for key, column in columns.items():
            columns[key] = _converted(column, float_type, text)
        return columns
    if device_tensors.is_on_device(part):
        return device_tensors.converted(part, float_type)
    if Opaque.is_needed(part):
        return Opaque(part)
    if isinstance(part, (tuple, Items)) or _is_several(part):
        branches = [_converted(branch, float_type, text) for branch in part]
        kind: Any = type(part) if isinstance(part, Items) or hasattr(part, "_fields") else tuple
        return kind(*branches) if hasattr(kind, "_fields") else kind(branches)
    return None if part is None else to_array(part, float_type)


def _is_several(part: Any) -> bool:
    """A list of arrays, as torch's DataLoader makes of a tuple. A list of numbers is one array."""
    return isinstance(part, list) and any(
        getattr(own, "ndim", 0) > 0 or isinstance(own, Mapping) for own in part[:1] + part[-1:]
    )
