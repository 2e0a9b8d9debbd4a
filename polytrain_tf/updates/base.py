"""The core's update on TensorFlow, and a Keras optimizer in it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf

from polytrain.errors import PolytrainError
from polytrain.native.optimizers import NativeOptimizer
from polytrain.nn.twins import Built
from polytrain.step import update
from polytrain.step.program import Program
from polytrain.step.update import Gradients, NativeUpdate
from polytrain_keras import is_a
from polytrain_keras.optimizers import KerasOptimizer
from polytrain_tf import variables
from polytrain_tf.updates.kernels import Kernels

Deferred = tuple[tf.Tensor, Gradients] | None
"""An update that is made after the replicas have run: whether the gradient is finite, and the gradient."""


class Update(update.Update):
    def __init__(self, program: Program, built: Built) -> None:
        super().__init__(program, built, Kernels())

    def take_deferred(self) -> Deferred:
        """On a replica, which must return it: nothing else leaves a TPU's computation."""

    def after_replicas(self, deferred: Deferred) -> None:
        """In the same graph, outside the strategy's scope."""

    def start(self) -> None:
        """As a call of `fit` begins."""

    def finish(self) -> None:
        """As a call of `fit` ends."""


class KerasUpdate(Update, NativeUpdate):
    """With replicas, the optimizer runs once, after them: inside, it would sum the gradient a second time."""

    def __init__(self, program: Program, model: Any, is_replicated: bool) -> None:
        super().__init__(program, model)
        assert isinstance(program.optimizer, NativeOptimizer)
        self._optimizer, self._is_replicated = program.optimizer.optimizer, is_replicated
        if not is_a(self._optimizer, "Optimizer"):
            raise PolytrainError(
                "A torch optimizer cannot train on TensorFlow. Give one of Keras, or of polytrain.optim."
            )
        if is_replicated and program.prefix:
            raise PolytrainError(
                "With replicas, a step of your own needs the optimizers of polytrain.optim. Give those."
            )
        self._variables = model.optimizer_variables()
        self._deferred: Deferred = None

    def build(self, device: str | None) -> None:
        """In the scope of `device`, or with replicas, where that is None, outside the strategy's."""
        with self._on_first_copies() as first:
            self.keras = KerasOptimizer(self._optimizer, first, list(self.parameters))
        for own in self._optimizer.variables if device else ():
            own._value = variables.placed(own._value, device)

    @contextmanager
    def _on_first_copies(self) -> Iterator[dict[str, Any]]:
        """Outside its strategy, a mirrored variable cannot be updated by an optimizer."""
        first = {name: getattr(own, "values", [own])[0] for name, own in self.tensors.items()}
        wrapped = {name: own for name, own in self._variables.items() if is_a(own, "Variable")}
        try:
            for name, variable in wrapped.items():
                variable._value = first[name]
            yield first | wrapped
        finally:
            for name, variable in wrapped.items():
                variable._value = self.tensors[name]

    def _apply(self, gradients: Gradients, rates: Sequence[tf.Tensor], finite: tf.Tensor) -> None:
        if self._is_replicated:
            self._deferred = finite, gradients
        else:
            self.after_replicas((finite, gradients))

    def take_deferred(self) -> Deferred:
        deferred, self._deferred = self._deferred, None
        return deferred

    def after_replicas(self, deferred: Deferred) -> None:
        if deferred is None:
            return
        finite, gradients = deferred

        def apply() -> None:
            with self._on_first_copies() as first:
                self.keras.apply(list(gradients.values()), [first[name] for name in gradients])
            self._spread(gradients)

        tf.cond(finite, apply, lambda: None)

    def _spread(self, names: Iterable[str]) -> None:
        for name in names if self._is_replicated else ():
            updated, *others = self.tensors[name].values
            for other in others:
                other.assign(updated)

    def finish(self) -> None:
        if self.keras.averages:
            with self._on_first_copies():
                self.keras.finish()
            self._spread(self.tensors)

    def state(self) -> dict[str, np.ndarray]:
        return super().state() | self.keras.state()

    def set_state(self, arrays: Mapping[str, np.ndarray]) -> None:
        super().set_state(arrays)
        self.keras.set_state(arrays, lambda slot, array: variables.write({"": slot.value}, {"": array}))
