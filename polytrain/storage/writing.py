"""Writes a run's logs and records so that a disk that is full for a moment loses none of them."""

import errno
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from polytrain.errors import RunFailed, warn
from polytrain.storage.paths import replace_bytes

T = TypeVar("T")

RETRY_SECONDS: tuple[float, ...] = (0.1, 0.4, 1.5, 3, 5, 5)
"""The waits between tries. Together they fit the 30 seconds that Slurm and Kubernetes allow after SIGTERM."""
_MAY_PASS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.ESTALE, errno.ENOENT, errno.EBUSY)


def patiently(write: Callable[[], T]) -> T:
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
    content: bytes | bytearray = field(default_factory=bytearray)
    replaces: bool = False
    offset: int | None = None
    """Where the content belongs in the file, once an append has been tried."""


class Writer:
    """What cannot be written waits in memory, and goes out with a later write. Threads may share one.

    `prepare` is called before anything is written.
    """

    def __init__(self, prepare: Callable[[], None] = lambda: None) -> None:
        self.lock = threading.RLock()
        self._prepare = prepare
        self._backlogs: dict[Path, _Backlog] = {}
        self._copies: dict[Path, bytes | bytearray] = {}
        self._renamed: dict[Path, Path] = {}
        self._has_warned = False
        self.withheld: Path | None = None
        """While this is set, what is meant for this folder waits, and may never be written."""

    def write(self, path: Path, content: bytes, *, restorable: bool = True) -> None:
        """`restorable` content is also kept in memory, and written again if its file goes."""
        with self.lock:
            self._backlogs[path] = _Backlog(content, replaces=True)
            if restorable:
                self._copies[path] = content
            self._flush_or_warn()

    def append(self, path: Path, content: bytes, *, restorable: bool = True) -> None:
        with self.lock:
            backlog = self._backlogs.setdefault(path, _Backlog())
            backlog.content = _extended(backlog.content, content)
            if restorable:
                self._copies[path] = _extended(self._copies.get(path, b""), content)
            self._flush_or_warn()

    def keep(self, path: Path) -> None:
        """Make a file that is already there restorable."""
        with self.lock:
            self._copies[path] = bytearray(path.read_bytes())

    def is_unchanged(self, path: Path) -> bool:
        with suppress(OSError):
            return self._copies.get(path) == self._locate(path).read_bytes()
        return False

    def redirect(self, folder: Path, other: Path) -> None:
        """From now on, what is meant for `folder` goes to `other`."""
        self._renamed[folder] = other

    def restore(self) -> None:
        """Add the files that have gone to the backlog."""
        with self.lock:
            for path in self._copies:
                self._restore(path)

    def catch_up(self) -> None:
        """Write all that waits or has gone. Raises the first OSError, once everything has been tried."""
        with self.lock:
            self._prepare()
            self.restore()
            self._flush()

    def require_written(self) -> None:
        try:
            patiently(self.catch_up)
        except OSError as error:
            names = ", ".join(str(self._locate(path)) for path in list(self._backlogs)[:6])
            raise RunFailed(
                f"Could not write the last of {names or 'the logs'}: {error.strerror}. The training and its checkpoints "
                "are whole. Free some space, or mend the access."
            ) from error

    def close(self) -> None:
        """One more try, whose failure is no news."""
        with suppress(OSError):
            self.catch_up()

    def _flush_or_warn(self) -> None:
        try:
            self._prepare()
            self._flush()
        except OSError as error:
            if not self._has_warned and self._backlogs:
                self._has_warned = True
                path = self._locate(next(iter(self._backlogs)))
                warn(
                    f"Could not write {path}: {error.strerror}. It is kept in memory, and will be tried again."
                )

    def _flush(self) -> None:
        errors = []
        for path in list(self._backlogs):
            if self.withheld is not None and path.is_relative_to(self.withheld):
                continue
            try:
                self._restore(path)
                _write(self._locate(path), self._backlogs[path])
                del self._backlogs[path]
            except OSError as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def _restore(self, path: Path) -> None:
        if path in self._copies and not os.path.lexists(self._locate(path)):
            self._backlogs[path] = _Backlog(bytes(self._copies[path]), replaces=True)

    def _locate(self, path: Path) -> Path:
        for folder, other in self._renamed.items():
            if path.is_relative_to(folder):
                return other / path.relative_to(folder)
        return path


def _extended(content: bytes | bytearray, more: bytes) -> bytearray:
    """A whole file may be large, so its bytes are shared until something is added to them."""
    growing = content if isinstance(content, bytearray) else bytearray(content)
    growing += more
    return growing


def _write(path: Path, backlog: _Backlog) -> None:
    if backlog.replaces:
        path.parent.mkdir(parents=True, exist_ok=True)
        return replace_bytes(path, bytes(backlog.content))
    if backlog.offset is None:
        backlog.offset = path.stat().st_size
    elif path.stat().st_size > backlog.offset:  # the disk was too full even to take back the last try
        os.truncate(path, backlog.offset)
    append(path, bytes(backlog.content))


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
