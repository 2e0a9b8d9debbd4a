"""Keeps a native loss's value the same however a batch is split."""

from typing import Any

from polytrain import ops
from polytrain.labels import check_labels
from polytrain.losses.base import Loss, Weights
from polytrain.native.models import NativeModel
from polytrain.ops import Tensor
from polytrain.tree import Tree

_PENALTY = "penalty"


class MeanOverLabels(Loss):
    """torch's `CrossEntropyLoss` or `NLLLoss`, whose mean leaves ignored labels out and counts the class weights."""

    def __init__(self, function: Any) -> None:
        self.function = function

    @staticmethod
    def fits(function: Any) -> bool:
        is_known = type(function).__name__ in ("CrossEntropyLoss", "NLLLoss") and hasattr(
            function, "ignore_index"
        )
        return is_known and type(function).__module__.startswith("torch.") and function.reduction == "mean"

    def sums(self, outputs: Tree, targets: Tree) -> dict[str, Tensor]:
        if self.function.weight is not None:
            self.function.to(outputs)
        self.function.reduction = "sum"
        try:
            return {"": self.function(outputs, targets if targets.is_floating_point() else targets.long())}
        finally:
            self.function.reduction = "mean"

    def weights(self, targets: Tree) -> Weights:
        if targets.is_floating_point():
            return targets[:, 0].numel()
        counted = targets.long() != self.function.ignore_index
        if self.function.weight is None:
            return ops.sum(counted)
        return ops.sum(self.function.to(targets.device).weight[targets.long() * counted] * counted)

    def check(self, outputs: Tree, targets: Tree) -> None:
        if hasattr(outputs, "shape") and hasattr(targets, "shape") and targets.dtype.kind != "f":
            check_labels(targets, outputs.shape[1], self.function.ignore_index, type(self.function).__name__)


class WithPenalty(Loss):
    """Adds what the model's own regularisers ask for, as the term "penalty"."""

    def __init__(self, loss: Loss, model: NativeModel) -> None:
        self.loss, self.model = loss, model

    def sums(self, outputs: Tree, targets: Tree) -> dict[str, Tensor]:
        sums = self.loss.sums(outputs, targets)
        if (penalty := self.model.penalty()) is None:
            return sums
        weights = self.weights(targets)
        weight = weights[_PENALTY] if isinstance(weights, dict) else weights
        return sums | {
            _PENALTY: penalty * (ops.astype(weight, penalty.dtype) if hasattr(weight, "dtype") else weight)
        }

    def weights(self, targets: Tree) -> Weights:
        own = self.loss.weights(targets)
        return own | {_PENALTY: super().weights(targets)} if isinstance(own, dict) else own

    def check(self, outputs: Tree, targets: Tree) -> None:
        self.loss.check(outputs, targets)
