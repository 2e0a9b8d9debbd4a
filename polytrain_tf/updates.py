"""Loss scaling, clipping and skipping round an optimizer, and a Keras optimizer in that place."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf

from polytrain.errors import PolytrainError
from polytrain.native import keras
from polytrain.native.optimizers import NativeOptimizer
from polytrain.program import Program
from polytrain_tf import variables

Gradients = Mapping[str, tf.Tensor]


class Update:
    def __init__(self, program: Program, tensors: Mapping[str, Any]) -> None:
        self._groups, self._clip_norm = program.groups, program.clip_norm
        self.parameters = {name: tensors[name] for group in self._groups for name in group.parameters}
        self._slots: dict[str, Any] = {}
        self._precision, self._fixed_scale = program.precision, program.precision.first_scale
        if program.precision.is_dynamic:
            for name, value in (("loss_scale", program.precision.initial_scale), ("good_steps", 0)):
                self._slots[name] = variables.create(np.float32(value), name)

    def loss_scale(self, dtype: Any) -> tf.Tensor | None:
        if self._precision.is_dynamic:
            return tf.identity(self._slots["loss_scale"])
        return None if self._fixed_scale is None else tf.constant(self._fixed_scale, dtype)

    def step(self, gradients: Gradients, rates: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor | None]:
        """Unscale, clip, and update unless the reduced gradient is not finite. Returns its norm and the scale."""
        norm = tf.sqrt(2 * tf.add_n([tf.nn.l2_loss(gradient) for gradient in gradients.values()]))
        if (scale := self.loss_scale(norm.dtype)) is not None:
            norm /= scale
        if self._clip_norm is not None or scale is not None:
            factor = tf.ones_like(norm)
            if self._clip_norm is not None:
                factor = tf.minimum(self._clip_norm / (norm + 1e-6), factor)
            factor = factor if scale is None else factor / scale
            gradients = {name: gradient * factor for name, gradient in gradients.items()}
        finite = tf.math.is_finite(norm)
        self._apply_if(finite, gradients, rates)
        if self._precision.is_dynamic:
            values = self._precision.next_scale(scale, tf.identity(self._slots["good_steps"]), ~finite)
            for name, value in zip(("loss_scale", "good_steps"), values, strict=True):
                variables.assign_here(self._slots[name], value)
        return norm, scale

    def _apply_if(self, finite: tf.Tensor, gradients: Gradients, rates: tf.Tensor) -> None:
        raise NotImplementedError

    def after_replicas(self) -> None:
        """In the same graph, outside the strategy's scope."""

    def state(self) -> dict[str, np.ndarray]:
        return variables.read(self._slots)

    def set_state(self, arrays: Mapping[str, np.ndarray]) -> None:
        variables.write(self._slots, {name: array for name, array in arrays.items() if name in self._slots})


class KerasUpdate(Update):
    """With replicas, the optimizer runs once, after them: inside, it would sum the gradient a second time."""

    def __init__(self, program: Program, model: Any, is_replicated: bool) -> None:
        super().__init__(program, model.tensors)
        assert isinstance(program.optimizer, NativeOptimizer)
        self._optimizer, self._is_replicated = program.optimizer.optimizer, is_replicated
        if not keras.is_a(self._optimizer, "Optimizer"):
            raise PolytrainError(
                "A torch optimizer cannot train on TensorFlow. Give one of Keras, or of polytrain.optim."
            )
        if is_replicated and program.prefix:
            raise PolytrainError(
                "With replicas, a step of your own needs the optimizers of polytrain.optim. Give those."
            )
        self._variables = {name: model.optimizer_variable(name) for name in self.parameters}
        self._waiting: tuple[tf.Tensor, Gradients] | None = None

    def build(self) -> None:
        """Outside the strategy's scope."""
        with self._on_first_copies() as first:
            self.keras = keras.KerasOptimizer(self._optimizer, list(first.values()))

    @contextmanager
    def _on_first_copies(self) -> Iterator[dict[str, Any]]:
        """Outside its strategy, a mirrored variable cannot be updated by an optimizer."""
        first = {name: getattr(own, "values", [own])[0] for name, own in self.parameters.items()}
        wrapped = {name: own for name, own in self._variables.items() if keras.is_a(own, "Variable")}
        try:
            for name, variable in wrapped.items():
                variable._value = first[name]
            yield first | wrapped
        finally:
            for name, variable in wrapped.items():
                variable._value = self.parameters[name]

    def _apply_if(self, finite: tf.Tensor, gradients: Gradients, rates: tf.Tensor) -> None:
        self._waiting = self._waiting or (finite, gradients)
        if not self._is_replicated:
            self.after_replicas()

    def after_replicas(self) -> None:
        if self._waiting is None:
            return
        (finite, gradients), self._waiting = self._waiting, None

        def apply() -> None:
            with self._on_first_copies() as first:
                self._optimizer.apply(list(gradients.values()), [first[name] for name in gradients])
            for name in gradients if self._is_replicated else ():
                updated, *others = self.parameters[name].values
                for other in others:
                    other.assign(updated)

        tf.cond(finite, apply, lambda: None)

    def state(self) -> dict[str, np.ndarray]:
        return super().state() | self.keras.state()

    def set_state(self, arrays: Mapping[str, np.ndarray]) -> None:
        super().set_state(arrays)
        self.keras.set_state(arrays)
