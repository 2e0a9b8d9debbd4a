"""The default store: a folder for each checkpoint, on a disk or an object store."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import IO, Any

from polytrain.checkpoint import format, frozen
from polytrain.checkpoint.format import FILES, MANIFEST, DamagedCheckpoint
from polytrain.checkpoint.snapshot import Snapshot
from polytrain.errors import PolytrainError, warn
from polytrain.storage import writing
from polytrain.storage.paths import AnyPath, read_json

_TEMPORARY, _REPLACED = ".partial-", ".replaced-"
_NAME = re.compile(r"step-(\d{8}|[1-9]\d{8,})")
_PARTIAL = re.compile(re.escape(_TEMPORARY) + _NAME.pattern)
_SET_ASIDE = re.compile(_NAME.pattern + r"\.set-aside-\d+")
_SHARD = re.compile(r"(weights|training)-\d{5,}-of-\d{5,}\.safetensors")
_RECEIPT = re.compile(r"\.receipt-\d{5,}\.json")

Reader = Callable[[AnyPath, bool], Snapshot]
"""Reads the checkpoint in a folder, with or without the arrays that only training needs."""


def shard_name(part: str, index: int, count: int) -> str:
    return f"{part}-{index:05d}-of-{count:05d}.safetensors"


def receipt_name(index: int) -> str:
    return f".receipt-{index:05d}.json"


@dataclass
class ShardedSnapshot(Snapshot):
    """What is left to write once each process has written its shards, which `sets` lists as the manifest does."""

    sets: list[dict[str, Any]]


class FolderStore:
    """On a disk, a checkpoint is written under a temporary name and renamed. An object store has no atomic rename,
    so there the manifest is written last and deleted first, and a folder without one does not count.

    Only a checkpoint's own files are ever moved or deleted. `prepare` is called before each try at a save.
    """

    def __init__(self, root: AnyPath, prepare: Callable[[], None] = lambda: None) -> None:
        self.root, self._prepare = root, prepare

    @property
    def frozen(self) -> frozen.FrozenFiles:
        return frozen.FrozenFiles(self.root)

    def at(self, step: int) -> AnyPath:
        return self.root / f"step-{step:08d}"

    def steps(self) -> list[int]:
        # On a disk, one that has lost its manifest counts, so that it is reported as damaged.
        signs = FILES if self.root.is_local else (MANIFEST,)
        found = sorted(int(match[1]) for name in self.root.names() if (match := _NAME.fullmatch(name)))
        return [step for step in found if any((self.at(step) / name).exists() for name in signs)]

    def save(self, snapshot: Snapshot) -> str:
        try:
            return writing.patiently(lambda: self._save(snapshot))
        except Exception as error:
            raise PolytrainError(
                f"Could not save {self.at(snapshot.step)}: {getattr(error, 'strerror', None) or error}. The earlier "
                "checkpoints are whole. Free some space or mend the access to it, then resume."
            ) from error

    def require_room(self, size: int) -> None:
        """Refuse a disk that cannot take `size` bytes. An object store has shown its state by taking the lease."""
        if not self.root.is_local:
            return
        folder = Path(self.root.path) if os.path.lexists(self.root.path) else Path(self.root.path).parent
        try:
            with tempfile.TemporaryFile(dir=folder, prefix=_TEMPORARY, buffering=0) as file:
                file.write(b"0")
            usage = shutil.disk_usage(folder)
        except OSError as error:
            raise PolytrainError(
                f"No checkpoint could be saved in {self.root}: {error.strerror}. Mend that, or choose another folder."
            ) from error
        # Some mounts report no sizes at all.
        if usage.total and usage.free < size:
            raise PolytrainError(
                f"A checkpoint needs at least {size / 1e6:.1f} MB, and {self.root} has {usage.free / 1e6:.1f} MB free. "
                "Free some space, or choose another folder."
            )

    def being_written(self, step: int) -> AnyPath:
        return self._partial(step) if self.root.is_local else self.at(step)

    def begin(self, step: int) -> None:
        """Before anything of a checkpoint is written."""
        self._prepare()
        if not self.root.is_local:
            self._make_room(step)

    def _save(self, snapshot: Snapshot) -> str:
        sets = snapshot.sets if isinstance(snapshot, ShardedSnapshot) else []
        shards = {name: listing for own in sets for name, listing in own["files"].items()}
        self._prepare()
        final, folder = self.at(snapshot.step), self.being_written(snapshot.step)

        def write_file(name: str, chunks: format.Chunks) -> None:
            for earlier in (*FILES[:-1], *filter(_SHARD.fullmatch, shards)) if name == MANIFEST else ():
                (folder / earlier).size()  # raises if the run's folder was moved between two files
            _write(folder / name, chunks)

        try:
            needs = {name: listing for name, listing in shards.items() if frozen.NAME.fullmatch(name)}
            if isinstance(snapshot, frozen.SharingSnapshot):
                needs = self.frozen.store(snapshot)
            if not self.root.is_local:
                self._make_room(snapshot.step)
            format.write(write_file, snapshot.state, snapshot.weights, snapshot.training, needs, sets)
            if self.root.is_local:
                _sync_folder(folder)
                self._make_room(snapshot.step)
                _move(folder, final)
                _sync_folder(self.root)
        except Exception:
            with suppress(Exception):
                # Another try needs the shards. The next start removes them.
                if not sets and (self.root.is_local or not (final / MANIFEST).exists()):
                    _remove(folder)
            raise
        finally:
            with suppress(Exception):  # the next start does it
                self.recover()
        return str(final)

    def _make_room(self, step: int) -> None:
        """A step that is saved again keeps its first checkpoint under another name, until the second is whole."""
        if step not in self.steps():
            return
        if self.at(step).is_link() or not is_checkpoint(self.at(step)):
            self.set_aside(step)
        else:
            _move(self.at(step), self.root / (_REPLACED + self.at(step).name))

    def recover(self) -> None:
        """Finish or undo the replacing of a checkpoint. Only the run that holds the folder may call this."""
        for name in self.root.names():
            if name.startswith(_REPLACED) and _NAME.fullmatch(usual := name.removeprefix(_REPLACED)):
                if all((self.root / usual / file).exists() for file in FILES):
                    _remove(self.root / name)
                else:
                    _move(self.root / name, self.root / usual)

    def _partial(self, step: int) -> AnyPath:
        return self.root / (_TEMPORARY + self.at(step).name)

    def load(self, step: int, with_training: bool = True) -> Snapshot:
        return read_checkpoint(self.at(step), with_training)

    def delete(self, step: int) -> None:
        """Leaves one that is linked from elsewhere, or that no manifest shows to be a checkpoint."""
        folder = self.at(step)
        if folder.is_link() or not is_checkpoint(folder):
            return
        # What a full disk or a moved folder leaves here, the next pruning or start takes.
        with suppress(OSError):
            _remove(_move(folder, self._partial(step)) if self.root.is_local else folder)
        self.frozen.remove_unneeded()

    def set_aside(self, step: int) -> str:
        folder = self.at(step)
        names = (self.root / f"{folder.name}.set-aside-{number}" for number in count(1))
        return str(_move(folder, next(name for name in names if not name.exists())))

    def remove_partial(self) -> None:
        """Delete what a killed run left half written. Only the run that holds the folder may call this."""
        for name in self.root.names():
            is_unfinished = not self.root.is_local and _NAME.fullmatch(name)
            if _PARTIAL.fullmatch(name) or (is_unfinished and not (self.root / name / MANIFEST).exists()):
                _remove(self.root / name)
        self.frozen.remove_unneeded()

    def clear(self) -> None:
        """Delete every checkpoint. What only looks like one is set aside, so that no run goes on from it."""
        self.remove_partial()
        for name in self.root.names():
            if _SET_ASIDE.fullmatch(name) and is_checkpoint(self.root / name):
                _remove(self.root / name)
        for step in self.steps():
            self.delete(step)
        for step in self.steps():
            warn(f"{self.at(step)} is not as polytrain wrote it, so it is kept, as {self.set_aside(step)}.")
        self.frozen.remove_unneeded()
        self.root.remove_if_empty()

    def link_from(self, other: "FolderStore") -> None:
        """Take on the checkpoints of another store on the same disk, as hard links, which need no space."""
        for step in other.steps():
            with suppress(OSError):
                Path(self._partial(step).path).mkdir(parents=True)
                for name in _own_files(other.at(step)):
                    os.link((other.at(step) / name).path, (self._partial(step) / name).path)
                self._partial(step).move(self.at(step))
        for name in other.frozen.names():
            with suppress(OSError):
                os.link((other.root / name).path, (self.root / name).path)


def is_checkpoint(folder: AnyPath) -> bool:
    manifest = read_json(folder / MANIFEST)
    return isinstance(manifest, dict) and {"format", "polytrain"} <= manifest.keys()


def _own_files(folder: AnyPath) -> list[str]:
    """The names that a checkpoint's files have there, with the manifest last."""
    return [*(name for name in folder.names() if _SHARD.fullmatch(name) or _RECEIPT.fullmatch(name)), *FILES]


