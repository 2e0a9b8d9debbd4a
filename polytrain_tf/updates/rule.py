"""`polytrain.optim` on TensorFlow: any rule, and the fused kernels of SGD and Adam with torch's arithmetic."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import tensorflow as tf

from polytrain import optim
from polytrain.errors import PolytrainError
from polytrain.nn.twins import Built
from polytrain.optim.layouts import WeightLayout, kernel_layout
from polytrain.step import update_rule
from polytrain.step.program import Program
from polytrain.step.update import Gradients
from polytrain_tf import variables
from polytrain_tf.updates.base import TFUpdate


class TFRuleUpdate(TFUpdate, update_rule.RuleUpdate):
    def __init__(self, program: Program, built: Built) -> None:
        super().__init__(program, built)
        self._check()

    def _find_layouts(self) -> dict[str, WeightLayout]:
        kernels = {name: weight for name, weight in self.parameters.items() if variables.is_kernel(weight)}
        return super()._find_layouts() | {name: kernel_layout(kernel.shape) for name, kernel in kernels.items()}

    def _check(self) -> None:
        def run(held: list[tf.Variable], context: optim.Context) -> None:
            values = [tf.ones(variable.shape, variable.dtype) for variable in held]
            self._run_rule(values[0], values, context._replace(lr=context.lr + 0, step=context.step + 0))

        for held, context in self._samples():
            if self.program.compile is False:
                run(held, context)
                continue
            try:
                tf.function(partial(run, held, context), autograph=False).get_concrete_function()
            except tf.errors.OperatorNotAllowedInGraphError:
                raise PolytrainError(
                    f"{self._rule_name}.update branches on a tensor's value in Python, which a graph cannot hold. Use "
                    "ops.where, ops.minimum or ops.maximum."
                ) from None


UnlessSkipped = Callable[[tf.Tensor, tf.Tensor | int], tf.Tensor]
"""Gives a value, or for a step that is skipped, the idle one with which the kernels change nothing."""


class KernelSettings(NamedTuple):
    """One group's, for one step. What is None is not used."""

    lr: tf.Tensor
    decay: tf.Tensor | float | None
    is_decoupled: bool
    momentum: tf.Tensor | None
    """SGD's, or Adam's first beta."""
    beta2: tf.Tensor | None
    eps: tf.Tensor | None
    nesterov: bool


class FusedUpdate(TFRuleUpdate):
    """Each replica updates its own copies through their handles."""

    def _check(self) -> None:
        """The rule does not run."""

    def _settings(self, rates: Sequence[tf.Tensor]) -> list[KernelSettings]:
        rule = self.rule
        assert isinstance(rule, (optim.Adam, optim.SGD))
        numbers = (
            (*rule.betas, rule.eps) if isinstance(rule, optim.Adam) else (rule.momentum or None, None, None)
        )
        first, second, eps = (
            None if number is None else tf.constant(number, self.program.dtype) for number in numbers
        )
        nesterov = isinstance(rule, optim.SGD) and rule.nesterov
        return [
            KernelSettings(lr, group.weight_decay or None, rule.decoupled, first, second, eps, nesterov)
            for group, lr in zip(self._groups, rates, strict=True)
        ]

    def _apply(self, gradients: Gradients, rates: Sequence[tf.Tensor], finite: tf.Tensor) -> None:
        if self.program.compile is True:
            # XLA would copy every variable into a branch and out of it. It fuses a choice into the update instead.
            self._update_all(
                gradients, rates, lambda value, idle: tf.where(finite, value, tf.cast(idle, value.dtype))
            )
        else:
            tf.cond(finite, lambda: self._update_all(gradients, rates, lambda value, idle: value), lambda: None)

    def _update_all(self, gradients: Gradients, rates: Sequence[tf.Tensor], choose: UnlessSkipped) -> None:
        steps = self._advance_steps(gradients) if self._counts_steps else None
        if steps is not None:
            variables.assign_here(self._steps, choose(steps, tf.identity(self._steps)))
        for group, given in zip(self._groups, self._settings(rates), strict=True):
            settings = given._replace(lr=choose(given.lr, 0))
            corrections = {} if steps is None else self._corrections(steps, settings)
            momentum, beta2 = (
                None if beta is None else choose(beta, 1) for beta in (given.momentum, given.beta2)
            )
            settings = settings._replace(momentum=momentum, beta2=beta2)
            for name in filter(gradients.__contains__, group.parameters):
                self._update_one(name, gradients[name], settings, corrections.get(name), choose)

    def _corrections(
        self, steps: tf.Tensor, settings: KernelSettings
    ) -> dict[str, tuple[tf.Tensor, tf.Tensor]]:
        """Each parameter's LR and epsilon. Adam's kernel adds epsilon before the correction, so it is told of none."""
        counts = tf.cast(steps, self.program.dtype)
        first, second = (
            -tf.math.expm1(counts * tf.math.log(beta)) for beta in (settings.momentum, settings.beta2)
        )
        rates, epsilons = settings.lr * tf.sqrt(second) / first, tf.sqrt(second) * settings.eps
        return dict(
            zip(self.parameters, zip(tf.unstack(rates), tf.unstack(epsilons), strict=True), strict=True)
        )

    def _update_one(
        self,
        name: str,
        gradient: tf.Tensor,
        settings: KernelSettings,
        adam: tuple[tf.Tensor, tf.Tensor] | None,
        choose: UnlessSkipped,
    ) -> None:
        parameter, slots, lr = self.parameters[name], self._slots[name], settings.lr
        if settings.decay is not None and settings.is_decoupled:
            variables.assign_here(parameter, parameter * (1 - lr * settings.decay))
        elif settings.decay is not None:
            gradient += settings.decay * parameter
        gradient = choose(gradient, 0)
        if adam is not None:
            zero = self.program.dtype.type(0)
            tf.raw_ops.ResourceApplyAdam(
                var=parameter.handle,
                m=slots["exp_avg"].handle,
                v=slots["exp_avg_sq"].handle,
                beta1_power=zero,
                beta2_power=zero,
                lr=adam[0],
                beta1=settings.momentum,
                beta2=settings.beta2,
                epsilon=adam[1],
                grad=gradient,
            )
        elif settings.momentum is not None:
            tf.raw_ops.ResourceApplyMomentum(
                var=parameter.handle,
                accum=slots["momentum_buffer"].handle,
                lr=lr,
                grad=gradient,
                momentum=settings.momentum,
                use_nesterov=settings.nesterov,
            )
        else:
            tf.raw_ops.ResourceApplyGradientDescent(var=parameter.handle, alpha=lr, delta=gradient)
