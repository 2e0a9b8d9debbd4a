"""Copies of a model's tensors that stay on the device."""

from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from polytrain_torch import devices


class Backup:
    """Undoes what a forward pass did to batch norm's statistics, by a flag that is never read on the host."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        by_type: dict[torch.dtype, list[Tensor]] = {}
        for tensor in tensors:
            by_type.setdefault(tensor.dtype, []).append(tensor.view(-1))
        self._groups = [(group, [len(tensor) for tensor in group]) for group in by_type.values()]

    def take(self) -> None:
        self._saved = [torch.cat(group) for group, _ in self._groups]

    def restore(self, condition: Tensor | None = None) -> None:
        for (group, sizes), saved in zip(self._groups, self._saved, strict=True):
            chosen = saved if condition is None else torch.where(condition.bool(), saved, torch.cat(group))
            torch._foreach_copy_(group, chosen.split(sizes))


class Average:
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._followed = {
            name: tensor.detach() for name, tensor in tensors.items() if tensor.is_floating_point()
        }
        self._average = {name: tensor.clone() for name, tensor in self._followed.items()}

    def update(self, decay: float) -> None:
        torch._foreach_lerp_(list(self._average.values()), list(self._followed.values()), 1 - decay)

    def read(self) -> dict[str, np.ndarray]:
        return devices.copy_to_host(self._average)

    def write(self, arrays: Mapping[str, np.ndarray]) -> None:
        devices.copy_into(self._average, arrays)
