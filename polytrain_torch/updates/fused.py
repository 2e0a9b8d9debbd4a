"""`polytrain.optim` on torch's fused kernels."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from polytrain import optim
from polytrain.nn.twins import Built
from polytrain.program import Program
from polytrain_torch import accelerators, arrays
from polytrain_torch.updates.scaled import ScaledUpdate


class _Selection(NamedTuple):
    """The parameters that have a gradient in one phase."""

    mask: Tensor
    groups: list[tuple[slice, list[Tensor], list[list[Tensor]]]]
    """For each group: where its gradients stand among all, its parameters, and its kernel's other tensors."""


class FusedUpdate(ScaledUpdate):
    """Calls the kernels behind `torch.optim`'s `fused=True`, whose Python would add a fifth to a small step."""

    on_device = True

    def __init__(self, program: Program, built: Built, accelerator: accelerators.CPU) -> None:
        super().__init__(program, built, accelerator)
        self._groups, self._kernel = program.groups, _kernel(program.optimizer)
        # Each parameter's count of updates is a view of this vector, so that two operations advance them all.
        self._steps = torch.zeros(len(self.parameters), dtype=torch.float32, device=self.device)
        self.slots |= {
            f"{name}/{slot}": step if slot == "step" else torch.zeros_like(parameter)
            for (name, parameter), step in zip(self.parameters.items(), self._steps, strict=True)
            for slot in self.slot_names
        }
        self._selections: dict[tuple[bool, ...], _Selection] = {}

    def state(self) -> dict[str, np.ndarray]:
        slots = arrays.copy_to_host(self.slots)
        return {name: slot.astype(np.int64) if name.endswith("/step") else slot for name, slot in slots.items()}

    def set_state(self, saved: Mapping[str, np.ndarray]) -> None:
        arrays.copy_into(self.slots, {name: array for name, array in saved.items() if name in self.slots})

    def _apply(
        self, gradients: list[Tensor], has_gradient: tuple[bool, ...], rates: Sequence[Any], skipped: Tensor
    ) -> None:
        selection = self._select(has_gradient)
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

    def _select(self, has_gradient: tuple[bool, ...]) -> _Selection:
        if has_gradient not in self._selections:
            used = {name for name, has in zip(self.parameters, has_gradient, strict=True) if has}
            groups, start = [], 0
            for group in self._groups:
                names = [name for name in group.parameters if name in used]
                slots = [[self.slots[f"{name}/{slot}"] for name in names] for slot in self.slot_names] or [[]]
                if "step" in self.slot_names:
                    slots.insert(2, [])  # AMSGrad's maxima
                groups.append(
                    (slice(start, start + len(names)), [self.parameters[name] for name in names], slots)
                )
                start += len(names)
            self._selections[has_gradient] = _Selection(self._steps.new_tensor(has_gradient), groups)
        return self._selections[has_gradient]


def _kernel(spec: object) -> Callable[..., None]:
    if isinstance(spec, optim.Adam):
        kernel = torch._fused_adamw_ if spec.decoupled else torch._fused_adam_
        return partial(
            kernel, beta1=spec.betas[0], beta2=spec.betas[1], eps=spec.eps, amsgrad=False, maximize=False
        )
    spec = spec if isinstance(spec, optim.SGD) else optim.SGD()
    options = {"dampening": 0.0, "maximize": False, "is_first_step": False}
    return partial(torch._fused_sgd_, momentum=spec.momentum, nesterov=spec.nesterov, **options)
