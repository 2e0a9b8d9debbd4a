"""Tells each process of a job where the others listen, for engines whose launcher does not."""

import json
import socket
import time
from contextlib import ExitStack

from polytrain.distributed.cluster import Cluster
from polytrain.distributed.network.loopback import is_loopback
from polytrain.distributed.network.ports import listen, reserve
from polytrain.errors import PolytrainError

_TIMEOUT_SECONDS = 600


def exchange_addresses(cluster: Cluster) -> list[str]:
    """`HOST:PORT` for each rank, with a port that is free there. They meet one port above the launcher's."""
    try:
        return _collect(cluster) if cluster.rank == 0 else _report(cluster)
    except (OSError, ValueError) as error:
        raise PolytrainError(
            f"The {cluster.size} processes could not meet at {cluster.host}:{cluster.port + 1} ({error}). Check that "
            "all were started and can reach that port, or set another MASTER_PORT."
        ) from None


def _collect(cluster: Cluster) -> list[str]:
    with ExitStack() as stack:
        server = stack.enter_context(listen(cluster.host, cluster.port + 1))
        server.settimeout(_TIMEOUT_SECONDS)
        addresses, peers = {0: f"{cluster.host}:{reserve()}"}, []
        while len(addresses) < cluster.size:
            peer, (host, _) = server.accept()
            peers.append(stack.enter_context(peer))
            peer.settimeout(_TIMEOUT_SECONDS)
            rank, port = map(int, peer.makefile().readline(64).split())
            # On the chief's host its name may resolve to loopback, which would mislead the other hosts.
            addresses[rank] = f"{cluster.host if is_loopback(host) else host}:{port}"
        ordered = [address for _, address in sorted(addresses.items())]
        for peer in peers:
            peer.sendall(json.dumps(ordered).encode() + b"\n")
        return ordered


def _report(cluster: Cluster) -> list[str]:
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while True:
        try:
            chief = socket.create_connection((cluster.host, cluster.port + 1), _TIMEOUT_SECONDS)
            break
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)
    with chief:
        chief.sendall(f"{cluster.rank} {reserve()}\n".encode())
        return json.loads(chief.makefile().readline())
