"""Turns a function or a framework's loss into sums and weights, so that it means the same however a batch is split."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from polytrain.data.loading.sample_weights import TO_DROP
from polytrain.errors import PolytrainError
from polytrain.losses import argument_order, counts, reductions
from polytrain.losses.base import UNDIVIDED, Loss, Weights, counts_rows, sums_of, times, weight_of
from polytrain.losses.model_loss import PENALTY, ModelLoss, OwnLoss, takes_model
from polytrain.losses.separable import Separable, stated_weights
from polytrain.native import loss_weights
from polytrain.native.calling import is_transformer
from polytrain.native.models import NativeModel
from polytrain.nn import sizes
from polytrain.ops import Tensor
from polytrain.utils.tree import Tree
from polytrain_keras import losses as keras_losses
from polytrain_keras.compiled_loss import CompiledLoss
from polytrain_keras.models import KerasModel
from polytrain_torch import losses as torch_losses


def as_loss(loss: Loss | Callable[[Tree, Tree], Any] | None) -> Loss | None:
    if loss is None or isinstance(loss, Loss):
        return loss
    if isinstance(loss, type) or not callable(loss):
        raise PolytrainError(
            f"The loss is {loss!r}. Give an instance such as losses.CrossEntropy(), or a function of outputs "
            "and targets. For several outputs, add up losses.Sum(a=pick(loss, output=0, target=0), ...)."
        )
    if isinstance(loss, Separable):
        if takes_model(loss.function):
            return OwnLoss(loss.function, mean_over=loss.mean_over or sizes.rows)
        return FunctionLoss(loss.function, loss.mean_over or sizes.rows)
    if takes_model(loss):
        return OwnLoss(loss)
    return torch_losses.adopt(loss) or keras_losses.adopt(loss) or FunctionLoss(loss)


class FunctionLoss(Loss):
    """A loss whose inside is not known, unless `mean_over` tells it."""

    def __init__(
        self, function: Callable[..., Any], mean_over: Callable[[Tree], Weights] | None = None
    ) -> None:
        self.function, self._mean_over, self._is_opaque = function, mean_over, mean_over is None
        self.name, self._takes_weights = getattr(function, "__name__", type(function).__name__), False
        with suppress(TypeError, ValueError):  # a built-in function has no signature
            body = getattr(function, "forward", None) or getattr(function, "call", function)
            self._takes_weights = "sample_weight" in inspect.signature(body).parameters
        self.counts: counts.Counts | None = None
        """Set where it serves a step whose micro-batches cannot be joined."""
        self.is_watching = False
        self.results: list[Tensor] | None = None
        self.serve(None)

    def serve(self, model: Any) -> None:
        self.is_on_keras = isinstance(model, KerasModel)
        named = argument_order.takes_targets_first(self.function)
        self.is_order_open = named is None and (self.is_on_keras or getattr(model, "backend", "") == "tf")
        """Whether the habit of the model's framework is to pass the targets first, and the names do not tell."""
        self.set_order(targets_first=bool(named))

    def set_order(self, targets_first: bool) -> None:
        """Beside a Keras model, a function that takes the targets first is called as Keras would call it."""
        self._targets_first = targets_first
        is_as_keras = self.is_on_keras and targets_first and self._mean_over in (None, sizes.rows)
        self._as_keras = keras_losses.KerasLoss(self.function, is_opaque=False) if is_as_keras else None

    def sums(self, outputs: Tree, targets: Tree, sample_weight: Tree = None) -> dict[str, Tensor]:
        weighing = {} if sample_weight is None else {"sample_weight": sample_weight}
        if self._as_keras is not None and not (weighing and self._takes_weights):
            return sums_of(self._as_keras, outputs, targets, sample_weight)
        if weighing and not self._takes_weights:
            raise PolytrainError(
                f"The data has sample weights, which the loss {self.name} does not take. Give it the argument "
                f"sample_weight=None, and return the mean of its values times those. {TO_DROP}"
            )
        is_watching = self.is_watching and self.counts is None and self._is_opaque
        with reductions.watching(is_watching) as seen:
            values = self.function(
                *((targets, outputs) if self._targets_first else (outputs, targets)), **weighing
            )
        terms = values if isinstance(values, Mapping) else {"": values}
        if self.results is not None:
            self.results += terms.values()
        if is_watching:
            self.counts = counts.find(terms, seen, targets)
        weights = self._counted(targets)
        return {term: times(value, weight_of(term, weights)) for term, value in terms.items()}

    def weights(self, targets: Tree) -> Weights:
        if self._as_keras is not None:
            return self._as_keras.weights(targets)
        return self._counted(targets)

    def _counted(self, targets: Tree) -> Weights:
        if self._is_summed():
            return UNDIVIDED
        if self._mean_over not in (None, sizes.rows):
            return stated_weights(self._mean_over(targets))
        return (self.counts or counts.UNKNOWN).weights(targets, super().weights(targets))

    def _masked_weights(self, outputs: Tree, targets: Tree, sample_weight: Tree) -> Weights:
        if self._as_keras is not None and not (sample_weight is not None and self._takes_weights):
            return self._as_keras._masked_weights(outputs, targets, sample_weight)
        return self._counted(targets)

    def _is_summed(self) -> bool:
        return torch_losses.options_of(self.function).get("reduction") == "sum"


