"""Copies of a model's tensors that stay on the device."""

from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from polytrain.utils.weight_names import plain_name
from polytrain_torch import arrays
from polytrain_torch.native import spectral


class Backup:
    """Undoes what a step did to tensors, such as batch norm's statistics, by a flag that the host never reads."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._group(tensors)

    def _group(self, tensors: Iterable[Tensor]) -> None:
        by_type: dict[torch.dtype, list[Tensor]] = {}
        for tensor in tensors:
            flat = arrays.flat_view(tensor.detach()) if arrays.is_one_run(tensor) else tensor.detach().view(-1)
            by_type.setdefault(tensor.dtype, []).append(flat)
        self._groups = [(group, [len(tensor) for tensor in group]) for group in by_type.values()]

    def take(self) -> None:
        self.saved: list[Tensor] = [torch.cat(group) for group, _ in self._groups]

    def restore(self, unless: Tensor | None = None) -> None:
        for (group, sizes), saved in zip(self._groups, self.saved, strict=False):
            chosen = saved if unless is None else torch.where(unless, torch.cat(group), saved)
            torch._foreach_copy_(group, chosen.split(sizes))

    def narrow(self) -> None:
        """The host has just waited for the device, so this may read from it what need not be copied."""


class DeviceAverage:
    """`tensors` is looked into at each update, as a model may assign to its buffers."""

    def __init__(self, root: torch.nn.Module, tensors: Mapping[str, Tensor]) -> None:
        self._root, self._tensors = root, tensors
        self._average: dict[str, Tensor] = {}
        self._follow()

    def _follow(self) -> None:
        """A table that holds infinities, such as a causal mask, has no average."""
        before, self._average = self._average, {}
        for name, tensor in self._tensors.items():
            if name in before and before[name].shape == tensor.shape:
                self._average[name] = before[name]
            elif tensor.is_floating_point() or tensor.is_complex():
                value = arrays.for_numpy(tensor.detach())
                if value.isfinite().all():
                    self._average[name] = value.clone()

    @torch.no_grad()
    def update(self, decay: float) -> None:
        if any(self._tensors[name].shape != average.shape for name, average in self._average.items()):
            self._follow()
        followed = [arrays.for_numpy(self._tensors[name]) for name in self._average]
        torch._foreach_lerp_(list(self._average.values()), followed, 1 - decay)

    @torch.no_grad()
    def read(self) -> dict[str, np.ndarray]:
        return arrays.copy_to_host(
            self._average | spectral.vectors_for(self._root, self._tensors, self._average)
        )

    def write(self, values: Mapping[str, np.ndarray]) -> None:
        self._follow()
        plain = {plain_name(name): array for name, array in values.items()}
        arrays.copy_into(self._average, {name: array for name, array in plain.items() if name in self._average})
