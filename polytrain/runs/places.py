"""A file or folder on a disk or, through fsspec, on an object store."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from polytrain.errors import PolytrainError

_EXTRAS = {"s3": "s3", "gs": "gcs", "gcs": "gcs"}

Location = str | os.PathLike[str]


@dataclass(frozen=True)
class Place:
    path: str
    remote: Any = None
    """The fsspec file system, or None on a disk."""

    @staticmethod
    def of(location: str | os.PathLike[str]) -> Place:
        text = os.fspath(location).removeprefix("file://")
        if "://" not in text:
            return Place(str(Path(text).expanduser()))
        import fsspec

        scheme = text.partition("://")[0]
        try:
            # Listings are not cached, as another process may be writing there.
            return Place(text.rstrip("/"), fsspec.filesystem(scheme, use_listings_cache=False))
        except (ImportError, ValueError) as error:
            advice = (
                f'Run `pip install ".[{_EXTRAS[scheme]}]"` in polytrain\'s folder.' if scheme in _EXTRAS else ""
            )
            raise PolytrainError(f"Cannot open {text}: {error}. {advice}".strip()) from None

    @property
    def is_local(self) -> bool:
        return self.remote is None

    @property
    def name(self) -> str:
        return Path(self.path).name

    def __str__(self) -> str:
        return self.path

    def __truediv__(self, name: str) -> Place:
        return Place(str(Path(self.path, name)) if self.is_local else f"{self.path}/{name}", self.remote)

    def exists(self) -> bool:
        return Path(self.path).exists() if self.is_local else self.remote.exists(self.path)

    def is_file(self) -> bool:
        return Path(self.path).is_file() if self.is_local else self.remote.isfile(self.path)

    def names(self) -> list[str]:
        """What a folder holds; nothing if it is absent."""
        try:
            listed = Path(self.path).iterdir() if self.is_local else self.remote.ls(self.path, detail=False)
            return [Path(entry).name for entry in listed]
        except (FileNotFoundError, NotADirectoryError):
            return []

    def files(self) -> list[str]:
        """The paths of all files in and below a folder, relative to it."""
        if self.is_local:
            found = (
                Path(parent, name)
                for parent, _, names in os.walk(self.path, followlinks=True)
                for name in names
            )
            return sorted(path.relative_to(self.path).as_posix() for path in found)
        start = len(self.remote.info(self.path)["name"].rstrip("/")) + 1 if self.exists() else 0
        return sorted(path[start:] for path in self.remote.find(self.path))

    def size(self) -> int:
        return Path(self.path).stat().st_size if self.is_local else self.remote.size(self.path)

    def reading(self) -> IO[bytes]:
        return (
            Path(self.path).open("rb")
            if self.is_local
            else self.remote.open(self.path, "rb", cache_type="none")
        )

    def read(self, limit: int | None = None) -> bytes:
        try:
            if not self.is_local:
                return self.remote.cat_file(self.path, end=limit)
            with Path(self.path).open("rb") as stream:
                return stream.read(limit)
        except FileNotFoundError:
            raise FileNotFoundError(self.name) from None

    @contextmanager
    def writing(self) -> Iterator[IO[bytes]]:
        """A stream whose content is durable once it is closed."""
        if not self.is_local:
            with self.remote.open(self.path, "wb") as stream:
                yield stream
            return
        Path(self.path).parent.mkdir(parents=True, exist_ok=True)
        with Path(self.path).open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())

    def move(self, target: Place) -> Place:
        """Rename a folder of files."""
        if self.is_local:
            Path(self.path).replace(target.path)
        else:
            for name in self.names():
                self.remote.cp_file((self / name).path, (target / name).path)
            self.remove()
        return target

    def remove(self) -> None:
        path = Path(self.path)
        if not self.is_local:
            if self.exists():
                self.remote.rm(self.path, recursive=True)
        elif path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def replace_text(path: Path, text: str) -> None:
    """Write a small file so that a kill leaves the old one or the new one."""
    temporary = path.with_name(f".{path.name}.partial")
    temporary.write_text(text, encoding="utf-8", newline="")
    temporary.replace(path)
