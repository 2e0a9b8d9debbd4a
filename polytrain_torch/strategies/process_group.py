"""Joins and leaves torch.distributed's process group, and passes values between its processes."""

import atexit
import os
import time
from datetime import timedelta
from functools import cache
from itertools import count

import numpy as np
import torch
from torch import distributed

from polytrain.distributed import cluster
from polytrain.distributed.channel import Channel
from polytrain.distributed.network import interfaces, loopback, ports
from polytrain.errors import PolytrainError

_stores: dict[cluster.Cluster, distributed.Store] = {}
_joins = count()


class ProcessGroup(Channel):
    """The default process group, which is joined unless it exists already.

    `timeout` is the seconds that a collective may wait. `host` is a group of the same processes for CPU tensors.
    """

    def __init__(self, place: cluster.Cluster, *, backend: str, timeout: float) -> None:
        limit = timedelta(seconds=timeout)
        # The environment says nothing of a group that the user has made for other processes than the launcher's.
        if place.is_local and (not distributed.is_initialized() or distributed.get_world_size() == place.size):
            loopback.choose_for_engines()
        if not distributed.is_initialized():
            distributed.init_process_group(
                backend, rank=place.rank, world_size=place.size, timeout=limit, **_meeting(place, limit)
            )
            atexit.register(_leave)
        self.rank = distributed.get_rank()
        self.size = distributed.get_world_size()
        self.host = _host_group(distributed.group.WORLD, limit)

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        distributed.all_reduce(tensor)
        return tensor

    def broadcast_bytes(self, row: torch.Tensor) -> None:
        distributed.broadcast(row, 0, self.host if row.is_cpu else None)

    def _all_gather(self, row: np.ndarray) -> np.ndarray:
        rows = np.empty((self.size, len(row)), np.uint8)
        distributed.all_gather(list(torch.from_numpy(rows)), torch.from_numpy(row), self.host)
        return rows

    def _broadcast(self, buffer: np.ndarray, root: int) -> None:
        distributed.broadcast(torch.from_numpy(buffer), root, self.host)


def _meeting(place: cluster.Cluster, timeout: timedelta) -> dict[str, object]:
    if place.size == 1:
        return {"store": distributed.HashStore()}
    if place.launcher == "horovod":
        raise PolytrainError(
            'DDP cannot run under horovodrun or mpirun. Use strategy="auto", or start it with torchrun.'
        )
    if place.launcher == "torchrun" and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return {"init_method": "env://"}
    if place.is_local:
        return {"store": _local_store(place, timeout)}
    return {"init_method": "env://" if place.launcher == "torchrun" else f"tcp://{place.host}:{place.port}"}


def _local_store(place: cluster.Cluster, timeout: timedelta) -> distributed.Store:
    """Whatever host it is given, a TCPStore listens on all addresses, unless it is handed a socket.

    The store outlives its group, as a process may join again after the user has destroyed that.
    """
    if place not in _stores:
        try:
            server = None if place.rank else ports.listen(place.host, place.port).detach()
        except OSError as error:
            raise PolytrainError(
                f"The processes cannot meet at port {place.port} ({error.strerror}). Set another MASTER_PORT."
            ) from None
        _stores[place] = distributed.TCPStore(
            place.host, place.port, place.size, place.rank == 0, timeout, master_listen_fd=server
        )
    return distributed.PrefixStore(str(next(_joins)), _stores[place])


@cache
def _host_group(world: distributed.ProcessGroup, timeout: timedelta) -> distributed.ProcessGroup:
    """Values go over gloo, which keeps them off the GPU. A new group does not inherit the timeout."""
    if (backend := distributed.get_backend()) == "gloo":
        return world
    interfaces.choose_for_gloo(beside=backend)
    return distributed.new_group(backend="gloo", timeout=timeout)


def _leave() -> None:
    if distributed.is_initialized():
        # gloo's thread lets go of a collective's tensors after it has returned, and aborts if Python has ended by then.
        time.sleep(0.1)
        distributed.destroy_process_group()
