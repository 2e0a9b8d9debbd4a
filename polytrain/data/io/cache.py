"""Remembers what was read from each file, such as its size and digest, for as long as the file stays the same."""

import hashlib
import os
import sqlite3
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from polytrain.utils.caches import cache_folder

# A smaller data set is read again in no time, and leaves no file behind.
_FEWEST_SAVED = 2000
# A file system's clock may be this coarse, so a file that is younger could change unseen.
_CLOCK_NANOSECONDS = 2 * 10**9
_TABLE = "CREATE TABLE IF NOT EXISTS facts (kind, path, stamp, value, PRIMARY KEY (kind, path)) WITHOUT ROWID"


class FileCache:
    """The cache of the data set in `root`. Without one, and in a loader's worker process, it remembers nothing."""

    def __init__(self, root: Path | None = None) -> None:
        name = root and hashlib.sha256(os.fsencode(root.absolute())).hexdigest()[:24]
        self._file = cache_folder("index") / f"{name}.sqlite" if name else None
        self._process, self._lock = os.getpid(), threading.RLock()
        self._unsaved: dict[str, dict[bytes, tuple[str, bytes]]] = defaultdict(dict)
        self._database: sqlite3.Connection | None = None
        if self._file and os.access(self._file, os.F_OK):
            self.save(create=True)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return FileCache, ()

    def get(self, kind: str, path: Path, read: Callable[[], bytes]) -> bytes:
        """What `read` gives for the file. What raises is not remembered."""
        try:
            status = path.stat() if self._file and os.getpid() == self._process else None
        except OSError:
            status = None
        if status is None or time.time_ns() - status.st_ctime_ns < _CLOCK_NANOSECONDS:
            return read()
        key, stamp = os.fsencode(path), f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        with self._lock, suppress(sqlite3.Error):
            row = self._unsaved[kind].get(key)
            if row is None and self._database:
                query = "SELECT stamp, value FROM facts WHERE kind = ? AND path = ?"
                row = self._database.execute(query, (kind, key)).fetchone()
            if row and row[0] == stamp:
                return row[1]
        value = read()
        with self._lock:
            self._unsaved[kind][key] = stamp, value
            if len(self._unsaved[kind]) >= _FEWEST_SAVED:
                self.save(create=True)
        return value

    def save(self, create: bool = False) -> None:
        """A cache that cannot be written, or that another process is writing, is done without."""
        if self._file is None or not (create or self._database):
            return
        with self._lock, suppress(OSError, sqlite3.Error):
            unsaved, self._unsaved = self._unsaved, defaultdict(dict)
            if self._database is None:
                self._file.parent.mkdir(parents=True, exist_ok=True)
                self._database = sqlite3.connect(self._file, timeout=0, check_same_thread=False)
                weakref.finalize(self, self._database.close)
            rows = ((kind, key, *row) for kind, facts in unsaved.items() for key, row in facts.items())
            with self._database:
                self._database.execute(_TABLE)
                self._database.executemany("REPLACE INTO facts VALUES (?, ?, ?, ?)", rows)
