"""Horovod."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType

import numpy as np
import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from polytrain.distributed import cluster
from polytrain.distributed.channel import Channel
from polytrain.distributed.network import loopback
from polytrain.errors import PolytrainError
from polytrain.step.options import Device
from polytrain.step.strategies.capabilities import FullStrategy
from polytrain_torch import accelerators
from polytrain_torch.arrays import flat_view
from polytrain_torch.step.forward import Forward
from polytrain_torch.step.randomness import Randomness
from polytrain_torch.step.replicated import ReplicatedStep
from polytrain_torch.strategies.replicated import Replicated


class Horovod(Replicated):
    """Trains one replica in each process that `horovodrun` started, whose flags tune fusion and the transport.

    Each gradient goes to Horovod as soon as it is ready, as under its `DistributedOptimizer`. That wrapper is not
    used, as it gives unused parameters a zero gradient, which momentum and weight decay would act on.
    """

    _peers: "_HorovodChannel"

    def _join(self, device: Device) -> accelerators.CPU:
        try:
            import horovod.torch as hvd
        except ImportError:
            raise PolytrainError(
                "Horovod is not installed for this torch. Run scripts/build-horovod in polytrain's folder, or start "
                "the run with --nproc or torchrun, which use DDP."
            ) from None
        job = cluster.detect()
        # Under a launcher of MPI that `detect` does not know, each process takes itself to be alone.
        if job.launcher is not None and job.is_local:
            loopback.choose_for_engines()
        hvd.init()
        if hvd.size() < job.size:
            raise PolytrainError(
                'Horovod needs horovodrun to start its processes. Use that, or strategy="auto".'
            )
        self._peers, self.rank, self.processes = _HorovodChannel(hvd), hvd.rank(), hvd.size()
        chosen = accelerators.choose(device, hvd.local_rank())
        chosen.make_current()
        return chosen

    def _new_step(self, forward: Forward) -> "_HorovodStep":
        if not forward.update.keeps_gradients:
            raise PolytrainError(
                "Horovod works with neither apex nor an NPU. Start the run with --nproc or torchrun."
            )
        return _HorovodStep(forward, self._randomness, self, self._peers)


class _HorovodStep(ReplicatedStep):
    def __init__(
        self, forward: Forward, randomness: Randomness, strategy: FullStrategy, peers: "_HorovodChannel"
    ) -> None:
        super().__init__(forward, randomness, strategy, peers)
        self._hvd = peers.hvd
        self._pending: list[int] | None = None
        if not self._native:  # the hooks may stay, as the parameters are not the user's
            self._hook_gradients()

    def enter_fit(self, stack: ExitStack) -> None:
        super().enter_fit(stack)
        if not self._native or self._program.step is not None:  # a manual step sums before each update
            return
        for name, parameter in self._update.parameters.items():
            if id(parameter) in self._sparse:
                raise _sparse_gradient(name)
        for hook in self._hook_gradients():
            stack.callback(hook.remove)

    def _hook_gradients(self) -> list[RemovableHandle]:
        # A graph's gradients are summed after it, and its guard would follow a hook to this step's changing state.
        if self._forward.is_graphed:
            return []
        return [
            parameter.register_post_accumulate_grad_hook(partial(self._send_gradient, name))
            for name, parameter in self._update.parameters.items()
        ]

    def _send_gradient(self, name: str, parameter: Tensor) -> None:
        if self._pending is not None:
            assert parameter.grad is not None
            if parameter.grad.is_sparse:  # from a function, which no look at the layers shows
                raise _sparse_gradient(name)
            flat = flat_view(parameter.grad)
            self._pending.append(self._hvd.allreduce_async_(flat, name=name, op=self._hvd.Sum))

    @contextmanager
    def _reducing(self, is_last: bool) -> Iterator[None]:
        self._pending = [] if is_last and self._overlaps else None
        try:
            yield
            for handle in self._pending or ():
                self._hvd.synchronize(handle)
        finally:
            self._pending = None


def _sparse_gradient(name: str) -> PolytrainError:
    return PolytrainError(
        f"{name} has a sparse gradient, and the Horovod strategy sums only dense ones. Set sparse=False, or start the "
        "run with --nproc or torchrun, which use DDP."
    )


class _HorovodChannel(Channel):
    def __init__(self, hvd: ModuleType) -> None:
        self.hvd, self.rank, self.size = hvd, hvd.rank(), hvd.size()

    def all_reduce(self, tensor: Tensor) -> Tensor:
        return self.hvd.allreduce_(tensor, op=self.hvd.Sum)

    def broadcast_bytes(self, row: Tensor) -> None:
        self.hvd.broadcast_(row, 0)

    def _all_gather(self, row: np.ndarray) -> np.ndarray:
        return self.hvd.allgather(torch.from_numpy(row)[None], name="gathered").numpy()

    def _broadcast(self, buffer: np.ndarray, root: int) -> None:
        self.hvd.broadcast_(torch.from_numpy(buffer), root, name="broadcast")
