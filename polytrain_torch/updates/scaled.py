"""Loss scaling and clipping on the device, round an optimizer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import _engine_run_backward

from polytrain.nn.twins import Built
from polytrain.program import Program
from polytrain_torch import accelerators
from polytrain_torch.updates.base import Outcome, Update, clip_factor, norm_of


class ScaledUpdate(Update):
    keeps_gradients = True

    def __init__(self, program: Program, built: Built, accelerator: accelerators.CPU) -> None:
        super().__init__(program, built, accelerator)
        self.slots: dict[str, Any] = {}
        self._one = torch.ones((), dtype=getattr(torch, program.dtype.name), device=self.device)
        self._scale: Any = None
        if program.precision.first_scale is not None:
            self._scale = torch.full((), program.precision.first_scale, dtype=torch.float32, device=self.device)
        if program.precision.is_dynamic:
            self.slots |= {"loss_scale": self._scale, "good_steps": torch.zeros_like(self._scale)}

    def scaled(self, loss: Tensor) -> Tensor:
        return loss if self._scale is None else loss * self._scale

    def backward(self, loss: Tensor, is_last: bool) -> None:
        if loss.dtype != self._one.dtype or type(loss) is not Tensor:
            return self.scaled(loss).backward()
        # What `backward` calls, without the checks and the new tensor that cost a twentieth of a small step.
        _engine_run_backward(
            (self.scaled(loss),), (self._one,), False, False, (), allow_unreachable=True, accumulate_grad=True
        )

    @torch.no_grad()
    def step(self, rates: Sequence[Any]) -> Outcome:
        gradients = [parameter.grad for parameter in self.parameters.values()]
        has_gradient = tuple([gradient is not None for gradient in gradients])
        gradients = [gradient for gradient in gradients if gradient is not None]
        norm, scale = self._unscale_and_clip(gradients)
        skipped = (norm - norm).nan_to_num_(1.0).float()
        self._apply(gradients, has_gradient, rates, skipped)
        if self.program.precision.is_dynamic:
            counters = [self._scale, self.slots["good_steps"]]
            torch._foreach_copy_(
                counters, self.program.precision.next_scale(counters[0], counters[1], skipped > 0)
            )
        return Outcome(norm, skipped, scale)

    def _apply(
        self, gradients: list[Tensor], has_gradient: tuple[bool, ...], rates: Sequence[Any], skipped: Tensor
    ) -> None:
        raise NotImplementedError

    def _unscale_and_clip(self, gradients: list[Tensor]) -> tuple[Tensor, Tensor | None]:
        """Both in one pass. Returns the unscaled norm, and a copy of the scale."""
        norm, limit = norm_of(gradients), self.program.clip_norm
        if self._scale is None:
            if limit is not None:
                torch._foreach_mul_(gradients, clip_factor(limit, norm))
            return norm, None
        norm = norm / self._scale
        torch._foreach_mul_(gradients, (1 if limit is None else clip_factor(limit, norm)) / self._scale)
        return norm, self._scale.clone()
