"""Which files in a folder polytrain wrote. No others are ever deleted or replaced."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path, PurePosixPath

from polytrain.errors import warn
from polytrain.storage import legacy
from polytrain.storage.paths import AnyPath
from polytrain.version import __version__

RUN, EXPORT, PREDICTIONS = ".polytrain-run", ".polytrain-export", ".polytrain-predictions"
"""The files that hold an inventory. One folder can have several."""


class Inventory:
    """The paths of the files that polytrain wrote below a folder.

    One that is listed with its checksum becomes the user's once they edit it.
    """

    def __init__(self, folder: AnyPath | Path, kind: str) -> None:
        self.folder = _as_any_path(folder)
        self.file = self.folder / kind
        self.checksums: dict[str, str | None] = {}
        self.exists = False
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
            listed = json.loads(self.file.read())["files"]
            self.checksums = {name: checksum for name, checksum in listed.items() if _stays_inside(name)}
            self.exists = True

    def add(self, name: str, checksum: str | None = None) -> None:
        self.checksums[name] = checksum

    def owns(self, name: str) -> bool:
        """Whether the file is there, and is polytrain's. polytrain makes no links."""
        file = self.folder / name
        if name not in self.checksums or file.is_link() or not file.is_file():
            return False
        return self.checksums[name] is None or self.checksums[name] == checksum_of(file)

    def remove_files(self) -> None:
        """Delete the listed files and the folders that this empties, but nothing that a link leads to."""
        for name in self.checksums:
            parents = [self.folder / parent.as_posix() for parent in PurePosixPath(name).parents[:-1]]
            if self.owns(name) and not any(parent.is_link() for parent in parents):
                (self.folder / name).remove()
                for parent in parents:
                    parent.remove_if_empty()
        self.checksums = {}

    def to_bytes(self) -> bytes:
        return json.dumps({"polytrain": __version__, "files": self.checksums}, indent=1).encode()

    def save(self) -> None:
        self.file.replace(self.to_bytes())


def checksum_of(content: bytes | AnyPath | Path) -> str:
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()
    digest = hashlib.sha256()
    with _as_any_path(content).streaming() as stream:
        while piece := stream.read(2**20):
            digest.update(piece)
    return digest.hexdigest()


def is_run(folder: AnyPath | Path) -> bool:
    """Whether polytrain, of any version, has trained into this folder."""
    return Inventory(folder, RUN).exists or legacy.is_run(_as_any_path(folder))


def run_inventory(folder: AnyPath) -> Inventory:
    """A run's files, but for its checkpoints, whose manifests list their own."""
    inventory = Inventory(folder, RUN)
    if not inventory.exists and legacy.is_run(folder):
        inventory.checksums = dict.fromkeys(legacy.run_files(folder))
    return inventory


def free_name(name: str, is_users: Callable[[str], bool], folder: AnyPath) -> str:
    """`name`, or with a warning the first of `NAME-2`, `NAME-3`... that the user has no file under."""
    if not is_users(name):
        return name
    path = PurePosixPath(name)
    numbered = (str(path.with_stem(f"{path.stem}-{number}")) for number in count(2))
    chosen = next(own for own in numbered if not is_users(own))
    warn(f"{folder / name} is not as polytrain wrote it, so it is kept, and the run writes {chosen}.")
    return chosen


def is_output(folder: Path) -> bool:
    """Whether the folder is a run or an export, or holds only what `predict` wrote."""
    if is_run(folder) or Inventory(folder, EXPORT).exists or legacy.export_files(folder):
        return True
    results = Inventory(folder, PREDICTIONS)
    return results.exists and all(
        name.startswith(".") or name in results.checksums for name in results.folder.names()
    )


def _as_any_path(path: AnyPath | Path) -> AnyPath:
    return path if isinstance(path, AnyPath) else AnyPath(os.fspath(path))


def _stays_inside(name: str) -> bool:
    """A folder may come from a stranger, and its inventory with it."""
    path = Path(name)
    return bool(path.parts) and not path.anchor and ".." not in path.parts and "\0" not in name