def _move(folder: AnyPath, target: AnyPath) -> AnyPath:
    """At one stroke where that can be done. The user's files in either folder stay where they are."""
    is_whole = folder.is_link() or set(folder.names()) <= set(_own_files(folder))
    if folder.is_local and is_whole and not target.names():
        return folder.move(target)
    if target.is_local:
        Path(target.path).mkdir(exist_ok=True)
    for name in _own_files(folder):
        if (folder / name).is_file():
            (folder / name).move(target / name)
    folder.remove_if_empty()
    return target


def _remove(folder: AnyPath) -> None:
    if not folder.is_link():
        for name in reversed(_own_files(folder)):
            if (folder / name).is_file():
                (folder / name).remove()
        folder.remove_if_empty()


def read_checkpoint(
    folder: AnyPath, with_training: bool = True, select: format.Selection | None = None
) -> Snapshot:
    def open_file(name: str) -> tuple[IO[bytes], int]:
        file = folder / name
        is_inside = name in FILES or _SHARD.fullmatch(name)
        if not is_inside and not frozen.NAME.fullmatch(name):
            raise ValueError(f"it needs {name!r}")
        if not is_inside and not file.is_file():
            file = _parent(folder) / name
            if not file.is_file():
                raise DamagedCheckpoint(
                    f"The checkpoint {folder} keeps its frozen weights in {name}, which is neither in it nor beside it. "
                    "Copy that file too, from the run's checkpoints folder."
                )
        if not file.is_file():
            raise FileNotFoundError(name)
        # A shard is read in ranges that are known beforehand.
        return file.reading() if _SHARD.fullmatch(name) else file.streaming(), file.size()

    return Snapshot(*format.read(open_file, f"The checkpoint {folder}", with_training, select))


def files_needed(folder: AnyPath) -> list[AnyPath]:
    """A checkpoint's own files and those beside it. Together in one folder, they are a whole checkpoint."""
    beside = json.loads((folder / MANIFEST).read()).get("needs", {})
    return [*(_parent(folder) / name for name in beside), *(folder / name for name in _own_files(folder))]


def _parent(folder: AnyPath) -> AnyPath:
    path = str(Path(folder.path).resolve().parent) if folder.is_local else folder.path.rpartition("/")[0]
    return AnyPath(path, folder.remote)


def _write(file: AnyPath, chunks: format.Chunks) -> None:
    with file.writing() as stream:
        stream.writelines(chunks)


def _sync_folder(folder: AnyPath) -> None:
    # Windows and some network file systems cannot sync a folder.
    with suppress(OSError):
        descriptor = os.open(folder.path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
