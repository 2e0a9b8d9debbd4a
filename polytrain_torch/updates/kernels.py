"""What the core's update needs of torch."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from polytrain.step.update import Gradients, VariableUpdate
from polytrain_torch import arrays


class TorchKernels:
    read, write = staticmethod(arrays.copy_to_host), staticmethod(arrays.copy_into)
    copy, assign = staticmethod(torch.clone), staticmethod(torch._foreach_copy_)

    def __init__(self, device: torch.device) -> None:
        self._device, self.infinity = device, torch.tensor(torch.inf, device=device)

    def variable(self, value: np.ndarray, like: Tensor | None = None) -> Tensor:
        if like is None:
            return torch.tensor(value, device=self._device)
        return torch.empty_like(like).copy_(arrays.view_of(value))

    def norm(self, gradients: Gradients) -> Tensor:
        return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(list(gradients.values()))))

    def multiply(self, gradients: Gradients, factor: Tensor) -> Gradients:
        torch._foreach_mul_(list(gradients.values()), factor)
        return gradients

    def assign_if(self, condition: Tensor, assignments: Iterable[VariableUpdate]) -> None:
        for variables, values in assignments:
            # All are chosen before any is written, as one's new value may be another's old one.
            chosen = [torch.where(condition, new, old) for old, new in zip(variables, values, strict=True)]
            self.assign(variables, chosen)
