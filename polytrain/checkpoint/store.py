"""The default store: a folder for each checkpoint, on a disk or an object store."""

import os
import re
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count

from polytrain.checkpoint import folders, format
from polytrain.checkpoint.folders import is_checkpoint, read_checkpoint
from polytrain.checkpoint.format import FILES, MANIFEST
from polytrain.checkpoint.frozen import FrozenFiles, SharingSnapshot
from polytrain.checkpoint.shards import ShardSet
from polytrain.checkpoint.snapshot import Snapshot
from polytrain.errors import PolytrainError, warn
from polytrain.storage.paths import PARTIAL, AnyPath
from polytrain.storage.writing import with_retries, write_error

_REPLACED = ".replaced-"
_NAME = r"step-(\d{8}|[1-9]\d{8,})"


@dataclass
class ShardedSnapshot(Snapshot):
    """What is left to write once each process has written its shards."""

    sets: list[ShardSet]


class FolderStore:
    """On a disk, a checkpoint is written under a temporary name and renamed. An object store has no atomic rename,
    so there the manifest is written last and deleted first, and a folder without one does not count.

    Only a checkpoint's own files are ever moved or deleted. `prepare` is called before each try at a save.
    """

    def __init__(self, root: AnyPath, prepare: Callable[[], None] = lambda: None) -> None:
        self.root, self._prepare, self.frozen = root, prepare, FrozenFiles(root)

    def at(self, step: int, prefix: str = "") -> AnyPath:
        return self.root / f"{prefix}step-{step:08d}"

    def being_written(self, step: int) -> AnyPath:
        return self.at(step, PARTIAL if self.root.is_local else "")

    def _named(self, prefix: str = "", suffix: str = "") -> list[tuple[int, AnyPath]]:
        """The folders whose names are a step's between these two patterns, with their steps."""
        matches = (re.fullmatch(prefix + _NAME + suffix, name) for name in self.root.names())
        return [(int(match[1]), self.root / match[0]) for match in matches if match]

    def steps(self) -> list[int]:
        # On a disk, one that has lost its manifest counts, so that it is reported as damaged.
        signs = FILES if self.root.is_local else (MANIFEST,)
        return sorted(step for step, folder in self._named() if any((folder / name).exists() for name in signs))

    def load(self, step: int) -> Snapshot:
        return read_checkpoint(self.at(step))

    def require_room(self, size: int) -> None:
        """Refuse a disk that cannot take `size` bytes. An object store has shown its state by taking the lease."""
        if not self.root.is_local:
            return
        folder = self.root.path if os.path.lexists(self.root.path) else self.root.parent.path
        try:
            with tempfile.TemporaryFile(dir=folder, prefix=PARTIAL, buffering=0) as file:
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

    def save(self, snapshot: Snapshot) -> str:
        try:
            with_retries(lambda: self._save(snapshot))
        except Exception as error:
            raise save_error(f"Could not save {self.at(snapshot.step)}", error) from error
        return str(self.at(snapshot.step))

    def begin(self, step: int) -> None:
        """Before anything of a checkpoint is written."""
        self._prepare()
        if not self.root.is_local:
            self._make_room(step)

    def _save(self, snapshot: Snapshot) -> None:
        sets = snapshot.sets if isinstance(snapshot, ShardedSnapshot) else []
        shards = {name: listing for shard_set in sets for name, listing in shard_set["files"].items()}
        needs = {name: listing for name, listing in shards.items() if folders.FROZEN.fullmatch(name)}
        folder = self.being_written(snapshot.step)

        def write_file(name: str, chunks: format.Chunks) -> None:
            for earlier in (*FILES[:-1], *(shards.keys() - needs.keys())) if name == MANIFEST else ():
                (folder / earlier).size()  # raises if the folder was moved between two files
            _write(folder / name, chunks)

        self._prepare()
        try:
            if isinstance(snapshot, SharingSnapshot):
                needs = self.frozen.store(snapshot)
            if not self.root.is_local:
                self._make_room(snapshot.step)
            format.write(write_file, snapshot.state, snapshot.weights, snapshot.training, needs, sets)
            if self.root.is_local:
                folders.sync(folder)
                self._make_room(snapshot.step)
                folders.move(folder, self.at(snapshot.step))
                folders.sync(self.root)
        except Exception:
            with suppress(Exception):
                # Another try needs the shards. The next start removes them.
                if not sets and (self.root.is_local or not (folder / MANIFEST).exists()):
                    folders.remove(folder)
            raise
        finally:
            with suppress(Exception):  # the next start does it
                self.recover()

    def _make_room(self, step: int) -> None:
        """A step that is saved again keeps its first checkpoint under another name, until the second is whole."""
        if step in self.steps():
            if _is_deletable(self.at(step)):
                folders.move(self.at(step), self.at(step, _REPLACED))
            else:
                self.set_aside(step)

    def recover(self) -> None:
        """Finish or undo the replacing of a checkpoint. Only the run that holds the folder may call this."""
        for step, replaced in self._named(re.escape(_REPLACED)):
            if all((self.at(step) / name).exists() for name in FILES):
                folders.remove(replaced)
            else:
                folders.move(replaced, self.at(step))

    def delete(self, step: int) -> None:
        if _is_deletable(folder := self.at(step)):
            # What a full disk or a moved folder leaves here, the next pruning or start takes.
            with suppress(OSError):
                folders.remove(folders.move(folder, self.at(step, PARTIAL)) if folder.is_local else folder)
            self.frozen.remove_unneeded()

    def set_aside(self, step: int) -> str:
        places = (self.root / f"{self.at(step).name}.set-aside-{number}" for number in count(1))
        return str(folders.move(self.at(step), next(place for place in places if not place.exists())))

    def remove_partial(self) -> None:
        """Delete what a killed run left half written. Only the run that holds the folder may call this."""
        for _, folder in self._named(re.escape(PARTIAL) if self.root.is_local else ""):
            if self.root.is_local or not (folder / MANIFEST).exists():
                folders.remove(folder)
        self.frozen.remove_unneeded()

    def clear(self) -> None:
        """Delete every checkpoint. What only looks like one is set aside, so that no run goes on from it."""
        for _, folder in self._named(suffix=r"\.set-aside-\d+"):
            if _is_deletable(folder):
                folders.remove(folder)
        for step in self.steps():
            self.delete(step)
        for step in self.steps():
            warn(f"{self.at(step)} is not as polytrain wrote it, so it is kept, as {self.set_aside(step)}.")
        self.remove_partial()
        self.root.remove_if_empty()


def save_error(failure: str, error: Exception) -> PolytrainError:
    way_out = "The earlier checkpoints are whole. Free some space or mend the access to it, then resume."
    return PolytrainError(write_error(failure, error, way_out))


def _is_deletable(folder: AnyPath) -> bool:
    """Not one that is linked from elsewhere, or that no manifest shows to be a checkpoint."""
    return not folder.is_link() and is_checkpoint(folder)


def _write(file: AnyPath, chunks: format.Chunks) -> None:
    with file.writing() as stream:
        stream.writelines(chunks)
