"""A training step on one replica among several, which sums its gradient with theirs."""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from typing import Protocol

import torch
from torch import Tensor

from polytrain.data.loading.batch import Batch, Shard
from polytrain.errors import PolytrainError
from polytrain.losses.base import Weights
from polytrain.losses.model_loss import ModelLoss
from polytrain.nn import statistics
from polytrain.step.strategies.capabilities import FullStrategy, Peers
from polytrain.step.whole_batch.pieces import DIFFERENTIATES
from polytrain_torch import arrays
from polytrain_torch.step.forward import Forward
from polytrain_torch.step.randomness import Randomness
from polytrain_torch.step.training import Backward, Terms, TrainingStep
from polytrain_torch.step.whole_batch import ReplicaCallbacks

_BUCKET_VALUES = 2**23


class Collectives(Peers, Protocol):
    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum over the replicas, in place."""

    def broadcast_bytes(self, row: Tensor) -> None:
        """Overwrite it with the chief's."""


class _Summed(torch.autograd.Function):
    """The sum over replicas, whose gradient is the sum of theirs."""

    @staticmethod
    def forward(context: torch.autograd.Function, x: Tensor, all_reduce: Callable[[Tensor], Tensor]) -> Tensor:
        context.all_reduce = all_reduce
        return all_reduce(x.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(context: torch.autograd.Function, gradient: Tensor) -> tuple[Tensor, None]:
        return context.all_reduce(gradient.clone(memory_format=torch.contiguous_format)), None


class ReplicatedStep(TrainingStep):
    """A subclass has its engine send gradients during the backward pass. Where it cannot, they are summed after it."""

    is_replicated = True
    _follows_branches = False

    def __init__(
        self, forward: Forward, randomness: Randomness, strategy: FullStrategy, peers: Collectives
    ) -> None:
        super().__init__(forward, randomness, strategy)
        self._all_reduce = peers.all_reduce
        self._reached: set[int] = set()
        """The ids of the parameters that the last backward pass gave a gradient."""
        pools = [(layer, "pool") for layer in forward.built.batch_norms().values() if layer.sync]
        pools += [(part, "_pool") for part in forward.built.translated().values() if part._syncs]
        for layer, key in pools if strategy.processes > 1 else ():
            if forward.is_graphed:
                raise PolytrainError(
                    "Synchronised batch norm communicates, which a captured step cannot. Leave compile out, or let "
                    "each replica use its own rows, with sync_batch_norm=false in a recipe."
                )
            setattr(layer, key, self._pooled_moments)

    def enter_fit(self, stack: ExitStack) -> None:
        super().enter_fit(stack)
        self._sparse = set(map(id, self._native.sparse_parameters() if self._native else ()))
        if self._may_branch():
            for parameter in self._update.parameters.values():
                hook = parameter.register_post_accumulate_grad_hook(
                    lambda weight: self._reached.add(id(weight))
                )
                stack.callback(hook.remove)
            self._follows_branches = True
            stack.callback(setattr, self, "_follows_branches", False)

    def _may_branch(self) -> bool:
        """Whether the data may decide which parameters get a gradient, and so differ from replica to replica."""
        return self._native is not None and not self._forward.is_graphed and self._program.step is None

    @property
    def _overlaps(self) -> bool:
        """Whether gradients may be sent while the backward pass goes on. One that joins calls communicates itself."""
        program = self._program
        joins_calls = program.whole_batch.is_opaque and isinstance(program.loss, ModelLoss)
        return not (self._forward.is_graphed or joins_calls) and program.auto_accumulate is None

    def totals(self, shards: list[Shard], batch: Batch | None) -> Weights:
        widest, rows = self._forward.accelerator.widest, batch.rows if batch and batch.rows_are_exact else None
        with self._forward.placement.on_use():
            return self._program.total_weights(
                shards,
                rows,
                lambda weights: self._vote_and_reduce(torch.stack(list(map(widest, weights)))).unbind(),
            )

    def accumulate(self, shards: list[Shard], totals: Weights, backward: Backward | None = None) -> Terms:
        self._used: set[int] = set()
        terms = super().accumulate(shards, totals, backward)
        self._finish_sums()
        if self._follows_branches:
            self._drop_unused(list(self._update.parameters.values()), self._used)
        return terms

    def _backward(self, loss: Tensor, is_last: bool) -> None:
        self._reached.clear()
        self._update.backward(loss, is_last)
        if not self._follows_branches:
            return
        if self.is_valid:
            self._used |= self._reached
        # The engine sends gradients as they arrive, and waits for one from each parameter.
        parameters = self._update.parameters.values() if is_last else ()
        if missed := [parameter for parameter in parameters if id(parameter) not in self._reached]:
            torch.autograd.backward(missed, list(map(self._zero_gradient, missed)))

    def _zero_gradient(self, parameter: Tensor) -> Tensor:
        zeros = torch.zeros_like(parameter)
        return zeros.to_sparse(1) if id(parameter) in self._sparse else zeros

    def _finish_sums(self) -> None:
        """After the last micro-batch, sum the gradients that were not sent during the backward pass."""
        if not (self._overlaps or self.replays):
            self._sum_gradients(list(self._update.parameters.values()))

    def _sum_gradients(self, parameters: list[Tensor]) -> None:
        if self._native is None:
            return self.add_up([parameter.grad for parameter in parameters if parameter.grad is not None])
        used = {id(parameter) for parameter in parameters if parameter.grad is not None}
        for parameter in parameters:
            parameter.grad = (
                torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
            )
        self.add_up([parameter.grad for parameter in parameters])
        return self._drop_unused(parameters, used)

    def add_up(self, gradients: list[Tensor]) -> None:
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
                    sums = self._all_reduce(torch.cat(bucket))
                    torch._foreach_copy_(bucket, sums.split(list(map(len, bucket))))
                bucket, size = [], 0

    def _drop_unused(self, parameters: list[Tensor], used: Collection[int]) -> None:
        """What no replica has used gets no gradient, as momentum and weight decay would act on a zero."""
        if len(used) == len(parameters):
            # The answer is known here, so the host need not wait for it.
            self._all_reduce(torch.ones(len(parameters), device=self._device))
            return
        flags = torch.tensor([float(id(parameter) in used) for parameter in parameters], device=self._device)
        for parameter, users in zip(parameters, self._all_reduce(flags).tolist(), strict=True):
            if not users:
                parameter.grad = None

    def _whole_loss(self, terms: Terms) -> Tensor:
        return self._all_reduce(super()._whole_loss(terms))

    def _links(self) -> ReplicaCallbacks:
        return super()._links()._replace(summed=self._joined)

    def _joined(self, x: Tensor) -> Tensor:
        def refuse_in_loss(gradient: Tensor) -> None:
            if self._is_in_loss:
                raise PolytrainError(DIFFERENTIATES)

        if (total := self._summed(x)).requires_grad:
            total.register_hook(refuse_in_loss)
        return total

    def _pooled_moments(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return statistics.pooled_moments(x, self.is_valid, self._summed, self._forward.accelerator.widest_type)

    def _summed(self, x: Tensor) -> Tensor:
        return _Summed.apply(x, self._vote_and_reduce)

    def _vote_and_reduce(self, tensor: Tensor) -> Tensor:
        self.vote()
        return self._all_reduce(tensor)
