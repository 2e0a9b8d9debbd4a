"""`polytrain.optim` on torch's fused kernels."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from polytrain import optim
from polytrain.program import Program


class _Selection(NamedTuple):
    """The parameters that have a gradient in one phase."""

    mask: Tensor
    groups: list[tuple[slice, list[Tensor], list[list[Tensor]]]]
    """For each group: where its gradients stand among all, its parameters, and its kernel's other tensors."""


class FusedOptimizer:
    """Calls the kernels behind `torch.optim`'s `fused=True`, whose Python would add a fifth to a small step."""

    def __init__(self, program: Program, tensors: Mapping[str, Tensor], device: torch.device) -> None:
        self._groups, self._clip_norm = program.groups, program.clip_norm
        self._slot_names = program.optimizer.slots if program.optimizer else ()
        self._kernel = _kernel(program.optimizer)
        self.parameters = {name: tensors[name] for group in self._groups for name in group.parameters}
        # Each parameter's count of updates is a view of this vector, so that two operations advance them all.
        self._steps = torch.zeros(len(self.parameters), dtype=torch.float32, device=device)
        self.slots = {
            f"{name}/{slot}": step if slot == "step" else torch.zeros_like(parameter)
            for (name, parameter), step in zip(self.parameters.items(), self._steps, strict=True)
            for slot in self._slot_names
        }
        self._selections: dict[tuple[bool, ...], _Selection] = {}

    def zero_grad(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    @torch.no_grad()
    def step(self, rates: Sequence[float]) -> tuple[Tensor, Tensor]:
        """Clip and update. Returns the gradient's norm, and a flag that is 1 if the update was skipped."""
        gradients = [parameter.grad for parameter in self.parameters.values()]
        selection = self._select(tuple([gradient is not None for gradient in gradients]))
        gradients = [gradient for gradient in gradients if gradient is not None]
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
        skipped = (norm - norm).nan_to_num_(1.0).float()
        if self._clip_norm is not None:
            torch._foreach_mul_(gradients, (self._clip_norm / (norm + 1e-6)).clamp_(max=1.0))
        self._steps.add_(selection.mask).addcmul_(selection.mask, skipped, value=-1)
        for group, lr, (span, parameters, slots) in zip(self._groups, rates, selection.groups, strict=True):
            if parameters:
                self._kernel(
                    parameters,
                    gradients[span],
                    *slots,
                    lr=lr,
                    weight_decay=group.weight_decay,
                    found_inf=skipped,
                )
        return norm, skipped

    def _select(self, has_gradient: tuple[bool, ...]) -> _Selection:
        if has_gradient not in self._selections:
            used = {name for name, has in zip(self.parameters, has_gradient, strict=True) if has}
            groups, start = [], 0
            for group in self._groups:
                names = [name for name in group.parameters if name in used]
                slots = [[self.slots[f"{name}/{slot}"] for name in names] for slot in self._slot_names] or [[]]
                if "step" in self._slot_names:
                    slots.insert(2, [])  # AMSGrad's maxima
                groups.append(
                    (slice(start, start + len(names)), [self.parameters[name] for name in names], slots)
                )
                start += len(names)
            self._selections[has_gradient] = _Selection(self._steps.new_tensor(has_gradient), groups)
        return self._selections[has_gradient]


def _kernel(spec: optim.Optimizer | None) -> Callable[..., None]:
    if isinstance(spec, optim.Adam):
        kernel = torch._fused_adamw_ if spec.decoupled else torch._fused_adam_
        return partial(
            kernel, beta1=spec.betas[0], beta2=spec.betas[1], eps=spec.eps, amsgrad=False, maximize=False
        )
    spec = spec if isinstance(spec, optim.SGD) else optim.SGD()
    options = {"dampening": 0.0, "maximize": False, "is_first_step": False}
    return partial(torch._fused_sgd_, momentum=spec.momentum, nesterov=spec.nesterov, **options)
