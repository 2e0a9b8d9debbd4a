"""Knows a sample again after its file was renamed, moved or relabelled."""

import hashlib
from pathlib import Path
from typing import NamedTuple

from polytrain.data.io import files
from polytrain.data.listing import index
from polytrain.storage.paths import AnyPath

_PIECES, _PIECE_BYTES = 4, 2**13


class Fingerprint(NamedTuple):
    content: str | None = None
    label: str | None = None
    group: str | None = None
    """The patient or other source that a table gives the sample."""


def digest(*parts: bytes | str | None) -> str:
    joined = b"\0".join(part if isinstance(part, bytes) else ascii(part).encode() for part in parts)
    return hashlib.sha256(joined).hexdigest()[:16]


def file_digest(path: Path | AnyPath, start: int = 0, size: int | None = None) -> str | None:
    """Of a file's size and a few evenly spread pieces, as reading a data set whole would take as long as an epoch.

    A folder of frames has those of its first and last. None if the file cannot be read.
    """
    if isinstance(path, Path) and path.is_dir():
        frames = files.find_files(path)
        return digest(str(len(frames)), *map(file_digest, frames[:1] + frames[-1:]))
    try:
        if isinstance(path, Path) and size is None:
            return index.remembered(
                "digest", 8, path, lambda: bytes.fromhex(_sampled(AnyPath(str(path)), 0, None))
            ).hex()
        return _sampled(path if isinstance(path, AnyPath) else AnyPath(str(path)), start, size)
    except OSError:
        return None


def _sampled(file: AnyPath, start: int, size: int | None) -> str:
    size, pieces = file.size() if size is None else size, []
    with file.reading() as stream:
        for number in range(_PIECES):
            stream.seek(start + max(size - _PIECE_BYTES, 0) * number // (_PIECES - 1))
            pieces.append(stream.read(min(size, _PIECE_BYTES)))
    return digest(str(size), *pieces)
