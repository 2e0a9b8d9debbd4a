"""A file or folder on a disk or, through fsspec, on an object store or a file server.

A disk is reached through pathlib, as fsspec neither syncs a file nor is quick to import.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from polytrain.storage import filesystems
from polytrain.storage.values import Json

Location = str | os.PathLike[str]
PARTIAL = ".partial-"
"""Starts the name of a file or folder that is still being written."""


@dataclass(frozen=True)
class AnyPath:
    path: str
    remote: filesystems.FileSystem = None
    """None on a disk."""

    @staticmethod
    def of(location: Location) -> AnyPath:
        text = os.fspath(location).removeprefix("file://")
        if "://" not in text:
            return AnyPath(str(Path(text).expanduser()))
        return AnyPath(text.rstrip("/"), filesystems.open_at(text))

    @property
    def is_local(self) -> bool:
        return self.remote is None

    @property
    def _has_folders(self) -> bool:
        """And so renames, which an object store lacks. fsspec's object stores are its asynchronous ones."""
        return self.is_local or not self.remote.async_impl

    @property
    def _key(self) -> str:
        return self.remote._strip_protocol(self.path)

    @property
    def name(self) -> str:
        return Path(self.path).name

    @property
    def parent(self) -> AnyPath:
        return AnyPath(
            str(Path(self.path).parent) if self.is_local else self.path.rpartition("/")[0], self.remote
        )

    def resolve(self) -> AnyPath:
        return AnyPath(str(Path(self.path).resolve())) if self.is_local else self

    def __str__(self) -> str:
        return self.path

    def __truediv__(self, name: str) -> AnyPath:
        return AnyPath(str(Path(self.path, name)) if self.is_local else f"{self.path}/{name}", self.remote)

    def exists(self) -> bool:
        return Path(self.path).exists() if self.is_local else self.remote.exists(self.path)

    def is_file(self) -> bool:
        return Path(self.path).is_file() if self.is_local else self.remote.isfile(self.path)

    def is_link(self) -> bool:
        return self.is_local and Path(self.path).is_symlink()

    def is_inside(self, folder: AnyPath) -> bool:
        """Whether this is `folder` or lies below it, once links are followed."""
        return Path(self.resolve().path).is_relative_to(folder.resolve().path)

    def size(self) -> int:
        return Path(self.path).stat().st_size if self.is_local else self.remote.size(self.path)

    def names(self) -> list[str]:
        """What a folder holds; nothing if it is absent."""
        try:
            if self.is_local:
                return [entry.name for entry in Path(self.path).iterdir()]
            # Without details, FTP lists names where the others list paths.
            return self._relative([entry["name"] for entry in self.remote.ls(self.path, detail=True)])
        except (FileNotFoundError, NotADirectoryError):
            return []

    def files(self) -> list[str]:
        """The paths of all files in and below a folder, relative to it."""
        if not self.is_local:
            return sorted(self._relative([key for key in self.remote.find(self.path) if not key.endswith("/")]))
        found = (
            Path(parent, name) for parent, _, names in os.walk(self.path, followlinks=True) for name in names
        )
        return sorted(path.relative_to(self.path).as_posix() for path in found)

    def _relative(self, keys: list[str]) -> list[str]:
        """Without the marker of the folder itself, which gcsfs lists."""
        start = len(self._key.strip("/")) + 1
        return [name for key in keys if (name := key.strip("/")[start:])]

    def reading(self) -> IO[bytes]:
        """For reading ranges."""
        if self.is_local:
            return Path(self.path).open("rb")
        return self.remote.open(self.path, "rb", cache_type="none")

    def streaming(self) -> IO[bytes]:
        """For reading from end to end. A store is asked for large blocks, which stay small beside the file."""
        if self.is_local:
            return self.reading()
        block = min(max(self.size() // 32, 2**20), 2**26)
        return self.remote.open(self.path, "rb", block_size=block, cache_type="readahead")

    def read(self, limit: int | None = None) -> bytes:
        try:
            if not self.is_local:
                return self.remote.cat_file(self._key, end=limit)
            with self.reading() as stream:
                return stream.read(-1 if limit is None else min(limit, self.size() or limit))
        except FileNotFoundError:
            raise FileNotFoundError(self.name) from None

    @contextmanager
    def writing(self, *, sync: bool = True) -> Iterator[IO[bytes]]:
        """With `sync`, the content is durable once the stream is closed."""
        self._make_parent()
        with Path(self.path).open("wb") if self.is_local else self.remote.open(self.path, "wb") as stream:
            yield stream
            if self.is_local and sync:
                stream.flush()
                os.fsync(stream.fileno())

    @contextmanager
    def replacing(self, *, sync: bool = True) -> Iterator[IO[bytes]]:
        """As `writing`, but a kill leaves the old file or the new one. An object store sees to that itself."""
        if not self._has_folders:
            with self.writing() as stream:
                yield stream
            return
        draft = self.parent / (PARTIAL + self.name)
        draft.remove()
        try:
            with draft.writing(sync=sync) as stream:
                yield stream
            draft.move(self)
        finally:
            draft.remove()

    def replace(self, content: bytes) -> None:
        with self.replacing(sync=False) as stream:
            stream.write(content)

    def _make_parent(self) -> None:
        if self.is_local:
            Path(self.path).parent.mkdir(parents=True, exist_ok=True)
        elif self._has_folders:
            self.remote.makedirs(self.parent._key, exist_ok=True)

    def move(self, target: AnyPath) -> AnyPath:
        """Rename a file or, on a disk, a folder."""
        target._make_parent()
        if self.is_local:
            Path(self.path).replace(target.path)
        elif self._has_folders:
            self.remote.mv(self._key, target._key)
        else:
            self.remote.cp_file(self.path, target.path)
            self.remove()
        return target

    def remove(self) -> None:
        """Delete a file, if it is there. Nothing deletes a folder with what it holds."""
        if self.is_local:
            Path(self.path).unlink(missing_ok=True)
        elif self.is_file():
            self.remote.rm_file(self._key)

    def remove_if_empty(self) -> None:
        """An object store's folders go with their last file."""
        if self.is_local:
            with suppress(OSError):
                Path(self.path).rmdir()
        elif self._has_folders and self.exists() and not self.names():
            self.remote.rmdir(self._key)


def as_any_path(path: AnyPath | Path) -> AnyPath:
    return path if isinstance(path, AnyPath) else AnyPath(os.fspath(path))


def starts_with(file: AnyPath | Path, pattern: bytes) -> bool:
    """Whether it is a file whose first bytes match the regular expression."""
    file = as_any_path(file)
    with suppress(OSError):
        return file.is_file() and re.match(pattern, file.read(2048), re.DOTALL) is not None
    return False


def read_json(file: AnyPath) -> Json:
    """The content of a file that may be anyone's, or None if it is missing or holds no JSON."""
    with suppress(OSError, ValueError, RecursionError):
        return json.loads(file.read(2**27)) if file.is_file() else None
    return None


def replace_text(path: Path, text: str) -> None:
    as_any_path(path).replace(text.encode(errors="backslashreplace"))
