"""The passes of a sharded model, whose gradients FSDP sums."""

from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from polytrain.data.loading.batch import Shard
from polytrain.errors import PolytrainError
from polytrain.losses.base import Weights
from polytrain.utils.tree import Tree
from polytrain_torch import arrays
from polytrain_torch.sharding import misuse, placing
from polytrain_torch.sharding.model import REDUCES_UNUSED
from polytrain_torch.sharding.weights import ShardedWeights
from polytrain_torch.step.forward import Forward, Network
from polytrain_torch.step.replicated import ReplicatedStep
from polytrain_torch.step.training import Backward, Terms
from polytrain_torch.step.whole_batch import ReplicaCallbacks


@dataclass(eq=False, repr=False)
class ShardedForward(Forward):
    weights: ShardedWeights

    def run(self, model: Network, inputs: Tree) -> Tree:
        sharded, is_training = self.weights.model, self.weights.lockstep.is_in_step
        try:
            outputs = super().run(model, inputs)
            if not is_training:
                sharded.require_unchanged()
            return outputs
        except Exception as error:
            sharded.reset()
            if "DTensor" in str(error):
                raise PolytrainError(misuse.OUTSIDE_ITS_BLOCK) from error
            raise
        finally:
            if not is_training:
                sharded.root.reshard()


class ShardedStep(ReplicatedStep):
    _forward: ShardedForward
    _has_run = False

    def _may_branch(self) -> bool:
        return False

    def accumulate(self, shards: list[Shard], totals: Weights, backward: Backward | None = None) -> Terms:
        for name in self._forward.weights.shards:
            self._forward.built.tensors[name].grad = None
        return super().accumulate(shards, totals, backward)

    def _outputs(self, inputs: Tree) -> Tree:
        is_first, self._has_run = not self._has_run and self._program.compile is not True, True
        with (
            self._same_order(None) if self._calls is None else nullcontext(),
            misuse.FirstPass() if is_first else nullcontext(),
        ):
            return self._forward.run(self._forward.model, inputs)

    def _same_order(self, call: Hashable) -> AbstractContextManager[None]:
        return self._forward.weights.lockstep.same_order((self.phase, call), self.vote)

    @contextmanager
    def _part_scope(self, key: Hashable, valid: bool) -> Iterator[None]:
        """Between the parts, all replicas run on the same batch."""
        is_checked = key is not None and self._calls is not None
        with super()._part_scope(key, valid), self._same_order(key) if is_checked else nullcontext():
            yield

    def _links(self) -> ReplicaCallbacks:
        return super()._links()._replace(is_sharded=True)

    def _backward(self, loss: Tensor, is_last: bool) -> None:
        if arrays.is_sharded(loss):
            raise PolytrainError(misuse.OUTSIDE_ITS_BLOCK)
        reached = self._forward.weights.model.reached
        reached.clear()
        self._update.backward(loss, is_last)
        if self.is_valid:
            self._used |= reached

    def _finish_sums(self) -> None:
        """FSDP has summed the sharded gradients, after each micro-batch, so that no whole one is ever kept."""
        weights, trained = self._forward.weights, self._update.parameters
        weights.model.require_unchanged()
        sharded = {name: weights.built.tensors[name] for name in trained if name in weights.shards}
        for name, weight in sharded.items():
            trained[name].grad = None if weight.grad is None else placing.local(weight.grad)
        used = [name for name, weight in sharded.items() if id(weight) in self._used]
        if any(sharded[name].grad is None for name in used):
            raise PolytrainError(
                "FSDP did not see the model's outputs, so it summed no gradient. Return tensors, or tuples, dicts or "
                "dataclasses of them, and do not change them in place."
            )
        if self._native and sharded:
            if not REDUCES_UNUSED:
                self._require_same_used([name for name, weight in sharded.items() if weight.grad is not None])
            self._drop_unused([trained[name] for name in sharded], {id(trained[name]) for name in used})
        if whole := [parameter for name, parameter in trained.items() if name not in sharded]:
            self._sum_gradients(whole)

    def _require_same_used(self, names: list[str]) -> None:
        """An older FSDP sums whichever gradients each replica has."""
        if any(theirs != names for theirs in self._strategy.gather(names)):
            raise PolytrainError(
                f"The replicas used different weights in this step, which FSDP in torch {torch.__version__} cannot sum. "
                'Upgrade torch, or use strategy="ddp".'
            )
