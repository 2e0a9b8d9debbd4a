"""What a Trainer takes from a compiled Keras model, and which of the model's own methods it cannot follow."""

from dataclasses import replace
from typing import Any

from polytrain.errors import PolytrainError
from polytrain.step.options import Precision
from polytrain_keras.compiled_loss import CompiledLoss, OverriddenLoss
from polytrain_keras.metrics import CompiledMetrics
from polytrain_keras.models import KerasModel, is_a

# By the Trainer's call, the methods that Keras's own would go through.
_METHODS = {
    "fit": ("train_step", "make_train_function", "fit"),
    "evaluate": ("test_step", "make_test_function", "evaluate"),
    "predict": ("predict_step", "make_predict_function", "predict"),
}


class Compiled:
    """The Trainer's arguments, of which those that were left out are taken from the model's `compile`."""

    def __init__(
        self,
        model: Any,
        loss: Any,
        optimizer: Any,
        metrics: Any,
        precision: Precision,
        compile: bool | str | None,
        has_step: bool,
    ) -> None:
        self.loss, self.optimizer, self.metrics = loss, optimizer, metrics
        self.precision, self.compile = precision, compile
        self._has_loss, self._has_metrics = loss is not None, metrics is not None
        is_model = isinstance(model, KerasModel) and is_a(model.root, "Model") and not has_step
        self._model: Any = model if is_model else None
        self._mark = None
        if is_model and model.root.compiled:
            self._take(model)

    def _take(self, model: KerasModel) -> None:
        root = model.root
        if self.loss is None:
            self.loss = (OverriddenLoss if self._overrides("compute_loss") else CompiledLoss)(model)
        if self.optimizer is None:
            self.optimizer = root.optimizer
            self.precision = _with_loss_scale(self.precision, root.optimizer)
        # A loss of the model and the batch gives no outputs in training.
        if self.metrics is None and not hasattr(self.loss, "mean_over"):
            self.metrics = {"": CompiledMetrics(model)}
        if self.compile is None and root.run_eagerly:
            self.compile = False
        if not self._has_loss or self.optimizer is root.optimizer:
            self._mark = root._loss_tracker

    def _overrides(self, method: str) -> bool:
        root = self._model.root
        return method in vars(root) or getattr(type(root), method) is not getattr(
            self._model.keras.Model, method
        )

    def require(self, call: str, shards: int = 1) -> None:
        """Before the Trainer's `call`, in which a step has `shards` micro-batches over all replicas."""
        if self._model is None:
            return
        name = type(self._model.root).__name__
        if shards > 1 and self._model.recurrent_states():
            raise PolytrainError(
                f"{name} has a stateful layer, which carries each row's state to the next batch, so its batch cannot be "
                "split. Use one device, and accumulate=1."
            )
        if call != "predict" and self._mark not in (None, self._model.root._loss_tracker):
            raise PolytrainError(f"{name} was compiled again since this Trainer was made. Make a new Trainer.")
        overridden = [method for method in _METHODS[call] if self._overrides(method)]
        if overridden and call == "predict":
            raise PolytrainError(
                f"{name} overrides {overridden[0]}, which the Trainer does not call, so its predictions would differ. "
                "Move that work into call, or use the model's own predict."
            )
        # A loss of the model and the batch says in full what a step computes.
        if overridden and not (self._has_loss and hasattr(self.loss, "mean_over")):
            raise PolytrainError(
                f"{name} overrides {overridden[0]}, which the Trainer cannot run inside its own step. Move the loss into "
                "compute_loss, or give the Trainer loss=function(model, batch). For several optimizers, give it a step."
            )
        if call != "predict":
            self._require_scoring(name)

    def _require_scoring(self, name: str) -> None:
        if not self._has_metrics and self.metrics and self._overrides("compute_metrics"):
            raise PolytrainError(
                f"{name} overrides compute_metrics, which the Trainer does not call. Give the Trainer the metrics, or "
                "metrics={} for none."
            )


class _Dynamic(Precision):
    """A dynamic loss scale for a model whose layers have their own `mixed_float16` policy."""

    @property
    def is_dynamic(self) -> bool:
        return True


def _with_loss_scale(precision: Precision, optimizer: Any) -> Precision:
    """The step scales the loss, in the way that the optimizer would have under Keras's `fit`."""
    if precision.first_scale is not None:
        return precision
    if is_a(optimizer, "optimizers.LossScaleOptimizer"):
        return _Dynamic(
            precision.name,
            initial_scale=optimizer.initial_scale,
            growth_interval=optimizer.dynamic_growth_steps,
        )
    return (
        replace(precision, loss_scale=factor)
        if (factor := getattr(optimizer, "loss_scale_factor", 0))
        else precision
    )
