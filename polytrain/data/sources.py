"""Tells what kind of data a user has given, and opens it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from polytrain import backends
from polytrain.data.indexed import lists
from polytrain.data.indexed.readers import ArrayReader, SampleReader
from polytrain.data.indexed.source import PlannedSource
from polytrain.data.iterables.source import IterableSource
from polytrain.data.iterables.user_loader import IndexedBatches, UserLoader
from polytrain.data.loading import frameworks
from polytrain.data.loading.loader import Loader
from polytrain.data.loading.sample_weights import Weighted
from polytrain.data.loading.source import DEFAULT_BATCH_SIZE, BatchSource, Reading
from polytrain.data.loading.text import is_text
from polytrain.errors import PolytrainError
from polytrain.utils import tree
from polytrain.utils.tree import Tree


def open_source(data: Any, reading: Reading) -> BatchSource:
    if isinstance(data, Loader):
        options = data if data.batched else replace(data, data=_with_lists_read(data.data, reading))
    else:
        data = _with_lists_read(data, reading)
        options = Loader(data, workers=0 if _is_arrays(data) else 1)
    data, name, collate = options.data, reading.name, options.collate
    if collate and any(framework.fails_on_text(collate) for framework in frameworks.loaded()):
        collate = partial(_without_text, collate)
    reading = replace(
        reading,
        parts=reading.parts._replace(inputs=options.inputs, targets=options.targets),
        sharded=options.sharded,
        repeatable=options.repeatable,
        collate=collate or reading.collate,
    )
    loader = _adopted(data)
    is_indexed = hasattr(data, "__len__") and (hasattr(data, "__getitem__") or hasattr(data, "sample"))
    is_stream = loader.is_stream or (isinstance(data, Iterable) and not is_indexed and not _is_arrays(data))
    gives_samples = loader.gives_samples and (reading.batch_size or reading.parts.whole) is not None
    if is_stream and not options.batched and (options.batched is False or collate or gives_samples):
        if collate is not None and loader.collate is not None:
            raise PolytrainError(
                f"{name} is a loader, which collates its own batches. Give it the collate function."
            )
        return IterableSource(loader, reading, options.batch_size or reading.batch_size or DEFAULT_BATCH_SIZE)
    if collate is not None and (options.batched or _is_arrays(data)):
        raise PolytrainError(
            f"{name} has no samples to collate, as it is arrays or ready batches. Leave collate out."
        )
    if loader.has_epoch_calls or options.batched:
        is_iterated = loader.has_epoch_calls or isinstance(data, Iterable)
        return IterableSource(loader if is_iterated else IndexedBatches(data), reading)
    if _is_arrays(data):
        return PlannedSource(_array_reader(data, reading), options, reading)
    if isinstance(data, (str, bytes)) or hasattr(data, "__fspath__"):
        raise PolytrainError(f"{name} is the path {str(data)!r}. Open it with a reader from polytrain.data.")
    if is_indexed:
        keeps_tensors = reading.keeps_tensors and not options.processes and options.windows is None
        return PlannedSource(
            SampleReader(data, replace(reading, keeps_tensors=keeps_tensors)), options, reading
        )
    if isinstance(data, Iterable):
        return IterableSource(loader, reading)
    raise PolytrainError(
        f"{name} is of type {type(data).__name__}. Give a tuple of arrays, a data set with __len__ and "
        "__getitem__, or a loader of ready batches."
    )


def unstarted(data: object) -> object:
    """The data, without the pass and the workers that a loader keeps. Reading it then leaves those as they are."""
    return replace(data, data=unstarted(data.data)) if isinstance(data, Loader) else _adopted(data).unstarted()


def _adopted(data: object) -> UserLoader:
    adopted: UserLoader | None = backends.ask(lambda backend: backend.adopt_loader(data))
    return adopted or (IndexedBatches if hasattr(data, "on_epoch_end") else UserLoader)(data)


def _array_reader(data: Tree, reading: Reading) -> ArrayReader:
    if reading.parts.is_whole(data):
        return ArrayReader(reading.parts.selected(data), None, reading, is_whole=True)
    if not reading.needs_targets:
        return ArrayReader(data, None, reading)
    if not (isinstance(data, tuple) and len(data) == 2):
        raise PolytrainError(
            f"{reading.name} must be a pair (inputs, targets), or (inputs, targets, sample_weight), but it is "
            f"{tree.describe(data)}."
        )
    if data[1] is None:
        raise PolytrainError(
            f"{reading.name} has None for its targets. To learn the inputs themselves, pass (x, x)."
        )
    return ArrayReader(*data, reading)


def _without_text(collate: Callable[[list[Tree]], Tree], samples: list[Tree]) -> Tree:
    if isinstance(samples[0], Mapping):
        samples = [{key: column for key, column in row.items() if not is_text(column)} for row in samples]
    return collate(samples)


def _with_lists_read(data: Tree, reading: Reading) -> Tree:
    if isinstance(data, Mapping) and not isinstance(data, dict) and all(isinstance(key, str) for key in data):
        data = dict(data)  # as a tokenizer gives it
    if reading.parts.is_whole(data) and _is_arrays(data):
        return data
    if reading.needs_targets:
        if not isinstance(data, tuple) or len(data) not in (2, 3):
            return data
        inputs, targets = lists.read_pair(data[0], data[1], reading.trial)
        if len(data) == 2 or data[2] is None:
            return inputs, targets
        return inputs, Weighted(targets, lists.read_weights(data[2], targets))
    if _is_nested_numbers(data):
        return np.array(data)
    # A list of tuples or dicts holds samples.
    if isinstance(data, (tuple, dict)) or (type(data) is list and all(hasattr(row, "shape") for row in data)):
        return lists.read_inputs(data, reading.trial)
    return data


def _is_arrays(data: object) -> bool:
    return isinstance(data, (tuple, dict)) or hasattr(data, "__array__")


def _is_nested_numbers(data: object) -> bool:
    return (
        isinstance(data, list)
        and bool(data)
        and (isinstance(data[0], (int, float)) or _is_nested_numbers(data[0]))
    )
