"""Keeps a second run out of a folder that a first is writing to."""

import json
import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from polytrain.errors import PolytrainError, warn
from polytrain.storage.paths import AnyPath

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

        Path(folder.path).mkdir(parents=True, exist_ok=True)
        self._lock = filelock.FileLock((folder / LOCK).path, thread_local=False)
        if not self._acquire(0):
            if waits:
                _announce_wait(folder, _LOST_HOST_SECONDS)
            if not waits or not self._acquire(_LOST_HOST_SECONDS):
                raise _taken(folder)
        self._folder, self._status = folder, Path(self._lock.lock_file).stat()
        # It follows the folder when that is moved. Windows opens no folder, and moves none that is in use.
        self._descriptor = os.open(folder.path, os.O_RDONLY) if os.name == "posix" else None

    def _acquire(self, seconds: float) -> bool:
        with suppress(TimeoutError):
            self._lock.acquire(timeout=seconds)
        return self._lock.is_locked

    def is_held(self) -> bool:
        """Whether the locked file is still where other runs look for it."""
        return _is_at(self._status, self._lock.lock_file)

    def is_in_place(self) -> bool:
        return self._descriptor is None or _is_at(os.fstat(self._descriptor), self._folder.path)

    def whereabouts(self) -> AnyPath | None:
        """Where the folder is now, on systems that tell."""
        with suppress(OSError):
            path = Path(f"/proc/self/fd/{self._descriptor}").readlink()
            return AnyPath(str(path)) if path.is_dir() else None
        return None

    def release(self) -> None:
        self._lock.release()
        if self._descriptor is not None:
            os.close(self._descriptor)


def _is_at(status: os.stat_result, path: str) -> bool:
    try:
        return os.path.samestat(status, Path(path).stat())
    except (FileNotFoundError, NotADirectoryError):
        return False


class Lease:
    """An object store has no locks, so the holder renews a file, which lapses when it stops."""

    def __init__(self, folder: AnyPath) -> None:
        self._folder, self._file = folder, folder / LOCK
        self._identity: dict[str, Any] = {
            "token": uuid.uuid4().hex,
            "host": socket.gethostname(),
            "pid": os.getpid(),
        }
        self._await_lapse()
        self._renew()
        self.confirm()
        _held_tokens.add(self._identity["token"])
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._keep_renewing, daemon=True)
        self._renewer.start()

    def _await_lapse(self) -> None:
        """A launcher restarts a job at once, before a lost chief's lease has lapsed. Only a live one renews it."""
        first = holder = self._holder()
        if first is None or not _may_be_alive(first):
            return
        if first["token"] not in _held_tokens:
            _announce_wait(self._folder, _LEASE_SECONDS)
            # The holder's clock may be ahead.
            deadline = time.monotonic() + _LEASE_SECONDS
            while holder == first:
                time.sleep(_POLL_SECONDS)
                holder = self._holder()
                if (
                    holder is None
                    or not _may_be_alive(holder)
                    or (holder == first and time.monotonic() > deadline)
                ):
                    return
        assert holder is not None
        raise _taken(self._folder, f" (process {holder['pid']} on {holder['host']})")

    def confirm(self) -> None:
        """Of two runs that started at one moment, the one whose file was replaced stops here, before it writes."""
        holder = self._holder()
        if holder is not None and holder["token"] != self._identity["token"]:
            raise _taken(self._folder)

    def release(self) -> None:
        _held_tokens.discard(self._identity["token"])
        self._released.set()
        self._renewer.join()
        with suppress(Exception):  # a lease that cannot be removed lapses
            self.confirm()
            self._file.remove()

    def _holder(self) -> dict[str, Any] | None:
        try:
            return json.loads(self._file.read())
        except (FileNotFoundError, ValueError):
            return None

    def _renew(self) -> None:
        self._file.replace(json.dumps(self._identity | {"renewed": time.time()}).encode())

    def _keep_renewing(self) -> None:
        while not self._released.wait(_RENEW_SECONDS):
            with suppress(Exception):  # the next save reports a store that stays out of reach
                self.confirm()
                self._renew()


def _may_be_alive(holder: dict[str, Any]) -> bool:
    if holder["host"] == socket.gethostname() and os.name == "posix":
        try:
            os.kill(holder["pid"], 0)
        except ProcessLookupError:
            return False
        except PermissionError:
            pass
    return time.time() - holder["renewed"] < _LEASE_SECONDS
