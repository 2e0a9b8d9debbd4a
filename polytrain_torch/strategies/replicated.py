"""What the strategies with one replica in each of several processes share."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor

from polytrain import tree
from polytrain.data.batch import Batch, Shard
from polytrain.losses.base import Weights, counts_rows
from polytrain.nn import statistics
from polytrain.program import Program
from polytrain_torch.strategies.single import SingleDevice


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
    def setup(self, program: Program) -> None:
        super().setup(program)
        for layer in self._built.batch_norms().values():
            if layer.sync and self.processes > 1:
                layer.pool = self._pooled_moments

    def _pooled_moments(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return statistics.pooled_moments(x, self._live, lambda own: _Summed.apply(own, self._all_reduce))

    def _total(self, weights: Sequence[Weights], batch: Batch) -> Weights:
        if counts_rows(weights[0]) and batch.rows_are_exact:
            return batch.rows
        own = super()._total(weights, batch)
        parts = [self._as_float64(weight) for weight in tree.leaves(own)]
        return tree.with_leaves(own, self._all_reduce(torch.stack(parts)))

    def _as_float64(self, weight: Any) -> Tensor:
        if isinstance(weight, Tensor):
            return weight.double()
        return torch.full((), weight, dtype=torch.float64, device=self.device)

    @contextmanager
    def _passing(self, shard: Shard, is_last: bool) -> Iterator[None]:
        self._live = shard.live
        with self._reducing(is_last):
            yield

    def _all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum over the replicas, in place."""
        raise NotImplementedError

    def _reducing(self, enabled: bool) -> AbstractContextManager[Any]:
        """Inside, a backward pass ends with summed gradients if `enabled`, and else communicates nothing."""
        raise NotImplementedError
