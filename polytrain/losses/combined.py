"""Several losses as one."""

from typing import Any

from polytrain.losses.base import Loss, Weights, as_loss, counts_rows, weight_of
from polytrain.ops import Tensor
from polytrain.tree import Tree


class Sum(Loss):
    """Adds up losses, which are logged by their names: `Sum(dice=Dice(), ce=(0.5, CrossEntropy()))`."""

    def __init__(self, **parts: Any) -> None:
        pairs = {name: part if isinstance(part, tuple) else (1.0, part) for name, part in parts.items()}
        self.parts: dict[str, tuple[float, Any]] = {
            name: (factor, as_loss(loss)) for name, (factor, loss) in pairs.items()
        }

    def sums(self, outputs: Tree, targets: Tree) -> dict[str, Tensor]:
        return {
            f"{name}/{term}" if term else name: factor * value
            for name, (factor, loss) in self.parts.items()
            for term, value in loss.sums(outputs, targets).items()
        }

    def weights(self, targets: Tree) -> Weights:
        each = {name: loss.weights(targets) for name, (_, loss) in self.parts.items()}
        if all(map(counts_rows, each.values())):
            return next(iter(each.values()))
        return {
            f"{name}/{term}" if term else name: weight_of(term, own)
            for name, own in each.items()
            for term in (own if isinstance(own, dict) else [""])
        }

    def check(self, outputs: Tree, targets: Tree) -> None:
        for _, loss in self.parts.values():
            loss.check(outputs, targets)
