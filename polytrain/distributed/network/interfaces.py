"""Puts gloo on the network that NCCL uses.

gloo would take the address of the host's name, which is often loopback, or on a network that the others cannot reach.
"""

import os
import socket
import struct
import sys
from contextlib import suppress

_SIOCGIFFLAGS, _SIOCGIFADDR, _IFF_UP = 0x8913, 0x8915, 1
# Unless it is told, NCCL prefers InfiniBand, and then anything but loopback and the bridges of containers.
_DEFAULT_RULES = {"nccl": ("ib", "^docker,lo,virbr")}


def choose_for_gloo(beside: str) -> None:
    """`beside` is the backend of the job's main group. The user's own choice for gloo stands."""
    if "GLOO_SOCKET_IFNAME" in os.environ or sys.platform != "linux":
        return
    given = os.environ.get(f"{beside.upper()}_SOCKET_IFNAME")
    for rule in (given,) if given else _DEFAULT_RULES.get(beside, ()):
        if names := [name for name in _with_address() if _matches(name, rule)]:
            os.environ["GLOO_SOCKET_IFNAME"] = names[0]
            return


def _matches(name: str, rule: str) -> bool:
    """A rule lists prefixes. After `^` they are left out, and after `=` they are whole names."""
    patterns = rule.removeprefix("^")
    listed = tuple(part.partition(":")[0] for part in patterns.removeprefix("=").split(",") if part)
    is_listed = name in listed if patterns.startswith("=") else name.startswith(listed)
    return is_listed != rule.startswith("^")


def _with_address() -> list[str]:
    """The interfaces that are up and have an IPv4 address."""
    import fcntl

    names = []
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        for _, name in sorted(socket.if_nameindex()):
            request = struct.pack("40s", name.encode())
            with suppress(OSError):
                fcntl.ioctl(probe, _SIOCGIFADDR, request)
                if struct.unpack_from("H", fcntl.ioctl(probe, _SIOCGIFFLAGS, request), 16)[0] & _IFF_UP:
                    names.append(name)
    return names
