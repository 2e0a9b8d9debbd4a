"""The part of a backend that adopts Keras's objects, whichever framework Keras runs on."""

from __future__ import annotations

from typing import TYPE_CHECKING

from polytrain.backend_base import Backend
from polytrain_keras import is_a, is_loaded

if TYPE_CHECKING:
    from polytrain.losses.base import Loss
    from polytrain.metrics.base import Metric
    from polytrain.native.optimizers import OptimizerControls


class BackendWithKeras(Backend):
    def adopt_loss(self, loss: object) -> Loss | None:
        if not is_loaded():
            return None
        from polytrain_keras.losses import adopt

        return adopt(loss)

    def adopt_metric(self, metric: object) -> Metric | None:
        if not is_a(metric, "Metric"):
            return None
        from polytrain_keras.metrics import KerasMetric

        return KerasMetric(metric)

    def adopt_optimizer(self, optimizer: object, scheduler: object) -> OptimizerControls | None:
        if not is_a(optimizer, "Optimizer"):
            return None
        from polytrain_keras.optimizers import KerasControls

        return KerasControls(optimizer)

    def is_module(self, value: object) -> bool:
        # Keras's layers have the name from TensorFlow's modules.
        return hasattr(value, "trainable_variables")

    def has_trainable_weights(self, value: object) -> bool:
        return bool(getattr(value, "trainable_variables", ()))
