"""Checkpoints as folders of safetensors and JSON, on a disk or an object store. See docs/checkpoints.md."""

import hashlib
import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import count
from typing import Any

from polytrain import __version__
from polytrain.checkpoint import tensors
from polytrain.checkpoint.snapshot import Snapshot
from polytrain.errors import PolytrainError, warn
from polytrain.runs.places import Place

FORMAT = 1
MANIFEST = "manifest.json"
_STATE, _WEIGHTS, _TRAINING = "state.json", "weights.safetensors", "training.safetensors"
_NAME = re.compile(r"step-(\d+)")
_TEMPORARY = ".partial-"


class DamagedCheckpoint(PolytrainError):
    """A checkpoint is not as it was written."""


class CheckpointStore:
    """On a disk, a checkpoint is written under a temporary name and renamed. An object store has no atomic rename,
    so there the manifest is written last and deleted first, and a folder without one does not count.
    """

    def __init__(self, place: Place) -> None:
        self.place = place

    def at(self, step: int) -> Place:
        return self.place / f"step-{step:08d}"

    def steps(self) -> list[int]:
        found = sorted(int(match[1]) for name in self.place.names() if (match := _NAME.fullmatch(name)))
        return found if self.place.is_local else [step for step in found if (self.at(step) / MANIFEST).exists()]

    def save(self, snapshot: Snapshot) -> str:
        final = self.at(snapshot.step)
        folder = self.place / (_TEMPORARY + final.name) if self.place.is_local else final
        contents = {
            _WEIGHTS: tensors.to_chunks(snapshot.weights),
            _TRAINING: tensors.to_chunks(snapshot.training),
            _STATE: [json.dumps(snapshot.state, indent=1, allow_nan=False).encode()],
        }
        try:
            files = {name: _write(folder / name, chunks) for name, chunks in contents.items()}
            manifest = {"format": FORMAT, "polytrain": __version__, "files": files}
            _write(folder / MANIFEST, [json.dumps(manifest, indent=1).encode()])
            if self.place.is_local:
                _sync_folder(folder)
                folder.move(final)
                _sync_folder(self.place)
        except Exception as error:
            with suppress(Exception):
                folder.remove()
            raise PolytrainError(
                f"Could not save {final}: {getattr(error, 'strerror', None) or error}. The earlier checkpoints are "
                "whole. Free some space or mend the access to it, then resume."
            ) from error
        return str(final)

    def load(self, step: int) -> Snapshot:
        return read_checkpoint(self.at(step))

    def delete(self, step: int) -> None:
        folder = self.at(step)
        if self.place.is_local:
            folder = folder.move(self.place / (_TEMPORARY + folder.name))
        else:
            (folder / MANIFEST).remove()
        folder.remove()

    def set_aside(self, step: int) -> str:
        folder = self.at(step)
        names = (self.place / f"{folder.name}.set-aside-{number}" for number in count(1))
        return str(folder.move(next(name for name in names if not name.exists())))

    def remove_partial(self) -> None:
        """Delete what a killed run left half written. Only the run that holds the folder may call this."""
        complete = {self.at(step).name for step in self.steps()}
        for name in self.place.names():
            if name.startswith(_TEMPORARY) or (_NAME.fullmatch(name) and name not in complete):
                (self.place / name).remove()

    def latest(self, with_training: bool = True) -> Snapshot | None:
        """The newest checkpoint that is whole, with a warning for each newer one that is not."""
        damage = []
        for step in reversed(self.steps()):
            try:
                snapshot = read_checkpoint(self.at(step), with_training)
            except DamagedCheckpoint as error:
                damage.append(str(error))
                continue
            for message in damage:
                warn(f"{message} Using {self.at(step)}.")
            return snapshot
        if damage:
            raise DamagedCheckpoint(
                f"{' '.join(damage)} No other is left: restore a copy, or start the run again."
            )
        return None


def read_checkpoint(folder: Place, with_training: bool = True) -> Snapshot:
    try:
        manifest = json.loads((folder / MANIFEST).read())
        if manifest["format"] > FORMAT:
            raise PolytrainError(
                f"{folder} has the checkpoint format {manifest['format']}, and polytrain {__version__} reads formats "
                f"up to {FORMAT}. Upgrade polytrain to {manifest.get('polytrain', 'a later version')}."
            )
        state = json.loads(_read(folder, _STATE, manifest))
        weights = tensors.from_bytes(_read(folder, _WEIGHTS, manifest))
        training = tensors.from_bytes(_read(folder, _TRAINING, manifest)) if with_training else {}
        return Snapshot(state["step"], state, weights, training)
    except FileNotFoundError as error:
        raise DamagedCheckpoint(f"The checkpoint {folder} is damaged: {error} is missing.") from None
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        cause = error if isinstance(error, _Mismatch) else f"its files cannot be parsed ({error!r})"
        raise DamagedCheckpoint(f"The checkpoint {folder} is damaged: {cause}.") from None


class _Mismatch(ValueError):
    pass


def _read(folder: Place, name: str, manifest: dict[str, Any]) -> bytes:
    content = (folder / name).read()
    if hashlib.sha256(content).hexdigest() != manifest["files"][name]["sha256"]:
        raise _Mismatch(f"{name} does not match its checksum")
    return content


def _write(file: Place, chunks: Iterable[bytes | memoryview]) -> dict[str, Any]:
    digest, size = hashlib.sha256(), 0
    with file.writing() as stream:
        for chunk in chunks:
            digest.update(chunk)
            stream.write(chunk)
            size += len(chunk)
    return {"bytes": size, "sha256": digest.hexdigest()}


def _sync_folder(folder: Place) -> None:
    # Windows and some network file systems cannot sync a folder.
    with suppress(OSError):
        descriptor = os.open(folder.path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
