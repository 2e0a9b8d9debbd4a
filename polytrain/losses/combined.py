"""Several losses as one."""

from collections.abc import Mapping

from polytrain.losses.adoption import GivenLoss, as_loss
from polytrain.losses.base import (
    PENALTY,
    Loss,
    MaskedLoss,
    RowCount,
    Weights,
    row_count,
    sums_of,
    weights_of,
)
from polytrain.native.models import ModelInterface
from polytrain.nn import sizes
from polytrain.ops import Tensor
from polytrain.utils.tree import Tree


class Sum(MaskedLoss):
    """Adds up several losses of the same outputs and targets.

    Args:
        **parts: Each is a loss, or a pair of a factor and a loss. It is logged under its keyword, with the
            factor applied.

    Examples:
        >>> loss = losses.Sum(squared=losses.MSE(), absolute=(0.5, losses.L1()))
        >>> Trainer(nn.Identity(), loss=loss).evaluate((np.array([[3.0]]), np.array([[1.0]])))
        {'loss': 5.0, 'loss/squared': 4.0, 'loss/absolute': 1.0}
    """

    def __init__(self, **parts: GivenLoss | tuple[float, GivenLoss]) -> None:
        pairs = {name: part if isinstance(part, tuple) else (1.0, part) for name, part in parts.items()}
        self.parts = {name: (factor, as_loss(loss)) for name, (factor, loss) in pairs.items()}

    def sums(self, outputs: Tree, targets: Tree, sample_weight: Tree = None) -> dict[str, Tensor]:
        return {
            f"{name}/{term}" if term else name: factor * value
            for name, (factor, loss) in self.parts.items()
            for term, value in sums_of(loss, outputs, targets, sample_weight).items()
        }

    def masked_weights(self, outputs: Tree, targets: Tree, sample_weight: Tree) -> Weights:
        given = outputs, targets, sample_weight
        return joined_weights({name: weights_of(loss, *given) for name, (_, loss) in self.parts.items()})

    def check(self, outputs: Tree, targets: Tree) -> None:
        for _, loss in self.parts.values():
            loss.check(outputs, targets)


class WithPenalty(MaskedLoss):
    """Adds what the model's own regularisers ask for, as the term "penalty"."""

    def __init__(self, loss: Loss, model: ModelInterface) -> None:
        self.loss, self._penalty = loss, model.penalty

    def sums(self, outputs: Tree, targets: Tree, sample_weight: Tree = None) -> dict[str, Tensor]:
        sums = sums_of(self.loss, outputs, targets, sample_weight)
        if (penalty := self._penalty()) is None:
            return sums
        return sums | {PENALTY: penalty * sizes.factor(sizes.rows(targets), penalty)}

    def masked_weights(self, outputs: Tree, targets: Tree, sample_weight: Tree) -> Weights:
        weights = weights_of(self.loss, outputs, targets, sample_weight)
        return joined_weights({"": weights, PENALTY: row_count(targets)})

    def check(self, outputs: Tree, targets: Tree) -> None:
        self.loss.check(outputs, targets)


def joined_weights(parts: Mapping[str, Weights]) -> Weights:
    """The weights of several losses, whose terms are prefixed with their names."""
    if all(isinstance(weights, RowCount) for weights in parts.values()):
        return next(iter(parts.values()))
    return {
        "/".join(filter(None, (name, term))): weight
        for name, weights in parts.items()
        for term, weight in (weights if isinstance(weights, dict) else {"": weights}).items()
    }
