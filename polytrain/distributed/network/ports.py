"""Finds ports for a job, and keeps them until its processes listen there."""

import socket
from contextlib import ExitStack

from polytrain.distributed.network import loopback


def reserve(count: int = 1) -> int:
    """The first of `count` free ports in a row.

    Seconds pass until a new process listens, in which the system could give the port to any connection. So each is
    left in TIME_WAIT for about a minute, where only a server that asks for it by number and with SO_REUSEADDR gets it.
    """
    while True:
        with ExitStack() as stack:
            probes = [stack.enter_context(socket.socket()) for _ in range(count)]
            probes[0].bind((loopback.ADDRESS, 0))
            first = probes[0].getsockname()[1]
            try:
                for port, probe in enumerate(probes[1:], first + 1):
                    probe.bind((loopback.ADDRESS, port))
            except (OSError, OverflowError):  # that port is taken, or past the last
                continue
            for probe in probes:
                _leave_in_time_wait(probe)
            return first


def _leave_in_time_wait(server: socket.socket) -> None:
    """That is the state of the side that closes a connection first."""
    server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    server.listen()
    with socket.create_connection(server.getsockname()) as client:
        server.accept()[0].close()
        client.recv(1)


def listen(host: str, port: int = 0) -> socket.socket:
    """A server for the job's other processes. It is open to the network only if they reach `host` over it."""
    return socket.create_server((host if host == loopback.ADDRESS else "", port), backlog=1024)
