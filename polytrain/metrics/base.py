"""What a metric is."""

import math
from collections.abc import Mapping
from typing import Protocol, runtime_checkable

import numpy as np

from polytrain import ops
from polytrain.data.loading.sample_weights import TO_DROP, takes_weights, weighed
from polytrain.errors import PolytrainError
from polytrain.ops import Tensor
from polytrain.utils.tree import Part, Tree


@runtime_checkable
class Metric(Protocol):
    """A score that is computed from a small state, which batches update and replicas merge.

    Keep the state in int64 and float64, so that long evaluations lose nothing. A metric may also have these
    members:

    - `reduce(outputs, targets)` is written in `polytrain.ops` and runs on the device, so that large outputs
      need not be copied to the host. Its result is passed to `update`. To take data with sample weights, give it
      the argument `sample_weight=None` too.
    - `higher_is_better` tells the hooks that watch the metric which way is better. It is a flag, or a dict of
      flags by the keys of `compute`.
    - `background = True` makes `fit` call `compute` in a thread while training goes on.

    Examples:
        >>> class WorstError:
        ...     higher_is_better = False
        ...
        ...     def empty(self):
        ...         return 0.0
        ...
        ...     def update(self, state, reduced):
        ...         outputs, targets = reduced
        ...         return max(state, float(np.abs(outputs - targets).max()))
        ...
        ...     def merge(self, a, b):
        ...         return max(a, b)
        ...
        ...     def compute(self, state):
        ...         return state
        >>> trainer = Trainer(nn.Identity(), metrics={"worst": WorstError()})
        >>> trainer.evaluate((np.array([[1.0], [4.0]]), np.array([[2.0], [1.0]])))
        {'worst': 3.0}
    """

    def empty(self) -> Tree:
        """Returns the state before any sample. Each evaluation starts from it."""

    def update(self, state: Tree, reduced: Tree) -> Tree:
        """Returns the state after one more batch.

        Args:
            state: The state so far.
            reduced: What `reduce` returned, or without that method `(outputs, targets)`, as NumPy arrays.
        """

    def merge(self, a: Tree, b: Tree) -> Tree:
        """Returns the state of all the samples that went into the states `a` and `b`."""

    def compute(self, state: Tree) -> float | Mapping[str, Tree]:
        """Returns the score for `state`: a number, or a dict whose entries are logged as `NAME/KEY`."""


class Ratio:
    """The base of metrics whose state is a total and a count."""

    def empty(self) -> np.ndarray:
        return np.zeros(2)

    def update(self, state: np.ndarray, reduced: Tree) -> np.ndarray:
        return state + reduced

    def merge(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return a + b

    def compute(self, state: np.ndarray) -> float:
        return float(state[0] / state[1]) if state[1] else math.nan


class WrappedMetric:
    """The base of what stands in for another library's metric, or for a metric that sees only some parts."""

    name = ""
    """For when the user gives none."""
    picked: tuple[Part, Part] | None = None
    """The parts of the outputs and of the targets that it sees."""
    classes_second = False
    """Whether it expects the classes on the second axis, wherever the model has them."""
    needs_example = False
    """Whether it makes its state at its first batch, which therefore must not be traced."""

    def pack(self, state: Tree) -> Tree:
        """`state` as plain data, for other processes. `merge` and `compute` take either form."""
        return state


class AttachedMetrics(WrappedMetric, Metric):
    """The metrics that came with a model, as by Keras's `compile`. They score the training batches too."""

    def reduce(self, outputs: Tree, targets: Tree, sample_weight: Tree = None) -> Tree:
        raise NotImplementedError

    def fits(self, saved: Tree) -> bool:
        """Whether a checkpoint's state is of these metrics, which may have been changed since."""
        raise NotImplementedError


def packed(metric: Metric, state: Tree) -> Tree:
    return metric.pack(state) if isinstance(metric, WrappedMetric) else state


def reduced_by(metric: Metric, outputs: Tree, targets: Tree, sample_weight: Tree) -> Tree:
    """What the metric's `update` is given for one batch."""
    if sample_weight is None:
        return metric.reduce(outputs, targets) if hasattr(metric, "reduce") else (outputs, targets)
    if not hasattr(metric, "reduce") or not takes_weights(metric.reduce):
        raise PolytrainError(
            f"The data has sample weights, which the metric {getattr(metric, 'name', type(metric).__name__)} does not "
            "take. Evaluate on data without them, or write a metric with reduce(outputs, targets, "
            f"sample_weight=None). {TO_DROP}"
        )
    return metric.reduce(outputs, targets, sample_weight=sample_weight)


def weights_like(x: Tensor, sample_weight: Tree, user: str) -> Tensor:
    """The weight of each element of `x`, in float64."""
    return weighed(ops.ones_like(ops.astype(x, "float64")), sample_weight, user)


def mean_of_seen(scores: np.ndarray) -> float:
    """A class that was not seen scores NaN."""
    seen = scores[~np.isnan(scores)]
    return float(seen.mean()) if seen.size else math.nan
