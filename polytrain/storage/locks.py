"""Keeps a second run out of a folder that a first is writing to."""

import json
import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from polytrain.errors import PolytrainError, warn
from polytrain.storage.paths import AnyPath
from polytrain.storage.writing import FolderLost

LOCK = ".lock"
_RENEW_SECONDS, _LEASE_SECONDS, _POLL_SECONDS = 5, 90, 1
# NFS frees a lost host's locks after 90 seconds.
_LOST_HOST_SECONDS = 120

_held_tokens: set[str] = set()


def _taken(folder: AnyPath, detail: str = "") -> PolytrainError:
    return PolytrainError(f"Another run is writing to {folder}{detail}. Stop it, or choose another folder.")


def _announce_wait(folder: AnyPath, seconds: float) -> None:
    warn(f"Another run holds {folder}. This one waits up to {seconds:.0f} seconds to see if that was lost.")


class DiskLock:
    """A lock of the operating system's, which ends with its process however that ends.

    A file server keeps that of a lost host for a while, so a job that may have been restarted `waits` for it.
    """

    def __init__(self, folder: AnyPath, waits: bool = False) -> None:
        import filelock

        self._folder = Path(folder.path)
        self._folder.mkdir(parents=True, exist_ok=True)
        self._lock = filelock.FileLock(self._folder / LOCK, thread_local=False)
        if not self._acquire(0) and waits:
            _announce_wait(folder, _LOST_HOST_SECONDS)
            self._acquire(_LOST_HOST_SECONDS)
        if not self._lock.is_locked:
            raise _taken(folder)
        # Held open, so that no new folder gets its number. Windows opens no folder, and moves none that is in use.
        self._descriptor = os.open(self._folder, os.O_RDONLY) if os.name == "posix" else None

    def _acquire(self, seconds: float) -> bool:
        with suppress(TimeoutError):
            self._lock.acquire(timeout=seconds)
            self._status = (self._folder / LOCK).stat()
        return self._lock.is_locked

    def confirm(self) -> None:
        """Raises FolderLost unless the path still leads to the locked folder. A deleted lock file is made again."""
        if self._descriptor is None or _is_at(self._status, self._folder / LOCK):
            return
        if _is_at(os.fstat(self._descriptor), self._folder):
            self._lock.release()
            if self._acquire(0):
                return
        raise FolderLost

    def release(self) -> None:
        self._lock.release()
        if self._descriptor is not None:
            os.close(self._descriptor)


def _is_at(status: os.stat_result, path: Path) -> bool:
    with suppress(FileNotFoundError, NotADirectoryError):
        return os.path.samestat(status, path.stat())
    return False


class _Holder(NamedTuple):
    token: str
    host: str
    pid: int
    renewed: float

    def may_be_alive(self) -> bool:
        if self.host == socket.gethostname() and os.name == "posix":
            try:
                with suppress(PermissionError):
                    os.kill(self.pid, 0)
            except ProcessLookupError:
                return False
        return time.time() - self.renewed < _LEASE_SECONDS


class Lease:
    """An object store has no locks, so the holder renews a file, which lapses when it stops."""

    def __init__(self, folder: AnyPath) -> None:
        self._folder, self._file, self._token = folder, folder / LOCK, uuid.uuid4().hex
        self._await_lapse()
        self._renew()
        self.confirm()
        _held_tokens.add(self._token)
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._keep_renewing, daemon=True)
        self._renewer.start()

    def _await_lapse(self) -> None:
        """A launcher restarts a job at once, before a lost chief's lease has lapsed. Only a live one renews it."""
        first = holder = self._holder()
        # The holder's clock may be ahead.
        deadline = time.monotonic() + _LEASE_SECONDS
        while holder is not None and holder.may_be_alive():
            if holder != first or holder.token in _held_tokens:
                raise _taken(self._folder, f" (process {holder.pid} on {holder.host})")
            if time.monotonic() > deadline:
                return
            if holder is first:
                _announce_wait(self._folder, _LEASE_SECONDS)
            time.sleep(_POLL_SECONDS)
            holder = self._holder()

    def confirm(self) -> None:
        """Of two runs that started at one moment, the one whose file was replaced stops here, before it writes."""
        if (holder := self._holder()) is not None and holder.token != self._token:
            raise _taken(self._folder)

    def release(self) -> None:
        _held_tokens.discard(self._token)
        self._released.set()
        self._renewer.join()
        with suppress(Exception):  # a lease that cannot be removed lapses
            self.confirm()
            self._file.remove()

    def _holder(self) -> _Holder | None:
        with suppress(FileNotFoundError, ValueError):
            return _Holder(**json.loads(self._file.read()))
        return None

    def _renew(self) -> None:
        holder = _Holder(self._token, socket.gethostname(), os.getpid(), time.time())
        self._file.replace(json.dumps(holder._asdict()).encode())

    def _keep_renewing(self) -> None:
        while not self._released.wait(_RENEW_SECONDS):
            with suppress(Exception):  # the next save reports a store that stays out of reach
                self.confirm()
                self._renew()
