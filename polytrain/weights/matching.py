"""Matches stored weights to a model by name."""

from collections.abc import Callable, Mapping

import numpy as np

from polytrain.checkpoint.tensors import RowChoice
from polytrain.errors import PolytrainError
from polytrain.native.weights import LoadReport, WeightEntry
from polytrain.utils.sharding import local_values
from polytrain.utils.weight_names import plain_name


def compare(arrays: Mapping[str, np.ndarray], entries: Mapping[str, WeightEntry]) -> LoadReport:
    """A shared tensor may stand under any one of its names."""
    found = by_entry(arrays, entries)
    known = {alias for name, entry in entries.items() for alias in (name, *entry.aliases)}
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


def by_entry(arrays: Mapping[str, np.ndarray], entries: Mapping[str, WeightEntry]) -> dict[str, np.ndarray]:
    names = {name: [key for key in (name, *entry.aliases) if key in arrays] for name, entry in entries.items()}
    return {name: arrays[keys[0]] for name, keys in names.items() if keys}


def renamed(name: str, entries: Mapping[str, WeightEntry], of_adapter: Mapping[str, str | None]) -> str:
    """PEFT moves the weights of a layer that it adapts into the part `base_layer`."""
    name = plain_name(name)
    adapted = of_adapter.get(name) or "{}.base_layer.{}".format(*name.rpartition(".")[::2])
    return adapted if name not in entries and adapted in entries else name


def selection(
    entries: Mapping[str, WeightEntry], rows: Callable[[str], range | None], rename: Callable[[str], str]
) -> RowChoice:
    """What a sharded strategy reads of each stored weight: its `rows`, or none at all if the weight does not fit."""
    firsts = {alias: name for name, entry in entries.items() for alias in (*entry.aliases, name)}

    def select(stored: str, shape: tuple[int, ...]) -> range | None:
        name = firsts.get(rename(stored))
        if name is not None and entries[name].is_buffer:
            return None
        return rows(name) if name is not None and entries[name].shape == shape else range(0)

    return select


def require_fit(report: LoadReport, source: str, strict: bool) -> None:
    if all(name.endswith("num_batches_tracked") for name in report.loaded):
        raise PolytrainError(
            f"No weight of {source} fits the model: {report}. If the names differ by a prefix, pass "
            "strip_prefix or add_prefix."
        )
    if strict and (report.missing or report.unexpected or report.mismatched):
        raise PolytrainError(
            f"The weights of {source} do not fit the model, so none were changed. They would give "
            f"{report}. Pass strict=False to load those that fit."
        )


def require_equal_ties(
    arrays: Mapping[str, np.ndarray], entries: Mapping[str, WeightEntry], source: str
) -> None:
    for name in entries.keys() & arrays.keys():
        for other in (alias for alias in entries[name].aliases if alias in arrays and alias > name):
            first, second = local_values(arrays[name]), local_values(arrays[other])
            is_loaded = arrays[name].shape == arrays[other].shape == entries[name].shape
            if is_loaded and not np.array_equal(first, second, equal_nan=True):
                raise PolytrainError(
                    f"{name} and {other} are one tensor in the model, and differ in {source}, so one of them would "
                    "be lost. Untie them in the model, or load a dict without one of them."
                )
