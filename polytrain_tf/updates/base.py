"""The core's update on TensorFlow, and a Keras optimizer in it."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import tensorflow as tf

from polytrain.errors import PolytrainError
from polytrain.nn.twins import Built
from polytrain.step import update
from polytrain.step.program import Program
from polytrain.step.update import Gradients, VariableUpdate
from polytrain_keras import is_a, optimizers
from polytrain_tf import variables
from polytrain_tf.native.base import TensorFlowModel

DeferredUpdate = tuple[tf.Tensor, Gradients] | None
"""An update that is made after the replicas have run: whether the gradient is finite, and the gradient."""


class TFKernels:
    """Each replica writes its own copies."""

    infinity = np.inf
    read, write, copy = staticmethod(variables.read), staticmethod(variables.write), staticmethod(tf.identity)

    def variable(self, value: np.ndarray, like: tf.Variable | None = None) -> tf.Variable:
        is_kernel = like is not None and variables.is_kernel(like)
        value = value.transpose(variables.kernel_axes(value.ndim)) if is_kernel else value
        return variables.create(value, "slot", kernel=is_kernel)

    def norm(self, gradients: Gradients) -> tf.Tensor:
        dense = map(tf.convert_to_tensor, gradients.values())
        return tf.sqrt(2 * tf.add_n(list(map(tf.nn.l2_loss, dense))))

    def multiply(self, gradients: Gradients, factor: tf.Tensor) -> Gradients:
        return {name: tf.scalar_mul(factor, gradient) for name, gradient in gradients.items()}

    def assign(self, targets: Sequence[tf.Variable], values: Sequence[tf.Tensor], /) -> None:
        for variable, value in zip(targets, values, strict=True):
            variables.assign_here(variable, value)

    def assign_if(self, condition: tf.Tensor, assignments: Iterable[VariableUpdate]) -> None:
        def assign_all() -> None:
            for assignment in assignments:
                self.assign(*assignment)

        tf.cond(condition, assign_all, lambda: None)


class TFUpdate(update.Update):
    def __init__(self, program: Program, built: Built) -> None:
        super().__init__(program, built, TFKernels())

    def build(self, device: str | None) -> None:
        """In the scope of `device`, or with replicas, where that is None, outside the strategy's."""

    def is_outdated(self) -> bool:
        """Whether the user has changed the optimizer in a way that its graphs cannot follow."""
        return False

    def inputs(self, rates: Sequence[float]) -> Sequence[float]:
        """The numbers that the next step takes as its rates."""
        return rates

    def take_deferred(self) -> DeferredUpdate:
        """On a replica, which must return it: nothing else leaves a TPU's computation."""

    def after_replicas(self, deferred: DeferredUpdate) -> None:
        """In the same graph, outside the strategy's scope."""


class TFKerasUpdate(TFUpdate, optimizers.KerasUpdate):
    """With replicas, the optimizer runs once, after them: inside, it would sum the gradient a second time."""

    def __init__(self, program: Program, model: Built, is_replicated: bool) -> None:
        super().__init__(program, model)
        self._is_replicated = is_replicated
        if not is_a(self.optimizer, "Optimizer"):
            raise PolytrainError(
                "A torch optimizer cannot train on TensorFlow. Give one of Keras, or of polytrain.optim."
            )
        if is_replicated and program.prefix:
            raise PolytrainError(
                "With replicas, a step of your own needs the optimizers of polytrain.optim. Give those."
            )
        assert isinstance(model, TensorFlowModel)
        self._variables = model.optimizer_variables()
        self._deferred: DeferredUpdate = None

    def build(self, device: str | None) -> None:
        with self._on_first_copies() as first:
            self._build(first)
        for slot in self.optimizer.variables if device else ():
            slot._value = variables.placed(slot._value, device)

    @contextmanager
    def _on_first_copies(self) -> Iterator[dict[str, tf.Variable]]:
        """Outside its strategy, a mirrored variable cannot be updated by an optimizer."""
        first = {name: getattr(variable, "values", [variable])[0] for name, variable in self.tensors.items()}
        wrapped = {name: variable for name, variable in self._variables.items() if is_a(variable, "Variable")}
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

    def take_deferred(self) -> DeferredUpdate:
        deferred, self._deferred = self._deferred, None
        return deferred

    def after_replicas(self, deferred: DeferredUpdate) -> None:
        if deferred is None:
            return
        finite, gradients = deferred

        def apply() -> None:
            with self._on_first_copies() as first:
                self._run_optimizer(gradients, first)
            self._spread(gradients)

        tf.cond(finite, apply, lambda: None)

    def _spread(self, names: Iterable[str]) -> None:
        for name in names if self._is_replicated else ():
            updated, *others = self.tensors[name].values
            for other in others:
                other.assign(updated)

    def finish(self, is_complete: bool = True) -> None:
        if is_complete and self._averages:
            with self._on_first_copies():
                super().finish()
            self._spread(self.tensors)
