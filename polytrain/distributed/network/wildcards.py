"""Makes a native library that can only bind all addresses bind loopback.

TensorFlow's gRPC server takes just the port from its address, and has no option for the rest. A library calls `bind`
through an entry in its table of imports, so for a moment that entry leads to a function that changes the address.
"""

import ctypes
import mmap
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from polytrain.distributed.network.loopback import ADDRESS

_Bind = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_uint32, use_errno=True)
# Where a `sockaddr` of each family holds its host, and the bytes of loopback there. An IPv6 socket serves IPv4 too.
_HOSTS = {
    socket.AF_INET: (4, socket.inet_aton(ADDRESS)),
    socket.AF_INET6: (8, bytes(10) + b"\xff\xff" + socket.inet_aton(ADDRESS)),
}


class _Import(NamedTuple):
    address: int
    is_writable: bool


@contextmanager
def binding_loopback(library: str, port: int) -> Iterator[None]:
    """Inside, the loaded libraries whose names start with `library` bind `port` on loopback alone. It needs Linux."""
    if sys.platform != "linux":
        yield
        return
    original = _address_of(ctypes.CDLL(None).bind)
    imports = list(_imports(library, original))
    try:
        for entry in imports:
            _write(entry, _address_of(_narrowing(original, port)))
        yield
    finally:
        for entry in imports:
            _write(entry, original)


@cache  # which also keeps it alive for a thread that is still inside
def _narrowing(original: int, port: int) -> Any:
    def bind(descriptor: int, pointer: int, length: int) -> int:
        address = bytearray(ctypes.string_at(pointer, length))
        start, host = _HOSTS.get(int.from_bytes(address[:2], sys.byteorder), (0, b""))  # type: ignore[call-overload]
        if int.from_bytes(address[2:4]) == port and not any(address[start : start + len(host)]):
            address[start : start + len(host)] = host
        return _Bind(original)(descriptor, bytes(address), length)

    return _Bind(bind)


def _address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _imports(library: str, function: int) -> Iterator[_Import]:
    """The table lies in a library's writable data, or in the part before that, which the loader has made read-only."""
    mappings = [line.split(maxsplit=5) for line in Path("/proc/self/maps").read_text().splitlines()]
    for before, data in pairwise(mapping for mapping in mappings if Path(mapping[-1]).name.startswith(library)):
        for span, rights, *_ in (before, data) if data[1] == "rw-p" else ():
            if rights in ("r--p", "rw-p"):
                start, end = (int(part, 16) for part in span.split("-"))
                memory: Any = (ctypes.c_char * (end - start)).from_address(start)
                words = np.frombuffer(memory, np.uintp)
                for index in np.flatnonzero(words == function).tolist():
                    yield _Import(start + index * words.itemsize, rights == "rw-p")


def _write(entry: _Import, function: int) -> None:
    def protect(rights: int) -> bool:
        page = ctypes.c_void_p(entry.address - entry.address % mmap.PAGESIZE)
        return entry.is_writable or not ctypes.CDLL(None).mprotect(page, ctypes.c_size_t(mmap.PAGESIZE), rights)

    if protect(mmap.PROT_READ | mmap.PROT_WRITE):
        ctypes.c_void_p.from_address(entry.address).value = function
        protect(mmap.PROT_READ)
