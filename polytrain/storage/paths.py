"""A file or folder on a disk or, through fsspec, on an object store."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from polytrain.storage import filesystems

Location = str | os.PathLike[str]


@dataclass(frozen=True)
class AnyPath:
    path: str
    remote: Any = None
    """The fsspec file system, or None on a disk."""

    @staticmethod
    def of(location: str | os.PathLike[str]) -> AnyPath:
        text = os.fspath(location).removeprefix("file://")
        if "://" not in text:
            return AnyPath(str(Path(text).expanduser()))
        return AnyPath(text.rstrip("/"), filesystems.open_at(text))

    @property
    def is_local(self) -> bool:
        return self.remote is None

    @property
    def _is_in_folders(self) -> bool:
        """Whether a store has folders and renames, as a file server does. fsspec's object stores are asynchronous."""
        return not self.is_local and not self.remote.async_impl

    @property
    def _key(self) -> str:
        return self.remote._strip_protocol(self.path)

    @property
    def name(self) -> str:
        return Path(self.path).name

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
        if self.is_local and folder.is_local:
            return Path(self.path).resolve().is_relative_to(Path(folder.path).resolve())
        return f"{self}/".startswith(f"{folder}/")

    def names(self) -> list[str]:
        """What a folder holds; nothing if it is absent."""
        try:
            if self.is_local:
                return [entry.name for entry in Path(self.path).iterdir()]
            # Without details, FTP lists names where the others list paths.
            keys = (entry["name"] for entry in self.remote.ls(self.path, detail=True))
            return [name for name in map(self._below, keys) if name]
        except (FileNotFoundError, NotADirectoryError):
            return []

    def _below(self, key: str) -> str:
        """A listed key's path within this folder: empty for the folder's own marker, which gcsfs lists."""
        return key.strip("/")[len(self._key.strip("/")) + 1 :]

    def files(self) -> list[str]:
        """The paths of all files in and below a folder, relative to it."""
        if self.is_local:
            found = (
                Path(parent, name)
                for parent, _, names in os.walk(self.path, followlinks=True)
                for name in names
            )
            return sorted(path.relative_to(self.path).as_posix() for path in found)
        keys = (key for key in self.remote.find(self.path) if not key.endswith("/"))
        return sorted(name for name in map(self._below, keys) if name)

    def size(self) -> int:
        return Path(self.path).stat().st_size if self.is_local else self.remote.size(self.path)

    def reading(self) -> IO[bytes]:
        return (
            Path(self.path).open("rb")
            if self.is_local
            else self.remote.open(self.path, "rb", cache_type="none")
        )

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
            with Path(self.path).open("rb") as stream:
                return stream.read(limit)
        except FileNotFoundError:
            raise FileNotFoundError(self.name) from None

    @contextmanager
    def writing(self) -> Iterator[IO[bytes]]:
        """A stream whose content is durable once it is closed."""
        if not self.is_local:
            self._make_parent()
            with self.remote.open(self.path, "wb") as stream:
                yield stream
            return
        Path(self.path).parent.mkdir(parents=True, exist_ok=True)
        with Path(self.path).open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())

    def _make_parent(self) -> None:
        if self._is_in_folders:
            self.remote.makedirs(self._key.rpartition("/")[0], exist_ok=True)

    def replace(self, content: bytes) -> None:
        """Write a small file so that a kill leaves the old one or the new one."""
        if self.is_local:
            return replace_bytes(Path(self.path), content)
        temporary = AnyPath(f"{self.path.rpartition('/')[0]}/.{self.name}.partial", self.remote)
        with (temporary if self._is_in_folders else self).writing() as stream:
            stream.write(content)
        if self._is_in_folders:
            temporary.move(self)

    def remove_if_empty(self) -> None:
        """An object store's folders go with their last file."""
        if self.is_local:
            with suppress(OSError):
                Path(self.path).rmdir()
        elif self._is_in_folders and self.exists() and not self.names():
            self.remote.rmdir(self._key)

    def move(self, target: AnyPath) -> AnyPath:
        """Rename a file or, on a disk, a folder."""
        if self.is_local:
            Path(self.path).replace(target.path)
        elif self._is_in_folders:
            target._make_parent()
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


def as_any_path(path: AnyPath | Path) -> AnyPath:
    return path if isinstance(path, AnyPath) else AnyPath(os.fspath(path))


def starts_with(file: AnyPath | Path, pattern: bytes) -> bool:
    """Whether it is a file whose first bytes match the regular expression."""
    file = as_any_path(file)
    with suppress(OSError):
        return file.is_file() and re.match(pattern, file.read(2048), re.DOTALL) is not None
    return False


def read_json(file: AnyPath) -> Any:
    """The content of a small file that may be anyone's, or None if it is missing or holds no JSON."""
    with suppress(OSError, ValueError, RecursionError):
        return json.loads(file.read(2**27)) if file.is_file() else None
    return None


def replace_text(path: Path, text: str) -> None:
    replace_bytes(path, text.encode(errors="backslashreplace"))


def replace_bytes(path: Path, content: bytes) -> None:
    """Write a small file so that a kill leaves the old one or the new one."""
    temporary = path.with_name(f".{path.name}.partial")
    temporary.unlink(missing_ok=True)
    try:
        temporary.write_bytes(content)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
