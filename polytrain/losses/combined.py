"""Several losses as one."""

from typing import Any

from polytrain.losses.base import Loss, Weights, counts_rows, sums_of, weight_of
from polytrain.losses.functions import as_loss
from polytrain.ops import Tensor
from polytrain.utils.tree import Tree


class Sum(Loss):
    """Adds up several losses of the same outputs and targets.

    Args:
        **parts: Each is a loss, or a pair of a factor and a loss. It is logged under its keyword, with the
            factor applied.

    Examples:
        >>> loss = losses.Sum(squared=losses.MSE(), absolute=(0.5, losses.L1()))
        >>> Trainer(nn.Identity(), loss=loss).evaluate((np.array([[3.0]]), np.array([[1.0]])))
        {'loss': 5.0, 'loss/squared': 4.0, 'loss/absolute': 1.0}
    """

    def __init__(self, **parts: Any) -> None:
        pairs = {name: part if isinstance(part, tuple) else (1.0, part) for name, part in parts.items()}
        self.parts: dict[str, tuple[float, Any]] = {
            name: (factor, as_loss(loss)) for name, (factor, loss) in pairs.items()
        }

    def sums(self, outputs: Tree, targets: Tree, sample_weight: Tree = None) -> dict[str, Tensor]:
        return {
            f"{name}/{term}" if term else name: factor * value
            for name, (factor, loss) in self.parts.items()
            for term, value in sums_of(loss, outputs, targets, sample_weight).items()
        }

    def weights(self, targets: Tree) -> Weights:
        return _joined({name: loss.weights(targets) for name, (_, loss) in self.parts.items()})

    def _masked_weights(self, outputs: Tree, targets: Tree, sample_weight: Tree) -> Weights:
        given = outputs, targets, sample_weight
        return _joined({name: loss._masked_weights(*given) for name, (_, loss) in self.parts.items()})

    def check(self, outputs: Tree, targets: Tree) -> None:
        for _, loss in self.parts.values():
            loss.check(outputs, targets)


def _joined(each: dict[str, Weights]) -> Weights:
    if all(map(counts_rows, each.values())):
        return next(iter(each.values()))
    return {
        f"{name}/{term}" if term else name: weight_of(term, own)
        for name, own in each.items()
        for term in (own if isinstance(own, dict) else [""])
    }
