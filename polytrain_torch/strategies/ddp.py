"""torch's DistributedDataParallel."""

import atexit
import inspect
import os
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from functools import cache
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn.parallel import DistributedDataParallel

from polytrain.data.batch import Batch
from polytrain.distributed import cluster
from polytrain.errors import PolytrainError, require_choice
from polytrain.tree import Tree
from polytrain_torch import devices
from polytrain_torch.strategies.replicated import Replicated

_OPTIONS = inspect.signature(DistributedDataParallel.__init__).parameters
# Buffers are shared before they are used, so a broadcast at each forward pass would be wasted. The option was renamed.
_NO_BUFFER_SYNC = {"forward_sync_buffers" if "forward_sync_buffers" in _OPTIONS else "broadcast_buffers": False}


class DDP(Replicated):
    """One replica in each process, over NCCL on GPUs and gloo on CPUs, unless `process_group_backend` names another.

    `timeout` is the seconds that a collective may wait. `comm_hook` is `(state, hook)` for `register_comm_hook`.
    Other keywords go to `DistributedDataParallel`. A process group that exists already is used as it is.
    """

    def __init__(
        self,
        *,
        process_group_backend: str | None = None,
        timeout: float = 1800,
        comm_hook: tuple[Any, Any] | None = None,
        **options: Any,
    ) -> None:
        for name in options:
            require_choice("option of DDP", name, list(_OPTIONS)[2:])
        self._group_backend, self._timeout, self._comm_hook = process_group_backend, timeout, comm_hook
        self._options = {"gradient_as_bucket_view": True, **_NO_BUFFER_SYNC} | options
        self._ddp: Any = None
        self._wrapped_phase: str | None = None

    def _join(self, device: str) -> torch.device:
        place = cluster.detect()
        chosen = devices.choose(device, place.local_rank)
        if not distributed.is_initialized():
            backend = self._group_backend or ("gloo" if chosen.type == "cpu" else "nccl")
            timeout = timedelta(seconds=self._timeout)
            distributed.init_process_group(
                backend, rank=place.rank, world_size=place.size, timeout=timeout, **_meeting(place)
            )
            atexit.register(_leave)
        self.rank, self.processes = distributed.get_rank(), distributed.get_world_size()
        self._host_group = _host_group(distributed.group.WORLD)
        return chosen

    def train_step(self, batch: Batch, rates: Sequence[float], phase: str | None) -> None:
        if self._ddp is None or phase != self._wrapped_phase:
            self._wrap(batch._replace(shards=batch.shards[:1]), phase)
        super().train_step(batch, rates, phase)

    def _wrap(self, batch: Batch, phase: str | None) -> None:
        """Wrap the parameters that this phase uses, which spares DDP its search for unused ones at every step."""
        self._ddp, self._wrapped_phase = None, phase
        parameters = self._optimizer.parameters.values()
        if not self._options.get("find_unused_parameters"):
            for parameter in parameters:
                parameter.requires_grad_(True)
            self._rehearse(batch, phase)
            for parameter in parameters:
                parameter.requires_grad_(parameter.grad is not None)
        self._optimizer.zero_grad()
        self._ddp = DistributedDataParallel(self._forward, **self._options)
        if self._comm_hook is not None:
            self._ddp.register_comm_hook(*self._comm_hook)
        # DDP regroups gradients after its first pass. Sums round by their grouping, and a resume must be exact.
        self._rehearse(batch, phase)

    def _rehearse(self, batch: Batch, phase: str | None) -> None:
        self._compute_gradients(batch, phase)
        self._statistics.restore()

    def _train_forward(self, inputs: Tree) -> Tree:
        return (self._forward if self._ddp is None else self._ddp)(inputs)

    def _backward(self, loss: Tensor) -> None:
        # DDP averages, and each replica's loss is its share of the whole already.
        super()._backward(loss * self.processes)

    def _reducing(self, enabled: bool) -> AbstractContextManager[Any]:
        return nullcontext() if enabled or self._ddp is None else self._ddp.no_sync()

    def _all_reduce(self, tensor: Tensor) -> Tensor:
        distributed.all_reduce(tensor)
        return tensor

    def gather(self, value: Any) -> list[Any]:
        values = [None] * self.processes
        distributed.all_gather_object(values, value, self._host_group)
        return values

    def broadcast(self, value: Any) -> Any:
        values = [value]
        distributed.broadcast_object_list(values, 0, self._host_group)
        return values[0]


def _meeting(place: cluster.Cluster) -> dict[str, Any]:
    if place.size == 1:
        return {"store": distributed.HashStore()}
    if place.launcher == "horovod":
        raise PolytrainError(
            'DDP cannot run under horovodrun or mpirun. Use strategy="auto", or start it with torchrun.'
        )
    if place.host in ("localhost", "127.0.0.1") and sys.platform == "linux":
        # gloo would otherwise use the address of the host's name, which may not resolve.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    # env:// knows to join the store of torchrun's agent.
    return {"init_method": "env://" if place.launcher == "torchrun" else f"tcp://{place.host}:{place.port}"}


@cache
def _host_group(world: Any) -> Any:
    """Objects go over gloo, which keeps them off the GPU."""
    return world if distributed.get_backend() == "gloo" else distributed.new_group(backend="gloo")


def _leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
