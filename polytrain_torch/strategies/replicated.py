"""What the strategies with one replica in each of several processes share."""

from collections.abc import Sequence
from contextlib import ExitStack

from polytrain.data.loading.batch import Batch
from polytrain.distributed import cluster
from polytrain.step.options import Device
from polytrain.step.values import StepValues
from polytrain_torch import accelerators
from polytrain_torch.native.models import TorchModel
from polytrain_torch.step.replicated import Collectives
from polytrain_torch.strategies import shared_buffers
from polytrain_torch.strategies.process_group import ProcessGroup
from polytrain_torch.strategies.single import SingleDevice


class Replicated(SingleDevice):
    """Keeps the replicas' buffers alike. A subclass sets `_peers` in `_join`, and gives a `ReplicatedStep`."""

    _peers: Collectives
    _shares_buffers = True
    _buffers: shared_buffers.SharedBuffers | None = None

    def _enter_fit(self, stack: ExitStack) -> None:
        super()._enter_fit(stack)
        if isinstance(self._native, TorchModel):
            self._buffers = shared_buffers.SharedBuffers(
                self._native.with_loss_by_name(),
                self.gather,
                self._peers.broadcast_bytes,
                is_chief=self.rank == 0,
                sends_all=self._captured is not None,
            )

    def train_step(self, batch: Batch, rates: Sequence[float], phase: str | None) -> None:
        if self._shares_buffers and self.processes > 1:
            self._share_for_step()
        super().train_step(batch, rates, phase)

    def _share_for_step(self) -> None:
        if self._buffers is not None:
            return self._buffers.before_step()
        # Training does not read the running statistics of Keras's or polytrain's batch norm.
        unread = set(self.built.running_statistics())
        buffers = [self.built.tensors[name] for name in self.built.changing_buffers() if name not in unread]
        return shared_buffers.send(buffers, self._peers.broadcast_bytes, self.rank == 0)

    def share_buffers(self) -> None:
        if self._buffers is not None:
            self._buffers.share()

    def read_steps(self) -> list[StepValues]:
        if self._buffers is not None and self._unread:
            self._buffers.check()
        return super().read_steps()


class InProcessGroup(Replicated):
    """Communicates through `torch.distributed`."""

    _peers: ProcessGroup

    def __init__(self, process_group_backend: str | None, timeout: float) -> None:
        self._group_backend, self.timeout = process_group_backend, timeout

    def _join(self, device: Device) -> accelerators.CPU:
        job = cluster.detect()
        chosen = accelerators.choose(device, job.local_rank)
        chosen.make_current()
        self._peers = ProcessGroup(job, backend=self._group_backend or chosen.collectives, timeout=self.timeout)
        self.rank, self.processes = self._peers.rank, self._peers.size
        return chosen
