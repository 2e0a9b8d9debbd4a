"""Reads weights from wherever they are kept."""

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from polytrain import backends
from polytrain.checkpoint import tensors
from polytrain.checkpoint.base import Checkpoint, latest
from polytrain.checkpoint.checked import CheckedStore
from polytrain.checkpoint.folders import CheckpointReader, read_checkpoint
from polytrain.checkpoint.format import MANIFEST, TRAINING
from polytrain.checkpoint.snapshot import Snapshot
from polytrain.checkpoint.store import FolderStore
from polytrain.data.loading.device_tensors import as_numpy
from polytrain.errors import PolytrainError, require_package
from polytrain.native.weights import ExtraState, plain_values
from polytrain.runs.folder import CHECKPOINTS
from polytrain.storage.paths import AnyPath, Location
from polytrain.storage.values import decode
from polytrain.utils.tree import Tree

_HUB_NAME = re.compile(r"[\w-][\w.-]*/[\w-][\w.-]*")
_FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".tar")

_SINGLE_FILE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_ADAPTER_FILES, ADAPTER_CONFIG = ("adapter_model.safetensors", "adapter_model.bin"), "adapter_config.json"

WeightSource = Location | Mapping[str, object] | Checkpoint


class FoundWeights(NamedTuple):
    source: str
    arrays: dict[str, Tree]
    """A state dict may hold other values too."""
    phase: str | None = None
    model_state: ExtraState | None = None
    """What a run's native model kept beside its weights. None for any other source."""


def find_checkpoint(
    path: AnyPath, *, with_training: bool = True, best: bool = False, read: CheckpointReader = read_checkpoint
) -> Snapshot:
    """The checkpoint at `path`, or the last or best one of the run there."""
    if (path / MANIFEST).exists() or (path.name.startswith("step-") and path.exists()):
        return read(path, with_training)
    store = FolderStore(path if path.name == CHECKPOINTS else path / CHECKPOINTS)
    if not (steps := store.steps()):
        cause = "holds no checkpoint" if path.exists() else "does not exist"
        raise PolytrainError(f"{path} {cause}. Give a run's folder, or one of the folders in its checkpoints/.")
    return _last_or_best(
        str(path), steps, lambda step: read(store.at(step), with_training), best, with_training
    )


def _last_or_best(
    name: str, steps: Sequence[int], load: Callable[[int], Snapshot], best: bool, resumes: bool = False
) -> Snapshot:
    if (last := latest(steps, load, resumes=resumes)) is None:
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


def read(source: WeightSource, best: bool = False) -> FoundWeights:
    # A store may derive from dict.
    if isinstance(source, Mapping) and not hasattr(source, "set_aside"):
        notes = backends.ask(lambda backend: backend.state_dict_notes(source)) or {}
        values = plain_values(
            {**source, **notes}, lambda value: as_numpy(value) if hasattr(value, "shape") else value
        )
        return FoundWeights("the dict", {name: _as_weight(name, value) for name, value in values.items()})
    if not isinstance(source, (str, os.PathLike)):
        if not hasattr(source, "steps"):
            raise PolytrainError(
                f"Cannot load weights from a {type(source).__name__}. Give a path, a hub name, a dict of arrays or a "
                "checkpoint store."
            )
        store = CheckedStore(source)
        snapshot = _last_or_best(str(store), store.steps(), store.load, best)
        model_state = decode(snapshot.state.get("model_state", {}), snapshot.training)
        return FoundWeights(store.name, snapshot.weights, snapshot.state["phase"], model_state)
    name = os.fspath(source)
    if files := files_of(source):
        return FoundWeights(name, read_files(files, None))
    snapshot = find_checkpoint(AnyPath.of(name), with_training=False, best=best)
    return FoundWeights(name, snapshot.weights, snapshot.state["phase"], model_state_of(name, best, snapshot))


def _as_weight(name: str, value: object) -> object:
    """A dict may give a weight as plain numbers."""
    is_numbers = isinstance(value, (list, tuple, int, float)) and not name.endswith("_extra_state")
    with suppress(ValueError):
        if is_numbers and (array := np.asarray(value)).dtype.kind in "biufc":
            return array
    return value


