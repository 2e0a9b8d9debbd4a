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

from polytrain.errors import PolytrainError
from polytrain.storage.paths import AnyPath

LOCK = ".lock"
_RENEW_SECONDS, _LEASE_SECONDS = 15, 90


def _taken(folder: AnyPath, detail: str = "") -> PolytrainError:
    return PolytrainError(f"Another run is writing to {folder}{detail}. Stop it, or choose another folder.")


class DiskLock:
    """A lock of the operating system's, which ends with its process however that ends."""

    def __init__(self, folder: AnyPath) -> None:
        import filelock

        Path(folder.path).mkdir(parents=True, exist_ok=True)
        self._lock = filelock.FileLock((folder / LOCK).path, thread_local=False)
        try:
            self._lock.acquire(timeout=0)
        except filelock.Timeout:
            raise _taken(folder) from None
        self._folder, self._status = folder, Path(self._lock.lock_file).stat()
        # It follows the folder when that is moved. Windows opens no folder, and moves none that is in use.
        self._descriptor = os.open(folder.path, os.O_RDONLY) if os.name == "posix" else None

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
        self._own = {"token": uuid.uuid4().hex, "host": socket.gethostname(), "pid": os.getpid()}
        holder = self._holder()
        if holder is not None and _is_alive(holder):
            raise _taken(
                folder,
                f" (process {holder['pid']} on {holder['host']}; if that was killed, its hold lapses in "
                f"{_LEASE_SECONDS} seconds)",
            )
        self._renew()
        self.confirm()
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._keep_renewing, daemon=True)
        self._renewer.start()

    def confirm(self) -> None:
        """Of two runs that started at one moment, the one whose file was replaced stops here, before it writes."""
        holder = self._holder()
        if holder is not None and holder["token"] != self._own["token"]:
            raise _taken(self._folder)

    def release(self) -> None:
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
        with self._file.writing() as stream:
            stream.write(json.dumps(self._own | {"renewed": time.time()}).encode())

    def _keep_renewing(self) -> None:
        while not self._released.wait(_RENEW_SECONDS):
            with suppress(Exception):  # the next save reports a store that stays out of reach
                self.confirm()
                self._renew()


def _is_alive(holder: dict[str, Any]) -> bool:
    if holder["host"] == socket.gethostname() and os.name == "posix":
        try:
            os.kill(holder["pid"], 0)
        except ProcessLookupError:
            return False
        except PermissionError:
            pass
    return time.time() - holder["renewed"] < _LEASE_SECONDS
