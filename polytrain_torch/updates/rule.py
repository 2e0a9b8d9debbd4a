"""`polytrain.optim` on torch: any rule, and the fused kernels of SGD and Adam."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from polytrain import optim
from polytrain.errors import PolytrainError
from polytrain.nn.twins import Built
from polytrain.step import update_rule
from polytrain.step.program import Program
from polytrain.step.update import Gradients
from polytrain_torch import accelerators, arrays
from polytrain_torch.updates.base import Rate, TorchUpdate


class TorchRuleUpdate(TorchUpdate, update_rule.RuleUpdate):
    on_device = True

    def __init__(self, program: Program, built: Built, accelerator: accelerators.CPU) -> None:
        super().__init__(program, built, accelerator)
        for name, parameter in self.parameters.items():
            if parameter.is_complex():
                raise _cannot_update(name, "complex")
        self._check()

    def _shape(self, name: str) -> tuple[int, ...]:
        """A shard has fewer rows than the program says."""
        return super()._shape(name) if name in self._layouts else tuple(self.tensors[name].shape)

    @torch.no_grad()
    def _check(self) -> None:
        for variables, context in self._samples():
            gradient, values = torch.ones_like(variables[0]), [variable.clone() for variable in variables]
            given = [gradient, *values, context.lr, context.step]
            versions = [tensor._version for tensor in given]
            self._run_rule(gradient, values, context)
            if versions != [tensor._version for tensor in given]:
                raise PolytrainError(
                    f"{self._rule_name}.update changes one of its arguments in place, which a skipped step could not "
                    "undo. Write x = x + y in place of x += y, and return the new values."
                )

    def _apply(self, gradients: Gradients, rates: Sequence[Rate], finite: Tensor) -> None:
        super()._apply(gradients, [self._one * lr for lr in rates], finite)


class _UsedParameters(NamedTuple):
    """The parameters that have a gradient in one phase."""

    mask: Tensor
    groups: list[tuple[slice, list[Tensor], list[list[Tensor]]]]
    """For each group: where its gradients stand among all, its parameters, and its kernel's other tensors."""


class FusedUpdate(TorchRuleUpdate):
    """Calls the kernels behind `torch.optim`'s `fused=True`, whose Python would add a fifth to a small step."""

    _step_type = np.float32

    def __init__(self, program: Program, built: Built, accelerator: accelerators.CPU) -> None:
        super().__init__(program, built, accelerator)
        self._kernel = _kernel(self.rule)
        self._selections: dict[tuple[str, ...], _UsedParameters] = {}
        self._flags = self._steps.new_zeros(()), self._steps.new_ones(())

    def _check(self) -> None:
        """The kernels take a parameter's memory as one run of numbers."""
        for name, parameter in self.parameters.items():
            if not arrays.is_one_run(parameter):
                raise _cannot_update(name, "a slice of another tensor")

    def _apply(self, gradients: Gradients, rates: Sequence[Rate], finite: Tensor) -> None:
        if (used := tuple(gradients)) not in self._selections:
            self._selections[used] = self._select(gradients)
        mask, groups = self._selections[used]
        values, skipped = list(gradients.values()), torch.where(finite, *self._flags)
        if self._counts_steps:
            self._steps.addcmul_(mask, finite)
        for group, lr, (span, parameters, slots) in zip(self._groups, rates, groups, strict=True):
            if parameters:
                self._kernel(
                    parameters, values[span], *slots, lr=lr, weight_decay=group.weight_decay, found_inf=skipped
                )

    def _select(self, gradients: Gradients) -> _UsedParameters:
        steps = zip(self.parameters, self._steps, strict=True)
        state = {name: self._slots[name] | {"step": step} for name, step in steps}
        groups, start = [], 0
        for group in self._groups:
            names = [name for name in group.parameters if name in gradients]
            slots = [[state[name][slot] for name in names] for slot in self.rule.slots] or [[]]
            if self._counts_steps:
                slots.insert(2, [])  # AMSGrad's maxima
            groups.append((slice(start, start + len(names)), [self.parameters[name] for name in names], slots))
            start += len(names)
        return _UsedParameters(self._steps.new_tensor([name in gradients for name in self.parameters]), groups)


def _cannot_update(name: str, kind: str) -> PolytrainError:
    return PolytrainError(
        f"The parameter {name} is {kind}, which polytrain.optim cannot update. Give an optimizer of torch.optim."
    )


def _kernel(rule: optim.Optimizer) -> Callable[..., None]:
    if isinstance(rule, optim.Adam):
        kernel = torch._fused_adamw_ if rule.decoupled else torch._fused_adam_
        return partial(
            kernel, beta1=rule.betas[0], beta2=rule.betas[1], eps=rule.eps, amsgrad=False, maximize=False
        )
    assert isinstance(rule, optim.SGD)
    options = {"dampening": 0.0, "maximize": False, "is_first_step": False}
    return partial(torch._fused_sgd_, momentum=rule.momentum, nesterov=rule.nesterov, **options)
