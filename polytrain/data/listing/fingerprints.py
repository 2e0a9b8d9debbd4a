"""Knows a sample again after its file was renamed, moved or relabelled."""

import hashlib
from pathlib import Path
from typing import NamedTuple

from polytrain.data.io.cache import FileCache
from polytrain.data.io.documents import DataFile
from polytrain.data.listing.folders import find_files
from polytrain.storage.paths import as_any_path

_PIECES, _PIECE_BYTES = 4, 2**13


class SampleDigests(NamedTuple):
    content: str | None = None
    label: str | None = None
    group: str | None = None
    """The patient or other source that a table gives the sample."""


def digest(*parts: bytes | str | None) -> str:
    joined = b"\0".join(part if isinstance(part, bytes) else ascii(part).encode() for part in parts)
    return hashlib.sha256(joined).hexdigest()[:16]


def file_digest(path: DataFile, cache: FileCache | None = None) -> str | None:
    """A folder of frames has those of its first and last. None if the file cannot be read."""

    def read() -> bytes:
        return range_digest(path, 0, as_any_path(path).size()).encode()

    if isinstance(path, Path) and path.is_dir():
        frames = find_files(path)
        return digest(str(len(frames)), *(file_digest(frame, cache) for frame in frames[:1] + frames[-1:]))
    try:
        return (cache.get("digest", path, read) if cache and isinstance(path, Path) else read()).decode()
    except OSError:
        return None


def range_digest(path: DataFile, start: int, size: int) -> str:
    """Of the size and a few evenly spread pieces, as reading a data set whole would take as long as an epoch."""
    pieces = []
    with as_any_path(path).reading() as stream:
        for number in range(_PIECES):
            stream.seek(start + max(size - _PIECE_BYTES, 0) * number // (_PIECES - 1))
            pieces.append(stream.read(min(size, _PIECE_BYTES)))
    return digest(str(size), *pieces)
