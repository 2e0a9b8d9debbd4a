"""What the strategies with one replica in each of several processes share."""

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, distributed

from polytrain.data.loading.batch import Batch, Shard
from polytrain.distributed import cluster
from polytrain.errors import PolytrainError
from polytrain.losses.base import Weights
from polytrain.nn import statistics
from polytrain.step.options import Device
from polytrain.step.values import StepValues
from polytrain.step.whole_batch.pieces import DIFFERENTIATES
from polytrain_torch import accelerators, arrays
from polytrain_torch.step.whole_batch import Links
from polytrain_torch.strategies import shared_buffers
from polytrain_torch.strategies.process_group import ProcessGroup
from polytrain_torch.strategies.single import SingleDevice

_BUCKET_VALUES = 2**23


class _Summed(torch.autograd.Function):
    """The sum over replicas, whose gradient is the sum of theirs."""

    @staticmethod
    def forward(context: Any, x: Tensor, all_reduce: Callable[[Tensor], Tensor]) -> Tensor:
        context.all_reduce = all_reduce
        return all_reduce(x.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.all_reduce(gradient.clone(memory_format=torch.contiguous_format)), None


class Replicated(SingleDevice):
    """A subclass says how to join the other processes, and how to reduce, gather and broadcast."""

    _follows_branches = False
    _shares_buffers = True
    _buffers: shared_buffers.SharedBuffers | None = None

    def _build(self) -> None:
        super()._build()
        pools = [(layer, "pool") for layer in self._built.batch_norms().values() if layer.sync]
        pools += [(part, "_pool") for part in self._built.translated().values() if part._syncs]
        for layer, key in pools if self.processes > 1 else ():
            if self._is_graphed:
                raise PolytrainError(
                    "Synchronised batch norm communicates, which a captured step cannot. Leave compile out, or let "
                    "each replica use its own rows, with sync_batch_norm=false in a recipe."
                )
            setattr(layer, key, self._pooled_moments)

    def _enter_fit(self, stack: ExitStack) -> None:
        super()._enter_fit(stack)
        if hasattr(self._native, "with_loss_by_name"):
            self._buffers = shared_buffers.SharedBuffers(
                self._native.with_loss_by_name(),
                self.gather,
                self._broadcast_bytes,
                is_chief=self.rank == 0,
                sends_all=self._is_graphed,
            )
        if self._may_branch():
            for parameter in self._update.parameters.values():
                hook = parameter.register_post_accumulate_grad_hook(lambda own: self._reached.add(id(own)))
                stack.callback(hook.remove)
            self._follows_branches = True
            stack.callback(setattr, self, "_follows_branches", False)

    def train_step(self, batch: Batch, rates: Sequence[float], phase: str | None) -> None:
        if self._shares_buffers and self.processes > 1:
            self._share_for_step()
        super().train_step(batch, rates, phase)

    def share_buffers(self) -> None:
        """Also those that have grown, or are not saved."""
        if self._buffers is not None:
            self._buffers.share()

    def _share_for_step(self) -> None:
        if self._buffers is not None:
            return self._buffers.before_step()
        # Training does not read the running statistics of Keras's or polytrain's batch norm.
        unread = set(self._built.running_statistics())
        buffers = [self._built.tensors[name] for name in self._built.changing_buffers() if name not in unread]
        return shared_buffers.send(buffers, self._broadcast_bytes, self.rank == 0)

    def read_steps(self) -> list[StepValues]:
        if self._buffers is not None and self._unread:
            self._buffers.check()
        return super().read_steps()

    def _may_branch(self) -> bool:
        """Whether the data may decide which parameters get a gradient, and so differ from replica to replica."""
        is_plain = not self._is_graphed and self.program.step is None
        return self._native is not None and is_plain

    def _accumulate(
        self, shards: list[Shard], totals: Weights, backward: Callable[[Tensor, bool], None] | None = None
    ) -> dict[str, Tensor]:
        self._reached: set[int] = set()
        self._used: set[int] = set()
        terms = super()._accumulate(shards, totals, backward)
        self._finish_sums()
        if self._follows_branches:
            self._drop_unused(list(self._update.parameters.values()), self._used)
        return terms

    def _finish_sums(self) -> None:
        """After the last micro-batch, sum the gradients that were not sent during the backward pass."""
        if not (self._overlaps or self._replays):
            self._sum_gradients(list(self._update.parameters.values()))

    def _backward(self, loss: Tensor, is_last: bool) -> None:
        self._reached.clear()
        super()._backward(loss, is_last)
        if not self._follows_branches:
            return
        if self._valid:
            self._used |= self._reached
        # The engine sends gradients as they arrive, and waits for one from each parameter.
        if is_last and (
            missed := [own for own in self._update.parameters.values() if id(own) not in self._reached]
        ):
            zeros = [torch.zeros_like(own) for own in missed]
            zeros = [
                own.to_sparse(1) if id(at) in self._sparse else own
                for at, own in zip(missed, zeros, strict=True)
            ]
            torch.autograd.backward(missed, zeros)

    def _drop_unused(self, parameters: list[Tensor], used: Collection[int]) -> None:
        """What no replica has used gets no gradient, as momentum and weight decay would act on a zero."""
        if len(used) == len(parameters):
            # The answer is known here, so the host need not wait for it.
            self._all_reduce(torch.ones(len(parameters), device=self.device))
            return
        own = torch.tensor([float(id(parameter) in used) for parameter in parameters], device=self.device)
        for parameter, users in zip(parameters, self._all_reduce(own).tolist(), strict=True):
            if not users:
                parameter.grad = None

    def _sum_gradients(self, parameters: list[Tensor]) -> None:
        if self._native is None:
            return self._add_up([own.grad for own in parameters if own.grad is not None])
        used = {id(own) for own in parameters if own.grad is not None}
        for own in parameters:
            own.grad = torch.zeros_like(own) if own.grad is None else own.grad.to_dense()
        self._add_up([own.grad for own in parameters])
        return self._drop_unused(parameters, used)

    def _whole_loss(self, terms: dict[str, Tensor]) -> Tensor:
        return self._all_reduce(super()._whole_loss(terms))

    def _summed(self, x: Tensor) -> Tensor:
        return _Summed.apply(x, self._all_reduce_in_step)

    def _joined(self, x: Tensor) -> Tensor:
        def refuse_in_loss(gradient: Tensor) -> None:
            if self._is_in_loss:
                raise PolytrainError(DIFFERENTIATES)

        if (total := self._summed(x)).requires_grad:
            total.register_hook(refuse_in_loss)
        return total

    def _links(self) -> Links:
        return super()._links()._replace(gather=self._gather_in_step, summed=self._joined)

    def _pooled_moments(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return statistics.pooled_moments(
            x,
            self._valid,
            self._summed,
            self._accelerator.widest_type,
        )

    def _can_capture_update(self) -> bool:
        return False

    def _add_up(self, gradients: list[Tensor]) -> None:
        """In buckets, as joining them takes memory."""
        bucket: list[Tensor] = []
        size = 0
        for number, gradient in enumerate(gradients, 1):
            bucket.append(arrays.flat_view(gradient))
            size += gradient.numel()
            if size >= _BUCKET_VALUES or number == len(gradients):
                if len(bucket) == 1:
                    self._all_reduce(bucket[0])
                else:
                    torch._foreach_copy_(
                        bucket, self._all_reduce(torch.cat(bucket)).split(list(map(len, bucket)))
                    )
                bucket, size = [], 0

    def _weight_totals(self, shards: list[Shard], batch: Batch | None) -> Weights:
        return self.program.total_weights(
            shards,
            batch.rows if batch and batch.rows_are_exact else None,
            lambda weights: self._all_reduce_in_step(torch.stack(list(map(self._widened, weights)))).unbind(),
        )

    def _all_reduce_in_step(self, tensor: Tensor) -> Tensor:
        self._vote()
        return self._all_reduce(tensor)

    def _all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum over the replicas, in place."""
        raise NotImplementedError

    def _broadcast_bytes(self, row: Tensor) -> None:
        """Overwrite it with the chief's."""
        raise NotImplementedError


class InProcessGroup(Replicated):
    """Communicates through `torch.distributed`."""

    def __init__(self, process_group_backend: str | None, timeout: float) -> None:
        self._group_backend, self.timeout = process_group_backend, timeout

    def _join(self, device: Device) -> accelerators.CPU:
        job = cluster.detect()
        chosen = accelerators.choose(device, job.local_rank)
        chosen.make_current()
        self._group = ProcessGroup(job, backend=self._group_backend or chosen.collectives, timeout=self.timeout)
        self.rank, self.processes = self._group.rank, self._group.size
        return chosen

    def _all_reduce(self, tensor: Tensor) -> Tensor:
        distributed.all_reduce(tensor)
        return tensor

    def _broadcast_bytes(self, row: Tensor) -> None:
        distributed.broadcast(row, 0, self._group.host if row.is_cpu else None)

    def gather(self, value: Any) -> list[Any]:
        return self._group.gather(value)

    def broadcast(self, value: Any) -> Any:
        return self._group.broadcast(value)
