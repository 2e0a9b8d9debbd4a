"""Writes a run's logs and records so that a disk that is full for a moment loses none of them."""

import errno
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from polytrain.errors import RunFailed, cause_of, listing, warn
from polytrain.storage.paths import as_any_path

T = TypeVar("T")

RETRY_SECONDS: tuple[float, ...] = (0.1, 0.4, 1.5, 3, 5, 5)
"""The waits between tries. Together they fit the 30 seconds that Slurm and Kubernetes allow after SIGTERM."""
_MAY_PASS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.ESTALE, errno.ENOENT, errno.EBUSY)


class FolderLost(OSError):
    """A run's path no longer leads to the folder that it locked."""

    def __init__(self) -> None:
        super().__init__(errno.ESTALE, "the run's folder was moved, deleted or taken by another run")


def write_error(failure: str, error: Exception, way_out: str) -> str:
    """The message for a write that is given up. `way_out` holds only while the run has its folder."""
    if isinstance(error, FolderLost):
        way_out = (
            "The Trainer still holds the trained weights. To save them, set trainer.out to a free folder and call "
            "fit again."
        )
    return f"{failure}: {cause_of(error)}. {way_out}"


def with_retries(write: Callable[[], T]) -> T:
    """Try again while the cause of a failure is one that may pass."""
    for seconds in RETRY_SECONDS:
        try:
            return write()
        except OSError as error:
            if error.errno not in _MAY_PASS:
                raise
        time.sleep(seconds)
    return write()


@dataclass
class _Backlog:
    content: bytearray
    replaces: bool = False
    offset: int | None = None
    """Where the content belongs in the file, once an append has been tried."""

    def write(self, path: Path) -> None:
        if self.replaces or not path.exists():
            return as_any_path(path).replace(bytes(self.content))
        if self.offset is None:
            self.offset = path.stat().st_size
        elif path.stat().st_size > self.offset:  # the disk was too full even to take back the last try
            os.truncate(path, self.offset)
        append(path, bytes(self.content))


class Writer:
    """What cannot be written waits in memory, and goes out with a later write. Threads may share one.

    `check` is called before anything is written, and raises an OSError if nothing may be.
    """

    def __init__(self, check: Callable[[], None] = lambda: None) -> None:
        self.lock = threading.RLock()
        self._check = check
        self._backlogs: dict[Path, _Backlog] = {}
        self._has_warned = False
        self.withheld: Path | None = None
        """While this is set, what is meant for this folder waits, and may never be written."""

    def write(self, path: Path, content: bytes) -> None:
        with self.lock:
            self._backlogs[path] = _Backlog(bytearray(content), replaces=True)
            self._flush_or_warn()

    def append(self, path: Path, content: bytes) -> None:
        with self.lock:
            self._backlogs.setdefault(path, _Backlog(bytearray())).content += content
            self._flush_or_warn()

    def catch_up(self) -> None:
        """Write all that waits. Raises the first OSError, once everything has been tried."""
        errors = []
        with self.lock:
            for path in list(self._backlogs):
                if self.withheld is None or not path.is_relative_to(self.withheld):
                    try:
                        self._check()
                        self._backlogs[path].write(path)
                        del self._backlogs[path]
                    except OSError as error:
                        errors.append(error)
        if errors:
            raise errors[0]

    def require_written(self) -> None:
        try:
            with_retries(self.catch_up)
        except OSError as error:
            failure = f"Could not write the last of {listing(map(str, self._backlogs), 6)}"
            way_out = "The training and its checkpoints are whole. Free some space, or mend the access."
            raise RunFailed(write_error(failure, error, way_out)) from error

    def close(self) -> None:
        """One more try, whose failure is no news."""
        with suppress(OSError):
            self.catch_up()

    def _flush_or_warn(self) -> None:
        try:
            self.catch_up()
        except OSError as error:
            if not self._has_warned:
                self._has_warned, path = True, next(iter(self._backlogs))
                warn(
                    f"Could not write {path}: {error.strerror}. It is kept in memory, and will be tried again."
                )


def append(path: Path, content: bytes) -> None:
    """All of it or none: half a line would spoil the one after it, and whatever reads the file meanwhile."""
    size = path.stat().st_size
    try:
        with path.open("ab") as stream:
            stream.write(content)
    except OSError:
        with suppress(OSError):
            os.truncate(path, size)
        raise
