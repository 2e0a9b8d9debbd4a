"""A user's script that reports where it and its launcher listen: `exposed.py BACKEND FOLDER TEST_PID [NPROC]`."""

import json
import os
import sys
from collections import deque
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

import numpy as np

from polytrain import launch
from polytrain.distributed import cluster
from tests.support.models import make, rows


class Labels:
    """A metric whose state is no data, and is None on a replica that gets no rows."""

    def empty(self):
        return None

    def update(self, state, reduced):
        return self.merge(state, deque(reduced[1].tolist()))

    def merge(self, a, b):
        return b if a is None else a if b is None else a + b

    def compute(self, state):
        return len(state)


def listening(pid):
    """The process's TCP servers as (is loopback, port), from the kernel's tables."""
    held = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            held.add(str(descriptor.readlink()))
    found = []
    for table in Path(f"/proc/{pid}/net").glob("tcp*"):
        for fields in map(str.split, table.read_text().splitlines()[1:]):
            if fields[3] == "0A" and f"socket:[{fields[9]}]" in held:
                words, port = fields[1].split(":")
                address = ip_address(np.frombuffer(bytes.fromhex(words), ">u4").astype("=u4").tobytes())
                is_loopback = (getattr(address, "ipv4_mapped", None) or address).is_loopback
                found.append((is_loopback, int(port, 16)))
    return found


def _launchers(test):
    pid = os.getppid()
    while pid != test:
        yield pid
        pid = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def main(backend, folder, test):
    # The watchdog's server and the address exchange close as soon as all have connected.
    bound = []
    sys.addaudithook(lambda event, arguments: event == "socket.bind" and bound.append(arguments[1]))
    trainer = make(backend, strategy="auto", metrics={"labels": Labels()}, out=Path(folder, "run"))
    trainer.fit(rows(), steps=2, batch_size=8)
    rank, large = cluster.detect().rank, np.arange(2**24 + 3, dtype=np.uint8)
    assert np.array_equal(trainer.strategy.broadcast(None if rank else large), large)
    assert np.array_equal(trainer.strategy.gather(large[: rank * 2**20])[1], large[: 2**20])
    report = {
        "labels": [trainer.evaluate(rows(count), batch_size=4)["labels"] for count in (1, 9)],
        "own": listening(os.getpid()),
        "launcher": [server for pid in _launchers(int(test)) for server in listening(pid)],
        "bound": [address[0] for address in bound if isinstance(address, tuple)],
        "nccl": os.environ.get("NCCL_SOCKET_IFNAME"),
    }
    Path(folder, f"report-{rank}").write_text(json.dumps(report))
    trainer.strategy.gather(None)


if __name__ == "__main__":
    launch(main, *sys.argv[1:4], nproc=int(sys.argv[4]) if sys.argv[4:] else 1)
