"""Reads weights from wherever they are kept."""

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from polytrain import backends
from polytrain.checkpoint import tensors
from polytrain.checkpoint.base import Checkpoint, latest
from polytrain.checkpoint.checked import CheckedStore
from polytrain.checkpoint.format import MANIFEST
from polytrain.checkpoint.snapshot import Snapshot, decode
from polytrain.checkpoint.store import FolderStore, Reader, read_checkpoint
from polytrain.errors import PolytrainError
from polytrain.runs.folder import CHECKPOINTS
from polytrain.storage.paths import AnyPath, Location
from polytrain.utils.arrays import as_numpy

_HUB_NAME = re.compile(r"[\w-][\w.-]*/[\w-][\w.-]*")
_FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".tar")

_SINGLE_FILE, _INDEX = "model.safetensors", "model.safetensors.index.json"

Source = Location | Mapping[str, Any] | Checkpoint


class Found(NamedTuple):
    source: str
    arrays: dict[str, np.ndarray]
    phase: str | None = None


def find_checkpoint(
    path: AnyPath, *, with_training: bool = True, best: bool = False, read: Reader = read_checkpoint
) -> Snapshot:
    """The checkpoint at `path`, or the last or best one of the run there."""
    if (path / MANIFEST).exists() or (path.name.startswith("step-") and path.exists()):
        return read(path, with_training)
    store = FolderStore(path if path.name == CHECKPOINTS else path / CHECKPOINTS)
    if not (steps := store.steps()):
        cause = "holds no checkpoint" if path.exists() else "does not exist"
        raise PolytrainError(f"{path} {cause}. Give a run's folder, or one of the folders in its checkpoints/.")
    return _last_or_best(str(path), steps, lambda step: read(store.at(step), with_training), best)


def _last_or_best(name: str, steps: Sequence[int], load: Callable[[int], Snapshot], best: bool) -> Snapshot:
    if (last := latest(steps, load)) is None:
        raise PolytrainError(f"{name} holds no checkpoint. Train with Trainer(checkpoint=...) first.")
    if not best:
        return last
    ranked = decode(last.state["hooks"].get("Checkpoints", {}).get("best", []), {})
    if not ranked:
        raise PolytrainError(
            f"{name} kept no best checkpoint, so take its last one. A recipe keeps one if it is evaluated, and a "
            "Trainer with hooks.Checkpoints(best=METRIC)."
        )
    if ranked[0][0] not in steps:
        raise PolytrainError(
            f"{name} does not hold its best checkpoint, of step {ranked[0][0]}. If it was resumed from another run, load "
            "that one."
        )
    if ranked[0][0] == last.step:
        return last
    del last  # or both would be in memory
    return load(ranked[0][0])


def read(source: Source, best: bool = False) -> Found:
    # A store may derive from dict.
    if isinstance(source, Mapping) and not hasattr(source, "set_aside"):
        return Found("the dict", {name: as_numpy(value) for name, value in source.items()})
    if not isinstance(source, (str, os.PathLike)):
        if not hasattr(source, "steps"):
            raise PolytrainError(
                f"Cannot load weights from a {type(source).__name__}. Give a path, a hub name, a dict of arrays or a "
                "checkpoint store."
            )
        store = CheckedStore(source)
        snapshot = _last_or_best(str(store), store.steps(), store.load, best)
        return Found(store.name, snapshot.weights, snapshot.state["phase"])
    name = os.fspath(source)
    if files := files_of(source):
        return Found(name, read_files(files, None))
    snapshot = find_checkpoint(AnyPath.of(name), with_training=False, best=best)
    return Found(name, snapshot.weights, snapshot.state["phase"])


def files_of(source: Location) -> list[AnyPath]:
    """The files of a hub name, of a folder laid out as the hub does it, or the file itself. A run has none."""
    name = os.fspath(source)
    if isinstance(source, str) and _is_hub_name(name):
        return _download(name.removeprefix("hf://"))
    path = AnyPath.of(name)
    if path.is_file():
        return [path]
    if not path.exists():
        raise PolytrainError(f"{name} does not exist. Give a run's folder, a weights file or a hub name.")
    if (path / MANIFEST).exists() or FolderStore(path / CHECKPOINTS).steps():
        return []
    if (path / _SINGLE_FILE).is_file():
        return [path / _SINGLE_FILE]
    return [path / own for own in _indexed(path / _INDEX)] if (path / _INDEX).is_file() else []


def _indexed(index: AnyPath) -> list[str]:
    try:
        names = sorted(set(json.loads(index.read(2**27))["weight_map"].values()))
        if names and all(re.fullmatch(r"[\w-][\w.-]*", name) for name in names):
            return names
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        pass
    raise PolytrainError(f"{index} has no weight_map of the files beside it. Save or download the model again.")


def read_files(files: list[AnyPath], select: tensors.Selection | None) -> dict[str, np.ndarray]:
    return {name: array for file in files for name, array in _read_file(file, select).items()}


def _is_hub_name(name: str) -> bool:
    """A mistyped path into a folder that exists is not sent to the hub."""
    if name.startswith("hf://"):
        return True
    return (
        bool(_HUB_NAME.fullmatch(name)) and not name.endswith(_FILE_SUFFIXES) and not Path(name).parent.exists()
    )


def _download(name: str) -> list[AnyPath]:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.utils import EntryNotFoundError

    def cached(file: str) -> str | None:
        return found if isinstance(found := try_to_load_from_cache(name, file), str) else None

    def fetched(file: str) -> AnyPath:
        return AnyPath(cached(file) or hf_hub_download(name, file))

    try:
        if cached(_SINGLE_FILE) or not cached(_INDEX):
            with suppress(EntryNotFoundError):  # a large model comes in several files
                return [fetched(_SINGLE_FILE)]
        return list(map(fetched, _indexed(fetched(_INDEX))))
    except PolytrainError:
        raise
    except Exception as error:
        raise PolytrainError(
            f"{name} is not a path here, and the Hugging Face hub did not give its {_SINGLE_FILE} "
            f"({type(error).__name__}). Check the name and the connection, or give a local file."
        ) from error


def _read_file(file: AnyPath, select: tensors.Selection | None = None) -> dict[str, np.ndarray]:
    try:
        try:
            with file.streaming() as stream:
                return tensors.read(stream, file.size(), select)
        except ValueError as error:
            cause = str(error)
        for adapter in backends.adapters().values():
            if (arrays := _read_by(adapter, file)) is not None:
                return arrays
    except OSError as error:
        raise PolytrainError(f"Cannot read {file}: {error.strerror or 'it is missing'}.") from None
    raise PolytrainError(f"{file} is neither a whole safetensors file ({cause}) nor a torch state dict.")


def _read_by(adapter: Any, file: AnyPath) -> dict[str, np.ndarray] | None:
    """An adapter that can read from a stream spares a copy of the whole file."""
    if not hasattr(adapter, "stream_weights"):
        return adapter.read_weights(file.read(), str(file))
    with file.streaming() as stream:
        return adapter.stream_weights(stream, str(file))
