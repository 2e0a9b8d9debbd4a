"""Turns a function's mean into a sum and a weight, so that it means the same however a batch is split."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial

from polytrain.data.loading.sample_weights import TO_DROP
from polytrain.errors import PolytrainError
from polytrain.losses import reductions
from polytrain.losses.base import UNDIVIDED, Count, Loss, Weights, row_count, sums_of, times, weight_of
from polytrain.losses.conventions import Conventions
from polytrain.losses.counts import Counts
from polytrain.nn import sizes
from polytrain.ops import Tensor
from polytrain.utils import tree
from polytrain.utils.tree import Tree

MeanOver = Callable[[Tree], Weights]

_TARGETS = {"y_true", "target", "targets", "label", "labels", "gt"}
_OUTPUTS = {"y_pred", "y_hat", "output", "outputs", "logits", "pred", "preds", "prediction", "predictions"}


class Separable:
    """Says that a function of `(outputs, targets)`, or a `step`, gives a mean of values that each come from one row.

    It is then called on each micro-batch of each replica, and not once on the whole batch. That saves a forward pass,
    and the memory of the whole batch's outputs. For a function of `(model, batch)`, use `OwnLoss`.

    Args:
        function: The loss, or the step.
        mean_over: For a loss, a function of the targets that counts what it is a mean over. By default that is the
            rows.

    Examples:
        >>> def known_pixels(outputs, targets):
        ...     return ops.sum(ops.abs(outputs - targets["depth"]) * targets["known"]) / ops.sum(targets["known"])
        >>> loss = losses.Separable(known_pixels, mean_over=lambda targets: ops.sum(targets["known"]))
    """

    def __init__(self, function: Callable[..., Tree], *, mean_over: MeanOver | None = None) -> None:
        if not callable(function) or not (mean_over is None or callable(mean_over)):
            raise PolytrainError(f"Separable takes functions, but got {function!r} and {mean_over!r}.")
        self.function, self.mean_over = function, mean_over

    def __call__(self, *arguments: Tree) -> Tree:
        return self.function(*arguments)


class UserLoss(Loss):
    """The user's own code, which gives means. What they are over is stated, or else seen in a trial."""

    _mean_over: MeanOver | None
    counts: Counts | None = None
    """What a trial has seen."""
    is_watching = False
    """Whether the next call fills in `counts`, if they are missing."""

    def _counted(self, targets: Tree, rows: Count, is_summed: bool) -> Weights:
        if is_summed:
            return UNDIVIDED
        if self._mean_over is None:
            return rows if self.counts is None else self.counts.weights(targets, rows)
        counted = rows if self._mean_over is sizes.rows else self._mean_over(targets)
        if not isinstance(counted, (dict, int, float)) and len(getattr(counted, "shape", "?")):
            raise PolytrainError(
                f"mean_over gave {tree.describe(counted)}. Return one number, such as mask.sum()."
            )
        return dict(counted) if isinstance(counted, dict) else counted


class FunctionLoss(UserLoss):
    """A function of outputs and targets."""

    results: list[Tensor] | None = None
    """While this is a list, it collects what the function returns."""

    def __init__(
        self, function: Callable[..., Tree], mean_over: MeanOver | None, is_logit: bool | None
    ) -> None:
        self.function, self._mean_over, self._is_logit = function, mean_over, is_logit
        self.name = getattr(function, "__name__", type(function).__name__)
        self._takes_weights = "sample_weight" in argument_names(function)
        self.follow(Conventions())

    @property
    def is_opaque(self) -> bool:
        return self._mean_over is None

    @property
    def single_score_is_logit(self) -> bool | None:
        return self._is_logit

    def follow(self, conventions: Conventions) -> None:
        named = _takes_targets_first(self.function)
        self.targets_first = bool(named)
        self.is_order_open = named is None and conventions.may_pass_targets_first
        """Whether a trial must still decide `targets_first`."""
        self.wrapped = conventions.wrap_loss(self.function)

    def _delegate(self, sample_weight: Tree) -> Loss | None:
        """A function that takes the targets first is called as the model's library would, unless it knows better."""
        if self.wrapped is None or not self.targets_first or self._mean_over not in (None, sizes.rows):
            return None
        return None if sample_weight is not None and self._takes_weights else self.wrapped

    def sums(self, outputs: Tree, targets: Tree, sample_weight: Tree = None) -> dict[str, Tensor]:
        if delegate := self._delegate(sample_weight):
            return sums_of(delegate, outputs, targets, sample_weight)
        keywords = {} if sample_weight is None else {"sample_weight": sample_weight}
        if keywords and not self._takes_weights:
            raise PolytrainError(
                f"The data has sample weights, which the loss {self.name} does not take. Give it the argument "
                f"sample_weight=None, and return the mean of its values times those. {TO_DROP}"
            )
        arguments = (targets, outputs) if self.targets_first else (outputs, targets)
        is_watching = self.is_watching and self.counts is None and self.is_opaque
        with reductions.watching(is_watching) as seen:
            values = self.function(*arguments, **keywords)
        terms = values if isinstance(values, Mapping) else {"": values}
        if self.results is not None:
            self.results += terms.values()
        if is_watching:
            self.counts = seen.counts(terms, targets)
        weights = self.masked_weights(None, targets, sample_weight)
        return {term: times(value, weight_of(term, weights)) for term, value in terms.items()}

    def weights(self, targets: Tree) -> Weights:
        return self.masked_weights(None, targets, None)

    def masked_weights(self, outputs: Tree, targets: Tree, sample_weight: Tree) -> Weights:
        if delegate := self._delegate(sample_weight):
            return delegate.masked_weights(outputs, targets, sample_weight)
        return self._counted(targets, row_count(targets), options_of(self.function).get("reduction") == "sum")


def options_of(function: object) -> Mapping[str, Tree]:
    """The bound keywords or the attributes of a loss. They are read at each call, as a hook may change them."""
    return function.keywords if isinstance(function, partial) else getattr(function, "__dict__", {})


def argument_names(function: Callable[..., Tree], positional: bool = False) -> list[str]:
    # A module's own __call__ takes anything.
    body = next(filter(callable, (getattr(function, name, None) for name in ("call", "forward"))), function)
    try:
        parameters = inspect.signature(body).parameters.values()
    except (TypeError, ValueError):  # a built-in function has no signature
        return []
    return [found.name for found in parameters if not positional or found.kind <= found.POSITIONAL_OR_KEYWORD]


def _takes_targets_first(function: Callable[..., Tree]) -> bool | None:
    """None where the names of its arguments do not tell."""
    first, second, *_ = [*argument_names(function, positional=True), "", ""]
    if first in _OUTPUTS or second in _TARGETS:
        return False
    return True if first in _TARGETS or (first == "y" and second in _OUTPUTS) else None
