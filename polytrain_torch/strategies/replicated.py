"""What the strategies with one replica in each of several processes share."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor

from polytrain import tree
from polytrain.data.batch import Batch
from polytrain.errors import PolytrainError
from polytrain.losses.base import Weights, add_weights, counts_rows
from polytrain.nn import statistics
from polytrain.tree import Tree
from polytrain_torch import accelerators
from polytrain_torch.strategies.single import Pairs, SingleDevice, Unread


def flat_view(dense: Tensor) -> Tensor:
    """The tensor's memory in one row, whatever its order of axes. Collectives take only contiguous tensors."""
    return dense.as_strided((dense.numel(),), (1,))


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
    def _build(self) -> None:
        super()._build()
        if self._is_graphed and self.program.step is not None:
            raise PolytrainError(
                "A step of your own communicates at each turn, which a captured step cannot. Leave compile out."
            )
        # An NPU has no float64.
        self._wide_type = torch.float32 if isinstance(self._accelerator, accelerators.NPU) else torch.float64
        for layer in self._built.batch_norms().values():
            if layer.sync and self.processes > 1:
                if self._is_graphed:
                    raise PolytrainError(
                        "Synchronised batch norm communicates, which a captured step cannot. Leave one of them out."
                    )
                layer.pool = self._pooled_moments

    def _pooled_moments(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return statistics.pooled_moments(
            x, self._live, lambda own: _Summed.apply(own, self._all_reduce), self._wide_type
        )

    def _step(self, pairs: Pairs, batch: Batch, rates: Sequence[float]) -> Unread:
        live, totals = self._live_and_totals(pairs, batch)
        if not self._is_graphed:
            return self._whole_step(pairs, live, totals, rates)
        # The collectives and the update stay outside the graph.
        totals = tree.map_leaves(self._widened, totals)
        terms, gradients, self._statistics.saved = self._training_graph(
            (self._trained_phase, live), (pairs, totals)
        )
        self._add_up([gradient for gradient in gradients if gradient is not None])
        for parameter, gradient in zip(self._update.parameters.values(), gradients, strict=True):
            parameter.grad = gradient
        return self._finish(tree.map_leaves(torch.clone, terms), rates)

    def _add_up(self, gradients: list[Tensor]) -> None:
        flat = [flat_view(gradient) for gradient in gradients]
        torch._foreach_copy_(flat, self._all_reduce(torch.cat(flat)).split([len(part) for part in flat]))

    def _captured_step(self, static: Any, arguments: Tree) -> Tree:
        terms = self._accumulate(arguments[0], static[1], arguments[1])
        return terms, [parameter.grad for parameter in self._update.parameters.values()], self._statistics.saved

    def _live_and_totals(self, pairs: Pairs, batch: Batch) -> tuple[tuple[bool, ...], Weights]:
        """Which micro-batches are no filler, and the loss's weights over all micro-batches and replicas."""
        live, weights = tuple(micro_batch[0].live for micro_batch in batch.shards), self._weights_of(pairs)
        if counts_rows(weights[0]) and batch.rows_are_exact:
            return live, batch.rows
        own = add_weights(weights, live)
        parts = [self._widened(weight) for weight in tree.leaves(own)]
        return live, tree.with_leaves(own, self._all_reduce(torch.stack(parts)))

    def _widened(self, weight: Any) -> Tensor:
        if isinstance(weight, Tensor):
            return weight.to(self._wide_type)
        return torch.full((), weight, dtype=self._wide_type, device=self.device)

    @contextmanager
    def _passing(self, live: bool, is_last: bool) -> Iterator[None]:
        self._live = live
        with self._reducing(is_last and not self._is_graphed):
            yield

    def _all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum over the replicas, in place."""
        raise NotImplementedError

    def _reducing(self, enabled: bool) -> AbstractContextManager[Any]:
        """Inside, a backward pass ends with summed gradients if `enabled`, and else communicates nothing."""
        raise NotImplementedError