@contextmanager
def by_rows(loss: Loss | None) -> Iterator[list[Tensor]]:
    """Inside, functions count as they do in a Trainer that splits nothing. It collects what they return."""
    functions = [part for _, part, _ in loss_weights.reachable(loss) if isinstance(part, FunctionLoss)]
    before = [function.counts for function in functions]
    results: list[Tensor] = []
    try:
        for function in functions:
            function.counts, function.results = None, results if function._is_opaque else None
        yield results
    finally:
        for function, found in zip(functions, before, strict=True):
            function.counts, function.results = found, None


class WithPenalty(Loss):
    """Adds what the model's own regularisers ask for, as the term "penalty"."""

    def __init__(self, loss: Loss, model: KerasModel) -> None:
        self.loss, self._penalty = loss, model.penalty

    def sums(self, outputs: Tree, targets: Tree, sample_weight: Tree = None) -> dict[str, Tensor]:
        sums = sums_of(self.loss, outputs, targets, sample_weight)
        if (penalty := self._penalty()) is None:
            return sums
        return sums | {PENALTY: penalty * sizes.factor(sizes.rows(targets), penalty)}

    def weights(self, targets: Tree) -> Weights:
        return self._with_rows(self.loss.weights(targets), targets)

    def _masked_weights(self, outputs: Tree, targets: Tree, sample_weight: Tree) -> Weights:
        return self._with_rows(self.loss._masked_weights(outputs, targets, sample_weight), targets)

    def _with_rows(self, own: Weights, targets: Tree) -> Weights:
        if counts_rows(own):
            return own
        return (own if isinstance(own, dict) else {"": own}) | {PENALTY: super().weights(targets)}

    def check(self, outputs: Tree, targets: Tree) -> None:
        self.loss.check(outputs, targets)


def for_model(loss: Loss | None, model: Any, optimizer: Any, has_metrics: bool, has_step: bool) -> Loss | None:
    """The loss as this model needs it. A native model takes on the loss's own weights."""
    dicts_only = False
    if loss is None and optimizer is not None and not isinstance(model, KerasModel):
        loss = OwnLoss()
    elif loss is None and not has_step and isinstance(model, NativeModel) and is_transformer(model.root):
        loss, dicts_only = OwnLoss(), has_metrics
    elif (
        loss is None and not (has_step or has_metrics) and isinstance(model, NativeModel) and model.is_detector
    ):
        loss = OwnLoss()
    held = list(loss_weights.reachable(loss))
    wrappers = [own for own in held if isinstance(own.value, FunctionLoss)]
    for wrapper in wrappers:
        wrapper.value.serve(model)
    functions = [own._replace(value=own.value.function) for own in wrappers]
    if isinstance(model, NativeModel):
        model.take_loss(held, functions, getattr(optimizer, "optimizer", None))
    else:
        loss_weights.refuse_trainable(functions, "a polytrain.nn model")
    if isinstance(loss, OwnLoss):
        return ModelLoss(loss, model, has_metrics, dicts_only)
    if isinstance(loss, CompiledLoss):
        return loss
    return WithPenalty(loss, model) if loss is not None and isinstance(model, KerasModel) else loss
