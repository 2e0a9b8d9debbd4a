"""Metrics of how far predicted values lie from their targets."""

import math

import numpy as np

from polytrain import ops
from polytrain.errors import PolytrainError
from polytrain.metrics.base import Ratio, weights_like
from polytrain.ops import Tensor
from polytrain.utils.labels import check_same_shape
from polytrain.utils.tree import Tree


def _paired(
    outputs: Tensor, targets: Tensor, sample_weight: Tensor, user: str
) -> tuple[Tensor, Tensor, Tensor]:
    """The errors, the targets and their weights, in float64 and of one shape."""
    check_same_shape(outputs, targets, user)
    if list(outputs.shape)[:1] != list(targets.shape)[:1]:
        raise PolytrainError(
            f"{user} got outputs of shape {tuple(outputs.shape)} and targets of shape {tuple(targets.shape)}. Give "
            "both their rows on the first axis."
        )
    targets = ops.astype(targets, "float64")
    errors = ops.reshape(ops.astype(outputs, "float64"), list(targets.shape)) - targets
    return errors, targets, weights_like(targets, sample_weight, user)


class _MeanError(Ratio):
    higher_is_better = False
    _power: int

    def reduce(self, outputs: Tensor, targets: Tensor, sample_weight: Tensor = None) -> Tensor:
        errors, _, weights = _paired(outputs, targets, sample_weight, type(self).__name__)
        return ops.stack([ops.sum(weights * ops.abs(errors) ** self._power), ops.sum(weights)])

    def compute(self, state: np.ndarray) -> float:
        return super().compute(state) ** (1 / self._power)


class MAE(_MeanError):
    """The mean absolute error, over all values of all samples.

    Examples:
        >>> trainer = Trainer(nn.Identity(), metrics={"mae": metrics.MAE()})
        >>> trainer.evaluate((np.array([[1.0], [2.0]]), np.array([2.0, 5.0])))
        {'mae': 2.0}
    """

    _power = 1


class RMSE(_MeanError):
    """The square root of the mean squared error, over all values of all samples."""

    _power = 2


class R2:
    """The coefficient of determination: 1 less the squared error divided by the targets' variance.

    Each column of a table of targets is scored alone, and the scores are averaged, as in scikit-learn. Targets with more
    axes, such as depth maps, are scored as one column. Where a column's targets are all equal, it scores 1 if they are
    predicted exactly, and else 0. A single sample scores NaN.
    """

    higher_is_better = True

    def reduce(self, outputs: Tensor, targets: Tensor, sample_weight: Tensor = None) -> Tensor:
        parts = _paired(outputs, targets, sample_weight, "R2")
        columns = targets.shape[1] if len(targets.shape) == 2 else 1
        errors, targets, weights = (ops.reshape(part, [-1, columns]) for part in parts)
        # Measured from the first row, equal targets have no spread at all, and large ones lose no digits.
        offsets, total = targets - targets[:1], ops.sum(weights, 0)
        mean = ops.sum(weights * offsets, 0) / ops.where(total > 0, total, ops.ones_like(total))
        spread, missed = (ops.sum(weights * ops.square(part), 0) for part in (offsets - mean, errors))
        return ops.stack([ops.sum(ops.ones_like(weights), 0), total, targets[0] + mean, spread, missed])

    def empty(self) -> Tree:
        """For each column: the count, the weight, the mean, and the squared deviations and errors."""
        return None

    def update(self, state: Tree, reduced: np.ndarray) -> Tree:
        return self.merge(state, reduced)

    def merge(self, a: Tree, b: Tree) -> Tree:
        if a is None or b is None:
            return b if a is None else a
        if a.shape != b.shape:
            raise PolytrainError(
                f"R2 scores each column, and got batches of {a.shape[1]} and of {b.shape[1]} columns. To score all "
                "values as one, flatten the outputs and the targets with polytrain.pick."
            )
        # Chan's formula, which subtracts no large numbers from each other.
        merged, shift = a + b, b[2] - a[2]
        share = b[1] / np.where(merged[1] > 0, merged[1], 1)
        merged[2] = np.where(a[1] > 0, a[2] + shift * share, b[2])
        merged[3] += shift**2 * a[1] * share
        return merged

    def compute(self, state: Tree) -> float:
        if state is None or state[0, 0] < 2 or not state[1].all():
            return math.nan
        spread, missed = state[3:]
        constant = np.where(np.isnan(missed), np.nan, missed == 0)
        return float(np.where(spread > 0, 1 - missed / np.where(spread > 0, spread, 1), constant).mean())
