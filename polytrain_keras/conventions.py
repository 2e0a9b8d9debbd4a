"""What a Trainer takes from a Keras model and its `compile`, and which of the model's methods it cannot follow."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import keras

from polytrain.errors import PolytrainError
from polytrain.losses.conventions import Conventions
from polytrain.losses.model_loss import OwnLoss
from polytrain.step.options import Precision
from polytrain.utils.tree import Tree
from polytrain_keras.compiled_loss import CompiledLoss, OverriddenLoss
from polytrain_keras.losses import KerasLoss
from polytrain_keras.metrics import CompiledMetrics
from polytrain_keras.models import KerasModel

# By the Trainer's call, the methods that Keras's own would go through.
_METHODS = {
    "fit": ("train_step", "make_train_function", "fit"),
    "evaluate": ("test_step", "make_test_function", "evaluate"),
    "predict": ("predict_step", "make_predict_function", "predict"),
}


class KerasConventions(Conventions):
    may_pass_targets_first = has_penalties = takes_integer_weights = takes_one_argument = True

    def __init__(self, model: KerasModel) -> None:
        self._model, self._root = model, model.root
        self._replaces_fit = self._has_model_loss = self._has_compiled_metrics = False
        self._mark = None
        """An object that `compile` makes anew each time."""

    def compiled_arguments(self, given: Mapping[str, Any]) -> dict[str, Any]:
        root, taken = self._root, dict(given)
        self._replaces_fit = isinstance(root, keras.Model) and given["step"] is None
        self._has_model_loss = isinstance(given["loss"], OwnLoss)
        if not (self._replaces_fit and root.compiled):
            return {}
        if given["loss"] is None:
            taken["loss"] = (OverriddenLoss if self._overrides("compute_loss") else CompiledLoss)(self._model)
        if given["optimizer"] is None:
            taken |= {"optimizer": root.optimizer, "precision": _scaled(given["precision"], root.optimizer)}
        # A loss of the model and the batch gives no outputs in training.
        if given["metrics"] is None and not self._has_model_loss:
            taken["metrics"], self._has_compiled_metrics = {"": CompiledMetrics(self._model)}, True
        if given["compile"] is None and root.run_eagerly:
            taken["compile"] = False
        if given["loss"] is None or taken["optimizer"] is root.optimizer:
            self._mark = root._loss_tracker
        return taken

    def _overrides(self, method: str) -> bool:
        root = self._root
        return method in vars(root) or getattr(type(root), method) is not getattr(keras.Model, method)

    def require(self, call: str, shards: int = 1) -> None:
        if not self._replaces_fit:
            return
        name = type(self._root).__name__
        if shards > 1 and self._model.recurrent_states():
            raise PolytrainError(
                f"{name} has a stateful layer, which carries each row's state to the next batch, so its batch cannot be "
                "split. Use one device, and accumulate=1."
            )
        overridden = next(filter(self._overrides, _METHODS[call]), None)
        if call == "predict":
            if overridden:
                raise PolytrainError(
                    f"{name} overrides {overridden}, which the Trainer does not call, so its predictions would differ. "
                    "Move that work into call, or use the model's own predict."
                )
        elif self._mark not in (None, self._root._loss_tracker):
            raise PolytrainError(f"{name} was compiled again since this Trainer was made. Make a new Trainer.")
        # A loss of the model and the batch says in full what a step computes.
        elif overridden and not self._has_model_loss:
            raise PolytrainError(
                f"{name} overrides {overridden}, which the Trainer cannot run inside its own step. Move the loss into "
                "compute_loss, or give the Trainer loss=function(model, batch). For several optimizers, give it a step."
            )
        elif self._has_compiled_metrics and self._overrides("compute_metrics"):
            raise PolytrainError(
                f"{name} overrides compute_metrics, which the Trainer does not call. Give the Trainer the metrics, or "
                "metrics={} for none."
            )

    def wrap_loss(self, function: Callable[..., Tree]) -> KerasLoss:
        return KerasLoss(function, may_couple=False)

    def has_added_losses(self) -> bool:
        return self._model.adds_losses

    def input_names(self) -> tuple[str, ...] | None:
        declared = getattr(self._root, "_inputs_struct", None)
        if isinstance(declared, dict) and all(hasattr(part, "shape") for part in declared.values()):
            return tuple(declared)
        return None

    def is_channels_last(self, rank: int) -> bool:
        layers = self._root._flatten_layers()
        return all(getattr(layer, "data_format", None) != "channels_first" for layer in layers)


class _Dynamic(Precision):
    """A dynamic loss scale for a model whose layers have their own `mixed_float16` policy."""

    @property
    def is_dynamic(self) -> bool:
        return True


def _scaled(precision: Precision, optimizer: keras.Optimizer | None) -> Precision:
    """The step scales the loss, in the way that the optimizer would have under Keras's `fit`."""
    if precision.first_scale is not None:
        return precision
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        scale, interval = optimizer.initial_scale, optimizer.dynamic_growth_steps
        return _Dynamic(precision.name, initial_scale=scale, growth_interval=interval)
    factor = getattr(optimizer, "loss_scale_factor", None)
    return replace(precision, loss_scale=factor) if factor else precision
