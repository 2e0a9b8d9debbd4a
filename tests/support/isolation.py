"""Runs a script where it can reach no host: in a network namespace that has loopback alone."""

import subprocess
import sys
from functools import cache

import pytest

from tests.support.places import environment

_LOOPBACK_UP = """
import fcntl, os, socket, struct, sys
assert [name for _, name in socket.if_nameindex()] == ["lo"]
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH14x", b"lo", IFF_UP))
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
"""
_COMMAND = ["unshare", "-n", sys.executable, "-c", _LOOPBACK_UP]


@cache
def _is_possible():
    try:
        return subprocess.run([*_COMMAND, "-c", ""], capture_output=True).returncode == 0
    except OSError:
        return False


def isolated_python(*arguments, cwd, status=0, **variables):
    if not _is_possible():
        pytest.skip("needs a network namespace of its own")
    command = [*_COMMAND, *map(str, arguments)]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=380, cwd=cwd, env=environment(**variables)
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done
