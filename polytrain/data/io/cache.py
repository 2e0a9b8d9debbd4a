"""Remembers what was read from each file, such as its size and digest, for as long as the file stays the same."""

import hashlib
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from polytrain.storage.caches import cache_folder

# A smaller data set is read again in no time, and leaves no file behind.
_FEWEST_SAVED = 2000
_MOST_UNSORTED, _MOST_KEPT = 2**17, 2**23
# A file system's clock may be this coarse, so a file that is younger could change unseen.
_CLOCK_NANOSECONDS = 2 * 10**9
# NumPy drops the zeros at the end of a string of bytes.
_END = b"\1"


class _Table:
    """Values by 64-bit keys, read and written whole. Sorted arrays take a sixth of the memory of a dict.

    It needs no lock: threads that race lose an entry at worst, which is then read again.
    """

    def __init__(self, file: Path) -> None:
        self._file, self._is_saved = file, True
        self._sorted = np.zeros(0, np.uint64), np.zeros(0, "S1")
        self._unsorted: dict[int, bytes] = {}
        with suppress(OSError, ValueError, EOFError):
            rows = np.load(file)
            if rows.dtype.names == ("key", "bytes") and len(rows) < _MOST_KEPT:
                self._sorted = rows["key"].copy(), rows["bytes"].copy()

    def get(self, key: int, read: Callable[[], bytes]) -> bytes:
        keys, values = self._sorted
        if (at := keys.searchsorted(np.uint64(key))) < len(keys) and keys.item(at) == key:
            return values.item(at)[:-1]
        if (value := self._unsorted.get(key)) is None:
            self._unsorted[key], self._is_saved = (value := read() + _END), False
            if len(self._unsorted) > _MOST_UNSORTED:
                self._sort()
        return value[:-1]

    def _sort(self) -> None:
        new, self._unsorted, (keys, values) = self._unsorted.copy(), {}, self._sorted
        keys, firsts = np.unique(np.append(keys, np.fromiter(new, np.uint64)), return_index=True)
        self._sorted = keys, np.append(values, np.array(list(new.values()), "S"))[firsts]

    def save(self) -> None:
        if self._is_saved or len(self._sorted[0]) + len(self._unsorted) < _FEWEST_SAVED:
            return
        self._is_saved = True
        self._sort()
        with suppress(OSError):  # a cache that cannot be written is done without
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(dir=self._file.parent) as scratch:
                rows = np.rec.fromarrays(self._sorted, [("key", "<u8"), ("bytes", self._sorted[1].dtype)])
                np.save(partial := Path(scratch, self._file.name), rows)
                partial.replace(self._file)


class FileCache:
    """The cache of the data set in `root`. Without one, and in a process that it is sent to, it remembers nothing."""

    def __init__(self, root: Path | None = None) -> None:
        self._name = root and hashlib.sha256(os.fsencode(root.absolute())).hexdigest()[:24]
        self._tables: dict[str, _Table] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return FileCache, ()

    def get(self, kind: str, path: Path, read: Callable[[], bytes]) -> bytes:
        """What `read` gives for the file. What raises is not remembered."""
        try:
            status = path.stat() if self._name else None
        except OSError:
            status = None
        if status is None or time.time_ns() - status.st_ctime_ns < _CLOCK_NANOSECONDS:
            return read()
        if kind not in self._tables:
            self._tables.setdefault(kind, _Table(cache_folder("index") / f"{self._name}-{kind}.npy"))
        stamp = b"%d %d %d %b" % (status.st_size, status.st_mtime_ns, status.st_ctime_ns, os.fsencode(path))
        return self._tables[kind].get(int.from_bytes(hashlib.blake2b(stamp, digest_size=8).digest()), read)

    def save(self) -> None:
        for table in list(self._tables.values()):
            table.save()
