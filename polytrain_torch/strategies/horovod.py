"""Horovod."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from polytrain.distributed import cluster
from polytrain.errors import PolytrainError
from polytrain.hardware import Device
from polytrain_torch import accelerators
from polytrain_torch.strategies.replicated import Replicated, flat_view


class Horovod(Replicated):
    """One replica in each process that `horovodrun` started. Its own flags tune fusion and the transport.

    Each gradient goes to Horovod as soon as it is ready, as under its `DistributedOptimizer`. That wrapper is not
    used, as it gives unused parameters a zero gradient, which momentum and weight decay would act on.
    """

    def _build(self) -> None:
        super()._build()
        if not self._update.keeps_gradients:
            raise PolytrainError(
                "Horovod works with neither apex nor an NPU. Start the run with --nproc or torchrun."
            )
        self._pending: list[Any] | None = None
        for name, parameter in self._update.parameters.items():
            parameter.register_post_accumulate_grad_hook(partial(self._send_gradient, name))

    def _join(self, device: Device) -> accelerators.CPU:
        try:
            import horovod.torch as hvd
        except ImportError:
            raise PolytrainError(
                "Horovod is not installed for this torch. Run scripts/build-horovod in polytrain's folder, or start "
                "the run with --nproc or torchrun, which use DDP."
            ) from None
        hvd.init()
        if hvd.size() < cluster.detect().size:
            raise PolytrainError(
                'Horovod needs horovodrun to start its processes. Use that, or strategy="auto".'
            )
        self._hvd, self.rank, self.processes = hvd, hvd.rank(), hvd.size()
        return accelerators.choose(device, hvd.local_rank())

    def _send_gradient(self, name: str, parameter: Tensor) -> None:
        if self._pending is not None:
            flat = flat_view(parameter.grad)
            self._pending.append(self._hvd.allreduce_async_(flat, name=name, op=self._hvd.Sum))

    @contextmanager
    def _reducing(self, enabled: bool) -> Iterator[None]:
        self._pending = [] if enabled else None
        try:
            yield
            for handle in self._pending or ():
                self._hvd.synchronize(handle)
        finally:
            self._pending = None

    def _all_reduce(self, tensor: Tensor) -> Tensor:
        return self._hvd.allreduce_(tensor, op=self._hvd.Sum)

    def gather(self, value: Any) -> list[Any]:
        # Horovod matches calls by name, and would name each by its value's type, which differs between processes.
        return self._hvd.allgather_object(value, name="gathered")

    def broadcast(self, value: Any) -> Any:
        return self._hvd.broadcast_object(value, 0, name="broadcast")
