"""Reads weights from wherever they are kept, and matches them to a model by name."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from polytrain import backends
from polytrain.checkpoint import tensors
from polytrain.checkpoint.snapshot import Snapshot, decode
from polytrain.checkpoint.store import MANIFEST, CheckpointStore, read_checkpoint
from polytrain.errors import PolytrainError, listing
from polytrain.native.models import Entry
from polytrain.runs.folder import CHECKPOINTS
from polytrain.runs.places import Place

_HUB_NAME = re.compile(r"[\w-][\w.-]*/[\w-][\w.-]*")
_FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".tar")


class Found(NamedTuple):
    source: str
    arrays: dict[str, np.ndarray]
    phase: str | None = None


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


def find_checkpoint(place: Place, *, with_training: bool = True, best: bool = False) -> Snapshot:
    """The checkpoint at `place`, or the last or best one of the run there."""
    if (place / MANIFEST).exists() or (place.name.startswith("step-") and place.exists()):
        return read_checkpoint(place, with_training)
    store = CheckpointStore(place if place.name == CHECKPOINTS else place / CHECKPOINTS)
    last = store.latest(with_training)
    if last is None:
        cause = "holds no checkpoint" if place.exists() else "does not exist"
        raise PolytrainError(
            f"{place} {cause}. Give a run's folder, or one of the folders in its checkpoints/."
        )
    if not best:
        return last
    ranked = decode(last.state["hooks"].get("Checkpoints", {}).get("best", []), {})
    if not ranked:
        raise PolytrainError(f"{place} kept no best checkpoint. Train with hooks.Checkpoints(best=METRIC).")
    return read_checkpoint(store.at(ranked[0][0]), with_training)


def read(source: str | os.PathLike[str] | Mapping[str, Any], best: bool = False) -> Found:
    if isinstance(source, Mapping):
        return Found("the dict", {name: _as_array(value) for name, value in source.items()})
    name = os.fspath(source)
    if isinstance(source, str) and _is_hub_name(name):
        return Found(name, _read_file(Place(_download(name.removeprefix("hf://")))))
    place = Place.of(name)
    if place.is_file():
        return Found(name, _read_file(place))
    if not place.exists():
        raise PolytrainError(f"{name} does not exist. Give a run's folder, a weights file or a hub name.")
    snapshot = find_checkpoint(place, with_training=False, best=best)
    return Found(name, snapshot.weights, snapshot.state["phase"])


def _as_array(value: Any) -> np.ndarray:
    # A tensor may be on a device, or part of a graph of gradients.
    return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)


def _is_hub_name(name: str) -> bool:
    """A mistyped path into a folder that exists is not sent to the hub."""
    if name.startswith("hf://"):
        return True
    return (
        bool(_HUB_NAME.fullmatch(name)) and not name.endswith(_FILE_SUFFIXES) and not Path(name).parent.exists()
    )


def _download(name: str) -> str:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(name, "model.safetensors")
    try:
        return cached if isinstance(cached, str) else hf_hub_download(name, "model.safetensors")
    except Exception as error:
        raise PolytrainError(
            f"{name} is not a path here, and the Hugging Face hub did not give its model.safetensors "
            f"({type(error).__name__}). Check the name and the connection, or give a local file."
        ) from error


def _read_file(file: Place) -> dict[str, np.ndarray]:
    try:
        content = file.read()
    except OSError as error:
        raise PolytrainError(f"Cannot read {file}: {error.strerror}.") from None
    try:
        return tensors.from_bytes(content)
    except ValueError as error:
        cause = error
    for adapter in backends.adapters().values():
        if (arrays := adapter.read_weights(content, str(file))) is not None:
            return arrays
    raise PolytrainError(f"{file} is neither a whole safetensors file ({cause}) nor a torch state dict.")


def compare(arrays: Mapping[str, np.ndarray], entries: Mapping[str, Entry]) -> LoadReport:
    shapes = {name: entry.shape for name, entry in entries.items()}
    common = [name for name in shapes if name in arrays]
    return LoadReport(
        loaded=[name for name in common if arrays[name].shape == shapes[name]],
        # Many published files lack this counter, which no result depends on.
        missing=[name for name in shapes if name not in arrays and not name.endswith("num_batches_tracked")],
        unexpected=[name for name in arrays if name not in shapes],
        mismatched={
            name: (arrays[name].shape, shapes[name]) for name in common if arrays[name].shape != shapes[name]
        },
    )


def match(
    found: Found, entries: Mapping[str, Entry], strict: bool, strip_prefix: str, add_prefix: str
) -> tuple[dict[str, np.ndarray], LoadReport]:
    arrays = {add_prefix + name.removeprefix(strip_prefix): array for name, array in found.arrays.items()}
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
    return {name: arrays[name] for name in report.loaded}, report
