"""Remembers what was read from each file, such as its size and digest, for as long as the file stays the same."""

import hashlib
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from polytrain.utils.caches import cache_folder

# A smaller data set is read again in no time, and leaves no file behind.
_FEWEST_SAVED, _MOST_KEPT = 2000, 2**23
# A file system's clock may be this coarse, so a file that is younger could change unseen.
_SETTLED_NANOSECONDS = 2 * 10**9

_tables: dict[str, "_Table"] = {}
_stem: Path | None = None


class _Table:
    """Values of one width, by 64-bit keys. Sorted arrays take a sixth of the memory of a dict."""

    def __init__(self, file: Path, width: int) -> None:
        self._file, self._type = file, np.dtype([("key", "<u8"), ("value", f"V{width}")])
        self._new, self._lock = bytearray(), threading.Lock()
        rows = np.zeros(0, self._type)
        with suppress(OSError, ValueError, EOFError):
            saved = np.load(file)
            rows = saved if saved.dtype == self._type and saved.ndim == 1 and len(saved) < _MOST_KEPT else rows
        self._columns = rows["key"].copy(), rows["value"].copy()

    def get(self, key: bytes) -> bytes | None:
        (keys, values), number = self._columns, np.uint64(int.from_bytes(key, "little"))
        at = keys.searchsorted(number)
        return values[at].tobytes() if at < len(keys) and keys[at] == number else None

    def add(self, key: bytes, value: bytes) -> None:
        with self._lock:
            self._new += key + value

    def save(self) -> None:
        with self._lock:
            new, self._new = np.frombuffer(self._new, self._type), bytearray()
        if not len(new):
            return
        keys, firsts = np.unique(np.concatenate([self._columns[0], new["key"]]), return_index=True)
        self._columns = keys, np.concatenate([self._columns[1], new["value"]])[firsts]
        if len(keys) >= _FEWEST_SAVED:
            partial = self._file.with_suffix(f".{os.getpid()}")
            with suppress(OSError):
                self._file.parent.mkdir(parents=True, exist_ok=True)
                with partial.open("wb") as stream:
                    np.save(stream, np.rec.fromarrays(self._columns, self._type))
                partial.replace(self._file)


def open_for(root: str) -> None:
    """From here on, what is read is looked up in this data set's index, and added to it."""
    global _stem
    name = hashlib.sha256(os.fsencode(Path(root).absolute())).hexdigest()[:24]
    stem = cache_folder("index") / name
    if stem != _stem:
        _stem = stem
        _tables.clear()


def save() -> None:
    for table in list(_tables.values()):
        table.save()


def remembered(kind: str, width: int, path: Path, read: Callable[[], bytes]) -> bytes:
    """The `width` bytes that `read` gives for the file. What raises is not remembered."""
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return read()
    if _stem is None or time.time_ns() - status.st_ctime_ns < _SETTLED_NANOSECONDS:
        return read()
    table = _tables.get(kind) or _tables.setdefault(kind, _Table(Path(f"{_stem}-{kind}.npy"), width))
    stamp = b"%d %d %d " % (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    key = hashlib.blake2b(stamp + os.fsencode(path), digest_size=8).digest()
    if (value := table.get(key)) is None:
        table.add(key, value := read())
    return value
