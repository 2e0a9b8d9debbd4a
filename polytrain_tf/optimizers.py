"""`polytrain.optim` on TensorFlow's fused kernels, with torch's arithmetic."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from polytrain import optim
from polytrain.program import Program
from polytrain_tf import variables
from polytrain_tf.updates import Gradients, Update


class FusedOptimizer(Update):
    """Each replica updates its own copies through their handles, from a gradient that is already reduced."""

    def __init__(self, program: Program, tensors: Mapping[str, Any]) -> None:
        super().__init__(program, tensors)
        self._spec, self._dtype = program.optimizer, tf.as_dtype(program.dtype)
        slots = self._spec.slots if isinstance(self._spec, optim.Optimizer) else ()
        self._slots |= {
            f"{name}/{slot}": variables.like(parameter, np.zeros(parameter.shape, program.dtype))
            for name, parameter in self.parameters.items()
            for slot in slots
            if slot != "step"
        }
        # One vector, so that all bias corrections take a few operations.
        self._steps = (
            variables.create(np.zeros(len(self.parameters), np.int64), "steps") if "step" in slots else None
        )

    def state(self) -> dict[str, np.ndarray]:
        steps = zip(self.parameters, self._steps.numpy(), strict=True) if self._steps is not None else ()
        return super().state() | {f"{name}/step": np.array(step) for name, step in steps}

    def set_state(self, arrays: Mapping[str, np.ndarray]) -> None:
        super().set_state(arrays)
        if self._steps is not None:
            self._steps.assign(np.array([arrays.get(f"{name}/step", 0) for name in self.parameters], np.int64))

    def _apply_if(self, finite: tf.Tensor, gradients: Gradients, rates: tf.Tensor) -> None:
        tf.cond(finite, lambda: self._apply(gradients, rates), lambda: None)

    def _apply(self, gradients: Gradients, rates: tf.Tensor) -> None:
        corrections = self._advance_adam(gradients, self._dtype) if isinstance(self._spec, optim.Adam) else {}
        for group, lr in zip(self._groups, tf.unstack(rates), strict=True):
            for name in group.parameters:
                if name in gradients:
                    self._update_one(name, gradients[name], lr, group.weight_decay, corrections.get(name, {}))

    def _advance_adam(self, gradients: Mapping[str, tf.Tensor], dtype: tf.DType) -> dict[str, dict[str, Any]]:
        """Count an update for each parameter with a gradient, and give the kernel's arguments for that count."""
        spec = self._spec
        assert isinstance(spec, optim.Adam)
        steps = tf.add(self._steps, [int(name in gradients) for name in self.parameters])
        variables.assign_here(self._steps, steps)
        # The corrections 1 - beta ** step, in a form that keeps float32's digits at small steps.
        logs = np.log(np.maximum(spec.betas, 1e-300)).astype(dtype.as_numpy_dtype)
        first, second = tf.unstack(-tf.math.expm1(logs[:, None] * tf.cast(steps, dtype)))
        # The kernel adds epsilon before the correction, so both are applied here and it is told of none.
        factors, epsilons = tf.unstack(tf.sqrt(second) / first), tf.unstack(tf.sqrt(second) * spec.eps)
        constants = {"beta1": spec.betas[0], "beta2": spec.betas[1], "beta1_power": 0.0, "beta2_power": 0.0}
        constants = {key: tf.constant(value, dtype) for key, value in constants.items()}
        return {
            name: {"factor": factor, "epsilon": epsilon, **constants}
            for name, factor, epsilon in zip(self.parameters, factors, epsilons, strict=True)
        }

    def _update_one(
        self, name: str, gradient: tf.Tensor, lr: tf.Tensor, decay: float, adam: dict[str, Any]
    ) -> None:
        spec, parameter = self._spec, self.parameters[name]
        if decay and isinstance(spec, optim.Adam) and spec.decoupled:
            variables.assign_here(parameter, parameter * (1 - lr * decay))
        elif decay:
            gradient = gradient + decay * parameter
        if isinstance(spec, optim.Adam):
            mean, square = self._slots[f"{name}/exp_avg"].handle, self._slots[f"{name}/exp_avg_sq"].handle
            lr = lr * adam.pop("factor")
            tf.raw_ops.ResourceApplyAdam(var=parameter.handle, m=mean, v=square, lr=lr, grad=gradient, **adam)
        elif isinstance(spec, optim.SGD) and spec.momentum:
            tf.raw_ops.ResourceApplyMomentum(
                var=parameter.handle,
                accum=self._slots[f"{name}/momentum_buffer"].handle,
                lr=lr,
                grad=gradient,
                momentum=tf.constant(spec.momentum, lr.dtype),
                use_nesterov=spec.nesterov,
            )
        else:
            tf.raw_ops.ResourceApplyGradientDescent(var=parameter.handle, alpha=lr, delta=gradient)
