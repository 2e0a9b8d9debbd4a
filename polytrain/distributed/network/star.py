"""Plain connections between the chief and each other process, on which a lost peer is noticed."""

import secrets
import socket
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from polytrain.distributed import cluster
from polytrain.distributed.network import ports

_KEEP_ALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4, "TCP_USER_TIMEOUT": 25_000}
_TIMEOUT_SECONDS = 20


def connect(
    rank: int, size: int, broadcast: Callable[[Any], Any]
) -> Iterator[tuple[int, socket.socket, TextIO]]:
    """Each peer's rank, socket and lines. The chief lets in only those that have heard its token."""
    if rank:
        host, port, token = broadcast(None)
        chief = socket.create_connection((host, port), _TIMEOUT_SECONDS)
        chief.sendall(f"{token} {rank}\n".encode())
        yield 0, _kept_alive(chief), chief.makefile()
        return
    host, token = cluster.detect().host or socket.gethostname(), secrets.token_hex(16)
    with ports.listen(host) as server:
        server.settimeout(_TIMEOUT_SECONDS)
        broadcast((host, server.getsockname()[1], token))
        while size > 1:
            peer, _ = server.accept()
            peer.settimeout(_TIMEOUT_SECONDS)
            given, _, its_rank = (lines := peer.makefile(errors="replace")).readline(64).partition(" ")
            if given == token:
                size -= 1
                yield int(its_rank), _kept_alive(peer), lines


def _kept_alive(peer: socket.socket) -> socket.socket:
    peer.settimeout(None)
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in {"TCP_NODELAY": 1, **_KEEP_ALIVE}.items():
        if hasattr(socket, name):
            peer.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return peer
