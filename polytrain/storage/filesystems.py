"""Opens the fsspec file system that an address belongs to."""

import os
import threading
import time
from typing import Any

from polytrain.errors import PolytrainError

FileSystem = Any
"""One of fsspec's, which is imported only for an address."""

_EXTRAS = {"s3": "s3", "gs": "gcs", "gcs": "gcs"}
# File servers drop a connection that has been idle for a few minutes.
_IDLE_SECONDS = 60

_mounts: dict[str, FileSystem] = {}


def mount(address: str, filesystem: FileSystem) -> None:
    """In this process, `address` and all below it are on a file system that is set up already."""
    _mounts[address.rstrip("/")] = filesystem


def open_at(address: str) -> FileSystem:
    for folder, filesystem in _mounts.items():
        if f"{address}/".startswith(f"{folder}/"):
            return filesystem
    import fsspec

    scheme = address.partition("://")[0]
    try:
        kind = fsspec.get_filesystem_class(scheme)
        options = kind._get_kwargs_from_urls(address)
        if "host" in options and not kind.async_impl:
            return _Connections(kind, options)
        # Listings are not cached, as another process may be writing there.
        return kind(**options, use_listings_cache=False)
    except Exception as error:  # some clients connect at once, and each has errors of its own
        advice = "Check the address and the access to it."
        if isinstance(error, ImportError):
            advice = (
                f'Run `pip install ".[{_EXTRAS[scheme]}]"` in polytrain\'s folder.' if scheme in _EXTRAS else ""
            )
        raise PolytrainError(f"Cannot open {address}: {error}. {advice}".strip()) from None


class _Connections:
    """A file server's file system, with a connection for each thread and process, as FTP's cannot be shared."""

    def __init__(self, kind: type, options: dict[str, object]) -> None:
        self._kind, self._options, self._local = kind, options, threading.local()
        self._connection()

    def _connection(self) -> FileSystem:
        local, now = self._local, time.monotonic()
        if getattr(local, "process", None) != os.getpid() or now - local.used_at > _IDLE_SECONDS:
            local.filesystem, local.process = self._kind(**self._options, skip_instance_cache=True), os.getpid()
            # As an argument, SFTP would hand this on to SSH.
            local.filesystem.dircache.use_listings_cache = False
        local.used_at = now
        return local.filesystem

    def __getattr__(self, name: str) -> object:
        return getattr(self._connection(), name)

    def __reduce__(self) -> tuple[object, ...]:
        return _Connections, (self._kind, self._options)
