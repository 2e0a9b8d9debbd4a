"""`polytrain.optim` on torch's fused kernels."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from polytrain import optim
from polytrain.program import Program


class FusedOptimizer:
    """Calls the functions behind `torch.optim`, whose classes would add a fifth to a small step."""

    def __init__(self, program: Program, tensors: Mapping[str, Tensor]) -> None:
        self._spec, self._groups, self._clip_norm = program.optimizer, program.groups, program.clip_norm
        self.parameters = {name: tensors[name] for group in self._groups for name in group.parameters}
        self.slots = {
            f"{name}/{slot}": parameter.new_zeros((), dtype=torch.float32)
            if slot == "step"
            else torch.zeros_like(parameter)
            for name, parameter in self.parameters.items()
            for slot in (self._spec.slots if self._spec else ())
        }
        self._selections: dict[tuple[bool, ...], list[list[list[Tensor]]]] = {}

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
        start = 0
        for group, lr, (parameters, *slots) in zip(self._groups, rates, selection, strict=True):
            if parameters:
                own, start = gradients[start : start + len(parameters)], start + len(parameters)
                self._update(parameters, own, slots, lr, group.weight_decay, skipped)
        return norm, skipped

    def _select(self, has_gradient: tuple[bool, ...]) -> list[list[list[Tensor]]]:
        """For each group: its parameters that have a gradient, then each of their slots."""
        if has_gradient not in self._selections:
            assert self._spec is not None
            used = {name for name, has in zip(self.parameters, has_gradient, strict=True) if has}
            by_group = ([name for name in group.parameters if name in used] for group in self._groups)
            self._selections[has_gradient] = [
                [[self.parameters[name] for name in names]]
                + [[self.slots[f"{name}/{slot}"] for name in names] for slot in self._spec.slots]
                for names in by_group
            ]
        return self._selections[has_gradient]

    def _update(
        self,
        parameters: list[Tensor],
        gradients: list[Tensor],
        slots: list[list[Tensor]],
        lr: float,
        weight_decay: float,
        skipped: Tensor,
    ) -> None:
        spec = self._spec
        shared = {
            "lr": lr,
            "weight_decay": weight_decay,
            "found_inf": skipped,
            "fused": True,
            "maximize": False,
        }
        if isinstance(spec, optim.Adam):
            means, squares, steps = slots
            options = {"beta1": spec.betas[0], "beta2": spec.betas[1], "eps": spec.eps, "amsgrad": False}
            adam(
                parameters,
                gradients,
                means,
                squares,
                [],
                steps,
                decoupled_weight_decay=spec.decoupled,
                **options,
                **shared,
            )
        else:
            assert isinstance(spec, optim.SGD)
            buffers = slots[0] if slots else [None] * len(parameters)
            sgd(
                parameters,
                gradients,
                buffers,
                momentum=spec.momentum,
                dampening=0.0,
                nesterov=spec.nesterov,
                **shared,
            )