def model_state_of(name: str, best: bool, snapshot: Snapshot) -> ExtraState:
    """Its arrays lie among the optimizer's, which `snapshot` was read without."""

    def select(part: str, path: str, shape: tuple[int, ...]) -> range | None:
        return None if part == TRAINING and path.startswith("model_state/") else range(0)

    with suppress(KeyError):
        return decode(snapshot.state.get("model_state", {}), {})
    again = find_checkpoint(
        AnyPath.of(name), best=best, read=lambda folder, _: read_checkpoint(folder, True, select)
    )
    return decode(again.state["model_state"], again.training)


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
    if (path / _INDEX).is_file() and not (path / _SINGLE_FILE).is_file():
        return [path / file for file in _indexed(path / _INDEX)]
    return [path / file for file in (_SINGLE_FILE, *_ADAPTER_FILES) if (path / file).is_file()][:1]


def adapter_config(source: WeightSource) -> dict[str, object]:
    """Empty unless the source is a PEFT adapter that has its configuration beside it."""
    files = files_of(source) if isinstance(source, (str, os.PathLike)) else []
    if not files or not files[0].name.startswith("adapter_model."):
        return {}
    file = AnyPath.of(str(files[0]).removesuffix(files[0].name) + ADAPTER_CONFIG)
    try:
        return dict(json.loads(file.read(2**24))) if file.is_file() else {}
    except (OSError, ValueError, TypeError, RecursionError):
        raise PolytrainError(f"{file} cannot be read. Save the adapter again.") from None


def _indexed(index: AnyPath) -> list[str]:
    try:
        names = sorted(set(json.loads(index.read(2**27))["weight_map"].values()))
        if names and all(re.fullmatch(r"[\w-][\w.-]*", name) for name in names):
            return names
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        pass
    raise PolytrainError(f"{index} has no weight_map of the files beside it. Save or download the model again.")


def read_files(files: list[AnyPath], select: tensors.RowChoice | None) -> dict[str, np.ndarray]:
    return {name: array for file in files for name, array in _read_file(file, select).items()}


def _is_hub_name(name: str) -> bool:
    """A mistyped path into a folder that exists is not sent to the hub."""
    if name.startswith("hf://"):
        return True
    return (
        bool(_HUB_NAME.fullmatch(name)) and not name.endswith(_FILE_SUFFIXES) and not Path(name).parent.exists()
    )


def _download(name: str) -> list[AnyPath]:
    require_package("huggingface_hub", f"Loading {name} from the hub", "recipes")
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.utils import EntryNotFoundError

    def cached(file: str) -> str | None:
        return found if isinstance(found := try_to_load_from_cache(name, file), str) else None

    def fetched(file: str) -> AnyPath:
        return AnyPath(cached(file) or hf_hub_download(name, file))

    def all_of(kind: str) -> list[AnyPath]:
        if kind in _ADAPTER_FILES:
            fetched(ADAPTER_CONFIG)
        return list(map(fetched, _indexed(fetched(kind)) if kind == _INDEX else [kind]))

    try:
        # A large model comes in several files. What is in the cache is tried first, as that needs no connection.
        kinds = sorted((_SINGLE_FILE, _INDEX, _ADAPTER_FILES[0]), key=lambda file: not cached(file))
        for kind in kinds[:-1]:
            with suppress(EntryNotFoundError):
                return all_of(kind)
        return all_of(kinds[-1])
    except PolytrainError:
        raise
    except Exception as error:
        raise PolytrainError(
            f"{name} is not a path here, and the Hugging Face hub did not give its {_SINGLE_FILE} "
            f"({type(error).__name__}). Check the name and the connection, or give a local file."
        ) from error


def _read_file(file: AnyPath, select: tensors.RowChoice | None = None) -> dict[str, np.ndarray]:
    try:
        try:
            with file.streaming() as stream:
                return tensors.read(stream, file.size(), select)
        except ValueError as error:
            cause = str(error)
        for adapter in backends.adapters().values():
            with file.streaming() as stream:
                if (arrays := adapter.read_weights(stream, str(file))) is not None:
                    return arrays
    except OSError as error:
        raise PolytrainError(f"Cannot read {file}: {error.strerror or 'it is missing'}.") from None
    raise PolytrainError(f"{file} is neither a whole safetensors file ({cause}) nor a torch state dict.")
