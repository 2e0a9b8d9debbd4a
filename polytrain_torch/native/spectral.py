"""Spectral norm's two vectors describe one weight, so an average of that weight needs vectors of its own."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import normalize
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.spectral_norm import SpectralNorm

_POWER_ITERATIONS = 50


def vectors_for(
    root: Module, tensors: Mapping[str, Tensor], average: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """By name, the vectors that fit the weights in `average`. The search starts from the model's own."""
    names: dict[int, list[str]] = {}
    for name, tensor in tensors.items():
        names.setdefault(id(tensor), []).append(name)
    found: dict[str, Tensor] = {}
    for weight, axis, left, right in _normalised(root):
        if id(weight) in names:
            matrix, u = average[names[id(weight)][0]].movedim(axis, 0).flatten(1), left
            for _ in range(_POWER_ITERATIONS):
                v = normalize(torch.mv(matrix.mH, u.to(matrix)), dim=0)
                u = normalize(torch.mv(matrix, v), dim=0)
            found |= dict.fromkeys(names.get(id(left), ()), u) | dict.fromkeys(names.get(id(right), ()), v)
    return found


def is_used(root: Module) -> bool:
    return any(True for _ in _normalised(root))


def _normalised(root: Module) -> Iterator[tuple[Tensor, int, Tensor, Tensor]]:
    """Each weight with its axis of outputs and its vectors, under either of torch's two interfaces."""
    for module in root.modules():
        norm = module[0] if isinstance(module, ParametrizationList) and module.is_tensor else None
        if isinstance(norm, _SpectralNorm) and hasattr(norm, "_u"):
            yield module.original, norm.dim, norm._u, norm._v
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, SpectralNorm):
                weight, u, v = (getattr(module, f"{hook.name}_{part}") for part in ("orig", "u", "v"))
                yield weight, hook.dim, u, v
