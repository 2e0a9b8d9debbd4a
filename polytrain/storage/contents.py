"""Which files in a folder polytrain wrote. No others are ever deleted or replaced."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path, PurePosixPath

from polytrain.errors import warn
from polytrain.migration import folders
from polytrain.storage.paths import AnyPath, as_any_path, read_json
from polytrain.version import __version__

RUN, EXPORT, PREDICTIONS = ".polytrain-run", ".polytrain-export", ".polytrain-predictions"
"""The files that hold an inventory. One folder can have several. A checkpoint's files are listed by its manifest."""
_MIGRATIONS = {RUN: folders.run_files, EXPORT: folders.export_files}


class Inventory:
    """The paths of the files that polytrain wrote below a folder.

    One that is listed with its checksum becomes the user's once they edit it.
    """

    def __init__(self, folder: AnyPath | Path, kind: str) -> None:
        self.folder = as_any_path(folder)
        self.file = self.folder / kind
        listed = _listed(self.folder, kind)
        self.exists = listed is not None
        self.checksums = {name: checksum for name, checksum in (listed or {}).items() if _stays_inside(name)}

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


def _listed(folder: AnyPath, kind: str) -> dict[str, str | None] | None:
    match read_json(folder / kind):
        case {"files": dict(checksums)}:
            return checksums
    with suppress(OSError):
        if kind in _MIGRATIONS and (names := _MIGRATIONS[kind](folder)) is not None:
            return dict.fromkeys(names)
    return None


def _stays_inside(name: str) -> bool:
    """A folder may come from a stranger, and its inventory with it."""
    path = Path(name)
    return bool(path.parts) and not path.anchor and ".." not in path.parts and "\0" not in name


def checksum_of(content: bytes | AnyPath | Path) -> str:
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()
    with as_any_path(content).streaming() as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()  # type: ignore[call-overload]


def is_run(folder: AnyPath | Path) -> bool:
    return Inventory(folder, RUN).exists


def is_output(folder: Path) -> bool:
    """Whether the folder is a run or an export, or holds only what `predict` wrote."""
    if is_run(folder) or Inventory(folder, EXPORT).exists:
        return True
    results = Inventory(folder, PREDICTIONS)
    return results.exists and all(
        name.startswith(".") or name in results.checksums for name in results.folder.names()
    )


def free_name(name: str, is_users: Callable[[str], bool], folder: AnyPath) -> str:
    """`name`, or with a warning the first of `NAME-2`, `NAME-3`... that the user has no file under."""
    if not is_users(name):
        return name
    path = PurePosixPath(name)
    numbered = (str(path.with_stem(f"{path.stem}-{number}")) for number in count(2))
    chosen = next(other for other in numbered if not is_users(other))
    warn(f"{folder / name} is not as polytrain wrote it, so it is kept, and the run writes {chosen}.")
    return chosen
