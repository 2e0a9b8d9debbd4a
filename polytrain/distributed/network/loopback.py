"""Keeps the sockets of a job on one machine away from the network."""

import ipaddress
import os
import socket
from contextlib import suppress
from pathlib import Path

ADDRESS = "127.0.0.1"
_INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "HCCL_SOCKET_IFNAME", "HOROVOD_GLOO_IFACE")


def is_loopback(host: str) -> bool:
    """By the text alone: a host's own name often resolves to loopback there, while other hosts reach it by that name."""
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def _interface() -> str | None:
    return next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None)


def choose_for_engines() -> None:
    """Each library would take the interface of the host's name, or the first real one. The user's choice stands."""
    if interface := _interface():
        for variable in _INTERFACE_VARIABLES:
            os.environ.setdefault(variable, interface)


def confine(port: int) -> None:
    """Tie this process's server at `port` to the loopback interface, for a library that binds all addresses.

    It needs Linux 5.7, or an older one and root. Elsewhere the port stays open.
    """
    if not hasattr(socket, "SO_BINDTODEVICE"):
        return
    for link in Path("/proc/self/fd").glob("*"):
        with suppress(OSError):
            if not link.is_socket():
                continue
            with socket.socket(fileno=os.dup(int(link.name))) as found:
                is_tcp = found.family in (socket.AF_INET, socket.AF_INET6)
                is_server = is_tcp and found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                if is_server and found.getsockname()[1] == port:
                    found.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
