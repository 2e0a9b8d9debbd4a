"""The part of a backend that adopts Keras's objects, whichever framework Keras runs on."""

from importlib import import_module

from polytrain.backends import Backend, Interface
from polytrain_keras import is_a, is_loaded


class BackendWithKeras(Backend):
    def adopt_loss(self, loss: object) -> Interface | None:
        return import_module("polytrain_keras.losses").adopt(loss) if is_loaded() else None

    def adopt_metric(self, metric: object) -> Interface | None:
        return import_module("polytrain_keras.metrics").KerasMetric(metric) if is_a(metric, "Metric") else None

    def adopt_optimizer(self, optimizer: object, scheduler: object) -> Interface | None:
        is_keras = is_a(optimizer, "Optimizer")
        return import_module("polytrain_keras.optimizers").KerasControls(optimizer) if is_keras else None

    def is_module(self, value: object) -> bool:
        # Keras's layers have the name from TensorFlow's modules.
        return hasattr(value, "trainable_variables")

    def has_trainable_weights(self, value: object) -> bool:
        return bool(getattr(value, "trainable_variables", ()))
