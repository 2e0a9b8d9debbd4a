"""Losses as sums and weights, which is what makes an update independent of how its batch is split."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from polytrain import ops, tree
from polytrain.errors import PolytrainError
from polytrain.ops import Tensor
from polytrain.tree import Tree

Weights = Any
"""A number or a scalar tensor for all terms, or a dict with one for each."""

NO_GRADIENT = "The loss depends on no parameter that is trained. Check the frozen groups and ops.stop_gradient."


class RowCount(int):
    """A weight that is the number of rows. The batch plan knows its total, which spares replicas a collective."""


def counts_rows(weights: Weights) -> bool:
    return isinstance(weights, RowCount)


class Loss:
    """The loss is the total over its terms of sum / weight, each added up over the whole batch of a step."""

    def sums(self, outputs: Tree, targets: Tree) -> dict[str, Tensor]:
        """One scalar for each term, logged as `train/loss/TERM` and `val/loss/TERM`."""
        raise NotImplementedError(f"{type(self).__name__} must define sums(outputs, targets)")

    def weights(self, targets: Tree) -> Weights:
        """What each sum is divided by. By default the number of rows."""
        return RowCount(tree.count_rows(targets))

    def check(self, outputs: Tree, targets: Tree) -> None:
        """Raise `PolytrainError` for bad targets. Runs on the host, in NumPy, for all targets before their step.

        `outputs` is what the model gave for the first batch, so only its shape beyond the rows tells anything.
        """


class _MeanOverRows(Loss):
    def __init__(self, function: Callable[[Tree, Tree], Any]) -> None:
        self.function, self._is_placed = function, False

    def sums(self, outputs: Tree, targets: Tree) -> dict[str, Tensor]:
        if not self._is_placed and hasattr(self.function, "to"):  # a module with tensors of its own
            self.function.to(tree.leaves(outputs)[0].device)
        self._is_placed = True
        means, rows = self.function(outputs, targets), tree.count_rows(targets)
        return {term: mean * rows for term, mean in (means if isinstance(means, dict) else {"": means}).items()}


def as_loss(loss: Loss | Callable[[Tree, Tree], Any] | None) -> Loss | None:
    if loss is None or isinstance(loss, Loss):
        return loss
    if isinstance(loss, type) or not callable(loss):
        raise PolytrainError(
            f"The loss is {loss!r}. Give an instance such as losses.CrossEntropy(), or a function of outputs "
            "and targets."
        )
    from polytrain.native import keras, losses  # which derive from Loss

    return (
        losses.MeanOverLabels(loss) if losses.MeanOverLabels.fits(loss) else _MeanOverRows(keras.as_mean(loss))
    )


def add_weights(parts: Sequence[Weights], live: Sequence[bool]) -> Weights:
    """The total over micro-batches, of which only the `live` ones count."""
    counted = [part for part, is_live in zip(parts, live, strict=True) if is_live]
    if len(counted) == 1:
        return counted[0]
    if not counted:
        return tree.map_leaves(lambda weight: weight * 0, parts[0])
    return tree.map_leaves(lambda *each: sum(each[1:], each[0]), *counted)


def weight_of(term: str, weights: Weights) -> Any:
    if not isinstance(weights, Mapping):
        return weights
    if term not in weights:
        raise PolytrainError(f"The loss has a sum for {term!r} and no weight. Return the same terms from both.")
    return weights[term]


def normalise(sums: Mapping[str, Tensor], totals: Weights, live: bool = True) -> dict[str, Tensor]:
    """Each sum over its total weight, on the device. A total of zero gives zero, and so does filler."""
    if not isinstance(sums, dict):
        raise PolytrainError("A Loss's sums must return a dict of terms, such as {'error': ops.sum(error)}.")
    terms = {}
    for term, value in sums.items():
        if len(getattr(value, "shape", "?")):
            raise PolytrainError(
                f"The loss{f' term {term!r}' if term else ''} is {tree.describe(value)}, not a scalar tensor. "
                "Reduce it with ops.mean in a function, or with ops.sum in a Loss."
            )
        total = weight_of(term, totals)
        if not live:
            terms[term] = value * 0.0
        elif isinstance(total, (int, float)):
            terms[term] = value * (1 / total if total else 0.0)
        else:
            total = ops.astype(total, value.dtype)
            terms[term] = value / ops.where(total > 0, total, float("inf"))
    return terms


def loss_values(terms: Mapping[str, float]) -> dict[str, float]:
    """The keys under which a loss is logged: `loss`, and `loss/TERM` for each named term."""
    named = {f"loss/{term}": value for term, value in terms.items() if term}
    return {"loss": sum(terms.values()), **named} if terms else {}
