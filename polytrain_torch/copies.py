"""Copies of a model's tensors that stay on the device."""

from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from polytrain_torch import arrays


class Backup:
    """Undoes what a forward pass did to batch norm's statistics, by a flag that is never read on the host."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        by_type: dict[torch.dtype, list[Tensor]] = {}
        for tensor in tensors:
            by_type.setdefault(tensor.dtype, []).append(tensor.view(-1))
        self._groups = [(group, [len(tensor) for tensor in group]) for group in by_type.values()]

    def take(self) -> None:
        self.saved = [torch.cat(group) for group, _ in self._groups]

    def restore(self, condition: Tensor | None = None) -> None:
        for (group, sizes), saved in zip(self._groups, self.saved, strict=True):
            chosen = saved if condition is None else torch.where(condition.bool(), saved, torch.cat(group))
            torch._foreach_copy_(group, chosen.split(sizes))


class Average:
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._followed = {name: tensor for name, tensor in tensors.items() if tensor.is_floating_point()}
        self._average = {
            name: arrays.widened(tensor.detach()).clone() for name, tensor in self._followed.items()
        }

    @torch.no_grad()
    def update(self, decay: float) -> None:
        followed = [arrays.widened(tensor) for tensor in self._followed.values()]
        torch._foreach_lerp_(list(self._average.values()), followed, 1 - decay)

    def read(self) -> dict[str, np.ndarray]:
        return arrays.copy_to_host(self._average)

    def write(self, values: Mapping[str, np.ndarray]) -> None:
        arrays.copy_into(self._average, values)
