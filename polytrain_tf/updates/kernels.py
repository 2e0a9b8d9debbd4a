"""What the core's update needs of TensorFlow. Each replica writes its own copies."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from polytrain.step.update import Assignment, Gradients
from polytrain_tf import variables


class Kernels:
    infinity = np.inf
    read, write, copy = staticmethod(variables.read), staticmethod(variables.write), staticmethod(tf.identity)

    def variable(self, value: np.ndarray, like: Any = None) -> tf.Variable:
        is_kernel = like is not None and variables.is_kernel(like)
        value = value.transpose(variables.kernel_axes(value.ndim)) if is_kernel else value
        return variables.create(value, "slot", kernel=is_kernel)

    def norm(self, gradients: Gradients) -> tf.Tensor:
        return tf.sqrt(2 * tf.add_n([tf.nn.l2_loss(tf.convert_to_tensor(own)) for own in gradients.values()]))

    def multiply(self, gradients: Gradients, factor: tf.Tensor) -> Gradients:
        return {name: tf.scalar_mul(factor, gradient) for name, gradient in gradients.items()}

    def assign(self, targets: Sequence[Any], values: Sequence[tf.Tensor], /) -> None:
        for variable, value in zip(targets, values, strict=True):
            variables.assign_here(variable, value)

    def assign_if(self, condition: tf.Tensor, assignments: Iterable[Assignment]) -> None:
        def assign_all() -> None:
            for assignment in assignments:
                self.assign(*assignment)

        tf.cond(condition, assign_all, lambda: None)
