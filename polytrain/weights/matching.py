"""Matches stored weights to a model by name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from polytrain.checkpoint.tensors import Selection
from polytrain.errors import PolytrainError, listing, warn
from polytrain.native.models import Entry
from polytrain.utils.sharding import local_values
from polytrain.utils.weight_names import plain_name
from polytrain.weights.reading import Found


@dataclass(frozen=True)
class LoadReport:
    loaded: list[str]
    missing: list[str]
    """In the model, and not in the source."""
    unexpected: list[str]
    """In the source, and not in the model."""
    mismatched: dict[str, tuple[tuple[int, ...], tuple[int, ...]]]
    """The source's shape and the model's."""

    def __str__(self) -> str:
        shapes = [f"{name} ({found} for {wanted})" for name, (found, wanted) in self.mismatched.items()]
        problems = {"missing": self.missing, "unexpected": self.unexpected, "of another shape": shapes}
        parts = [f"{len(names)} {kind}: {listing(names)}" for kind, names in problems.items() if names]
        return "; ".join([f"{len(self.loaded)} loaded", *parts])


def compare(arrays: Mapping[str, np.ndarray], entries: Mapping[str, Entry]) -> LoadReport:
    """A shared tensor may stand under any one of its names."""
    found = _by_entry(arrays, entries)
    known = {own for name, entry in entries.items() for own in (name, *entry.aliases)}
    return LoadReport(
        loaded=[name for name, array in found.items() if array.shape == entries[name].shape],
        # Many published files lack this counter, which no result depends on.
        missing=[name for name in entries if name not in found and not name.endswith("num_batches_tracked")],
        unexpected=[name for name in arrays if name not in known],
        mismatched={
            name: (array.shape, entries[name].shape)
            for name, array in found.items()
            if array.shape != entries[name].shape
        },
    )


def _by_entry(arrays: Mapping[str, np.ndarray], entries: Mapping[str, Entry]) -> dict[str, np.ndarray]:
    names = {name: [own for own in (name, *entry.aliases) if own in arrays] for name, entry in entries.items()}
    return {name: arrays[own[0]] for name, own in names.items() if own}


def _renamed(name: str, entries: Mapping[str, Entry], strip_prefix: str, add_prefix: str) -> str:
    """PEFT moves the weights of a layer that it adapts into the part `base_layer`."""
    name = plain_name(add_prefix + name.removeprefix(strip_prefix))
    adapted = "{}.base_layer.{}".format(*name.rpartition(".")[::2])
    return adapted if name not in entries and adapted in entries else name


def selection(
    entries: Mapping[str, Entry], rows: Callable[[str], range | None], strip_prefix: str, add_prefix: str
) -> Selection:
    """What a sharded strategy reads of each stored weight: its `rows`, or none at all if the weight does not fit."""
    firsts = {alias: name for name, entry in entries.items() for alias in (*entry.aliases, name)}

    def select(stored: str, shape: tuple[int, ...]) -> range | None:
        name = firsts.get(_renamed(stored, entries, strip_prefix, add_prefix))
        return rows(name) if name is not None and entries[name].shape == shape else range(0)

    return select


def match(
    found: Found, entries: Mapping[str, Entry], strict: bool, strip_prefix: str, add_prefix: str
) -> tuple[dict[str, np.ndarray], LoadReport]:
    arrays = {_renamed(name, entries, strip_prefix, add_prefix): array for name, array in found.arrays.items()}
    report = compare(arrays, entries)
    if all(name.endswith("num_batches_tracked") for name in report.loaded):
        raise PolytrainError(
            f"No weight of {found.source} fits the model: {report}. If the names differ by a prefix, pass "
            "strip_prefix or add_prefix."
        )
    if strict and (report.missing or report.unexpected or report.mismatched):
        raise PolytrainError(
            f"The weights of {found.source} do not fit the model, so none were changed. They would give "
            f"{report}. Pass strict=False to load those that fit."
        )
    for name in report.loaded:
        for other in (own for own in entries[name].aliases if name in arrays and own in arrays and own > name):
            if not np.array_equal(local_values(arrays[name]), local_values(arrays[other]), equal_nan=True):
                warn(
                    f"{name} and {other} are one tensor in the model, and differ in {found.source}, so only one of "
                    "them is loaded. Untie them in the model to keep both."
                )
    matched = _by_entry(arrays, entries)
    return {name: matched[name] for name in report.loaded}, report
