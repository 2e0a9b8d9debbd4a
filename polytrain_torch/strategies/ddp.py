"""torch's DistributedDataParallel."""

import atexit
import inspect
import os
import sys
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from functools import cache
from typing import Any

from torch import Tensor, distributed
from torch.nn.parallel import DistributedDataParallel

from polytrain.data.batch import Batch
from polytrain.distributed import cluster
from polytrain.errors import PolytrainError, require_choice
from polytrain.hardware import Device
from polytrain_torch import accelerators
from polytrain_torch.strategies.replicated import Replicated
from polytrain_torch.strategies.single import Pairs

_OPTIONS = inspect.signature(DistributedDataParallel.__init__).parameters
# Buffers are shared before they are used, so a broadcast at each forward pass would be wasted. The option was renamed.
_NO_BUFFER_SYNC = {"forward_sync_buffers" if "forward_sync_buffers" in _OPTIONS else "broadcast_buffers": False}


class DDP(Replicated):
    """One replica in each process, over NCCL, HCCL or gloo by the device, unless `process_group_backend` names another.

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
        self._options = options
        self._ddp: Any = None
        self._wrapped_phase: str | None = None

    def _join(self, device: Device) -> accelerators.CPU:
        place = cluster.detect()
        chosen = accelerators.choose(device, place.local_rank)
        if not distributed.is_initialized():
            backend = self._group_backend or chosen.collectives
            timeout = timedelta(seconds=self._timeout)
            distributed.init_process_group(
                backend, rank=place.rank, world_size=place.size, timeout=timeout, **_meeting(place)
            )
            atexit.register(_leave)
        self.rank, self.processes = distributed.get_rank(), distributed.get_world_size()
        self._host_group = _host_group(distributed.group.WORLD)
        return chosen

    def _prepare(self, pairs: Pairs, batch: Batch) -> None:
        sums_by_itself = self._is_graphed or self.program.step is not None
        if not sums_by_itself and (self._ddp is None or self._trained_phase != self._wrapped_phase):
            self._wrap(pairs[:1], batch._replace(shards=batch.shards[:1]))

    def _wrap(self, pairs: Pairs, batch: Batch) -> None:
        """Wrap the parameters that this phase uses, which spares DDP its search for unused ones at every step."""
        self._ddp, self._wrapped_phase = None, self._trained_phase
        parameters = self._update.parameters.values()
        if not self._options.get("find_unused_parameters"):
            for parameter in parameters:
                parameter.requires_grad_(True)
            self._rehearse(pairs, batch)
            for parameter in parameters:
                parameter.requires_grad_(parameter.grad is not None)
        self._update.zero_grad()
        options = {"gradient_as_bucket_view": self._update.keeps_gradients, **_NO_BUFFER_SYNC} | self._options
        self._ddp = DistributedDataParallel(self._model, **options)
        if self._comm_hook is not None:
            self._ddp.register_comm_hook(*self._comm_hook)
        # DDP regroups gradients after its first pass. Sums round by their grouping, and a resume must be exact.
        self._rehearse(pairs, batch)

    def _rehearse(self, pairs: Pairs, batch: Batch) -> None:
        self._accumulate(pairs, *self._live_and_totals(pairs, batch), backward=lambda loss, _: loss.backward())
        self._statistics.restore()

    def _training_model(self) -> Any:
        return self._model if self._ddp is None else self._ddp

    def _backward(self, loss: Tensor, is_last: bool) -> None:
        # DDP averages, and each replica's loss is its share of the whole already.
        super()._backward(loss if self._ddp is None else loss * self.processes, is_last)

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
