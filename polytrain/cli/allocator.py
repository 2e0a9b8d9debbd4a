"""Keeps freed memory for the next step."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MOST_KEPT = 2**30
# Older releases of glibc refuse more than the first.
_LARGEST_REUSED = 2**25, 2**28


def reuse_freed_memory() -> None:
    """glibc returns each large block to the system, so every step would fault its activations in again.

    This holds for the whole process, so only a command may call it. The user's own settings of malloc stand.
    """
    is_set = any(name.startswith("MALLOC_") and "THRESHOLD" in name for name in os.environ)
    if is_set or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_TRIM_THRESHOLD, _MOST_KEPT)
    for size in _LARGEST_REUSED:
        mallopt(_M_MMAP_THRESHOLD, size)
