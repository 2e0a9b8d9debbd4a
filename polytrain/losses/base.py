"""Losses as sums and weights, which is what makes an update independent of how its batch is split."""

from collections.abc import Mapping

from polytrain import ops
from polytrain.data.loading.sample_weights import TO_DROP, takes_weights
from polytrain.errors import PolytrainError
from polytrain.nn import sizes
from polytrain.ops import Tensor
from polytrain.utils.tree import Tree

Count = Tensor
"""A number, or a scalar tensor."""
Weights = Tree
"""One count for all terms, or a dict with one for each."""

UNDIVIDED = -1
"""The weight of a term that is a plain sum. It is negative, so a total over micro-batches and replicas is too."""
PENALTY = "penalty"
"""The term that a model's own regularisers add."""


class Joined:
    """In place of a shard's targets, where it stands for a whole step and its loss is weighed by `rows` alone."""

    def __init__(self, targets: Tree, rows: int) -> None:
        self.targets, self.shape = targets, (rows,)


class RowCount(int):
    """A weight that is the number of rows. The batch plan knows its total, which spares replicas a collective."""


def row_count(targets: Tree) -> Count:
    rows = sizes.rows(targets)
    return RowCount(rows) if isinstance(rows, int) else rows


class Loss:
    """The base class of losses whose update is that of one big batch, however the batch is split.

    A loss has one or more named terms. For each term, `sums` gives a sum and `weights` the number that it is
    divided by. Both are added up over all micro-batches and replicas of a step before the division, and the
    loss is the total of the terms. A term whose total weight is zero is zero.

    Examples:
        >>> class KnownPixels(losses.Loss):
        ...     def sums(self, outputs, targets):
        ...         errors = ops.abs(outputs - targets["depth"])
        ...         return {"error": ops.sum(errors * targets["known"])}
        ...
        ...     def weights(self, targets):
        ...         return {"error": ops.sum(targets["known"])}
        >>> targets = {"depth": np.array([[1.0, 5.0]]), "known": np.array([[1.0, 0.0]])}
        >>> Trainer(nn.Identity(), loss=KnownPixels()).evaluate((np.array([[3.0, 0.0]]), targets))
        {'loss': 2.0, 'loss/error': 2.0}
    """

    @property
    def is_opaque(self) -> bool:
        """Whether it may couple rows, or divide by something unknown, and so must see the whole batch."""
        return False

    @property
    def single_score_is_logit(self) -> bool | None:
        """For a binary cross-entropy, how it reads a score. Metrics that were not told follow it."""
        return None

    def sums(self, outputs: Tree, targets: Tree) -> dict[str, Tensor]:
        """Returns each term's sum over the rows of one micro-batch, as a scalar tensor.

        A term is logged as `train/loss/TERM` and `val/loss/TERM`, unless its name is empty. To take data with
        sample weights, add the argument `sample_weight=None`, and multiply the values by it.

        Args:
            outputs: What the model returned.
            targets: The targets of the same rows, as tensors.
        """
        raise NotImplementedError(f"{type(self).__name__} must define sums(outputs, targets)")

    def weights(self, targets: Tree) -> Weights:
        """Returns what the sums are divided by: one number for all terms, or a dict with one for each.

        By default it is the number of rows. It cannot depend on the outputs, as it is totalled before the model
        runs.

        Args:
            targets: The targets of one micro-batch, as tensors.
        """
        return row_count(targets)

    def masked_weights(self, outputs: Tree, targets: Tree, sample_weight: Tree) -> Weights:
        """Takes the place of `weights` if the `outputs` have masks, or there is a `sample_weight`. Either may be None."""
        return self.weights(targets)

    def check(self, outputs: Tree, targets: Tree) -> None:
        """Raises `PolytrainError` for targets that the loss cannot take. By default it accepts any.

        It runs on the host, for all targets before their step. Those that are on a GPU already are checked soon after it.

        Args:
            outputs: What the model gave for the first batch, in NumPy. Only its shape beyond the rows says
                anything about other batches.
            targets: The targets to check, in NumPy.
        """


class MaskedLoss(Loss):
    """A loss that defines only `masked_weights`, as one does that holds other losses."""

    def weights(self, targets: Tree) -> Weights:
        return self.masked_weights(None, targets, None)


def sums_of(loss: Loss, outputs: Tree, targets: Tree, sample_weight: Tree) -> dict[str, Tensor]:
    if sample_weight is None:
        return loss.sums(outputs, targets)
    if not takes_weights(loss.sums):
        raise PolytrainError(
            f"The data has sample weights, which the loss {type(loss).__name__} does not take. Give its sums the "
            f"argument sample_weight=None, and multiply the values by it. {TO_DROP}"
        )
    return loss.sums(outputs, targets, sample_weight=sample_weight)  # type: ignore[call-arg]


def weights_of(loss: Loss, masked_outputs: Tree, targets: Tree, sample_weight: Tree) -> Weights:
    if masked_outputs is None and sample_weight is None:
        return loss.weights(targets)
    return loss.masked_weights(masked_outputs, targets, sample_weight)


def weight_of(term: str, weights: Weights) -> Count:
    if not isinstance(weights, Mapping):
        return weights
    # A function's terms are not known before it runs, so "name/term" falls back on the weight of "name".
    key = term
    while key and key not in weights:
        key = key.rpartition("/")[0]
    if key not in weights:
        raise PolytrainError(f"The loss has a sum for {term!r} and no weight. Return the same terms from both.")
    return weights[key]


def divided(value: float, total: float) -> float:
    """A sum over its total weight. A total of zero gives zero."""
    return value if total < 0 else value * (1 / total if total else 0.0)


def times(mean: Tensor, count: Count) -> Tensor:
    """The sum behind a mean. A mean over nothing is NaN, and its sum is zero."""
    if isinstance(count, (int, float)):
        return mean if count == UNDIVIDED else mean * count if count else ops.zeros_like(mean)
    return ops.where(count > 0, mean, 0.0) * ops.astype(count, mean.dtype)


def loss_values(terms: Mapping[str, float]) -> dict[str, float]:
    """The keys under which a loss is logged: `loss`, and `loss/TERM` for each named term."""
    named = {f"loss/{term}": value for term, value in terms.items() if term}
    return {"loss": sum(terms.values()), **named} if terms else {}
