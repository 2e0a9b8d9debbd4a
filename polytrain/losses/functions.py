"""Turns a function or a framework's loss into sums and weights, so that it means the same however a batch is split."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from polytrain.data.loading.sample_weights import TO_DROP
from polytrain.errors import PolytrainError, warn
from polytrain.losses import argument_order, denominators, keras_losses, torch_losses
from polytrain.losses.base import UNDIVIDED, Loss, Weights, counts_rows, sums_of, weight_of
from polytrain.losses.keras_compiled import CompiledLoss
from polytrain.losses.own import PENALTY, ModelLoss, OwnLoss, takes_model, times
from polytrain.native import loss_weights
from polytrain.native.calling import is_transformer
from polytrain.native.keras import KerasModel
from polytrain.native.models import NativeModel
from polytrain.nn import sizes
from polytrain.ops import Tensor
from polytrain.utils.tree import Tree


def as_loss(loss: Loss | Callable[[Tree, Tree], Any] | None) -> Loss | None:
    if loss is None or isinstance(loss, Loss):
        return loss
    if isinstance(loss, type) or not callable(loss):
        raise PolytrainError(
            f"The loss is {loss!r}. Give an instance such as losses.CrossEntropy(), or a function of outputs "
            "and targets. For several outputs, add up losses.Sum(a=pick(loss, output=0, target=0), ...)."
        )
    if takes_model(loss):
        return OwnLoss(loss)
    return torch_losses.adopt(loss) or keras_losses.adopt(loss) or FunctionLoss(loss)


class FunctionLoss(Loss):
    """A loss whose inside is not known. It gives means over rows, unless it is seen or says to do otherwise."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._targets_first = argument_order.takes_targets_first(function)
        self._as_keras: Loss | None = None
        self._name, self._takes_weights = getattr(function, "__name__", type(function).__name__), False
        with suppress(TypeError, ValueError):  # a built-in function has no signature
            body = getattr(function, "forward", None) or getattr(function, "call", function)
            self._takes_weights = "sample_weight" in inspect.signature(body).parameters
        self.finding: denominators.Finding | None = None
        self.is_watching = False

    def serve(self, model: Any) -> None:
        """Beside a Keras model, a function that takes the targets first is called as Keras would call it."""
        on_keras = isinstance(model, KerasModel)
        targets_first = argument_order.takes_targets_first(self.function, on_keras)
        self._as_keras = keras_losses.KerasLoss(self.function) if on_keras and targets_first else None
        if on_keras and targets_first is None:
            warn(
                f"The loss {self._name} is called as "
                "loss(outputs, targets), and Keras would pass the targets first. Name its arguments (y_true, y_pred) "
                "or (outputs, targets) to say which it takes."
            )

    def sums(self, outputs: Tree, targets: Tree, sample_weight: Tree = None) -> dict[str, Tensor]:
        weighing = {} if sample_weight is None else {"sample_weight": sample_weight}
        if self._as_keras is not None and not (weighing and self._takes_weights):
            return sums_of(self._as_keras, outputs, targets, sample_weight)
        if weighing and not self._takes_weights:
            raise PolytrainError(
                f"The data has sample weights, which the loss {self._name} does not take. Give it the argument "
                f"sample_weight=None, and return the mean of its values times those. {TO_DROP}"
            )
        is_watching = self.is_watching and self.finding is None and not weighing
        with denominators.watching(is_watching) as calls:
            values = self.function(
                *((targets, outputs) if self._targets_first else (outputs, targets)), **weighing
            )
        terms = values if isinstance(values, Mapping) else {"": values}
        if is_watching:
            self.finding = denominators.find(terms, calls, targets)
        weights = self._counted(targets)
        return {term: times(value, weight_of(term, weights)) for term, value in terms.items()}

    def weights(self, targets: Tree) -> Weights:
        if self._as_keras is not None:
            return self._as_keras.weights(targets)
        return self._counted(targets)

    def _counted(self, targets: Tree) -> Weights:
        if self._is_summed():
            return UNDIVIDED
        return denominators.weights_of(self.finding or denominators.NOTHING, targets, super().weights(targets))

    def _masked_weights(self, outputs: Tree, targets: Tree, sample_weight: Tree) -> Weights:
        if self._as_keras is not None and not (sample_weight is not None and self._takes_weights):
            return self._as_keras._masked_weights(outputs, targets, sample_weight)
        return self._counted(targets)

    def _is_summed(self) -> bool:
        return torch_losses.options_of(self.function).get("reduction") == "sum"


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
