"""Spreads a model's weights over the processes, without ever holding all of them on one device."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn import Module, Parameter

from polytrain import nn
from polytrain.errors import PolytrainError
from polytrain.nn.module import Weight
from polytrain_torch import arrays, layers
from polytrain_torch.sharding import misuse

IsSharded = Callable[[tuple[int, ...]], bool]
"""Tells that from a parameter's shape."""


class Place(NamedTuple):
    """Where a module keeps a parameter or a buffer."""

    path: str
    module: Module
    holder: dict[str, Tensor]
    key: str

    @property
    def tensor(self) -> Tensor:
        return self.holder[self.key]


def places(root: Module) -> Iterator[Place]:
    for path, module in root.named_modules():
        for holder in (module._parameters, module._buffers):
            for key in [key for key, tensor in holder.items() if tensor is not None]:
                yield Place(f"{path}.{key}".lstrip("."), module, holder, key)


def by_tensor(root: Module) -> list[list[Place]]:
    """A tensor that is shared has several places."""
    found: dict[int, list[Place]] = {}
    for place in places(root):
        found.setdefault(id(place.tensor), []).append(place)
    return list(found.values())


def local(tensor: Tensor) -> Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


class ShardFactory(layers.Factory):
    """Builds a portable model whose sharded parameters have no memory yet, and keeps this process's rows of each."""

    def __init__(self, device: torch.device, is_sharded: IsSharded, rows: Callable[[int], range]) -> None:
        super().__init__(device, channels_last=False)
        self._is_sharded, self._rows = is_sharded, rows
        self.kept: dict[str, np.ndarray] = {}

    def tensor(self, name: str, weight: Weight, value: np.ndarray, is_kernel: bool) -> Tensor:
        if not isinstance(weight, nn.Parameter) or not self._is_sharded(value.shape):
            return super().tensor(name, weight, value, is_kernel)
        rows = self._rows(len(value))
        self.kept[name] = value[rows.start : rows.stop].copy()
        return Parameter(
            torch.empty_like(torch.from_numpy(value), device="meta").contiguous(), weight.trainable
        )


def take_out(root: Module, device: torch.device, is_sharded: IsSharded) -> dict[str, Tensor]:
    """Put a tensor without values in the place of each of a native model's, and return the former ones by path."""
    former = {}
    for first, *others in by_tensor(root):
        former[first.path] = old = first.tensor
        if not isinstance(old, Parameter):
            new = torch.zeros_like(old, device=device) if old.is_meta else old.to(device)
        else:
            where = torch.device("meta") if is_sharded(tuple(old.shape)) else device
            new = Parameter(torch.zeros(old.shape, dtype=old.dtype, device=where), old.requires_grad)
        for place in (first, *others):
            setattr(place.module, place.key, new)
    return former


def allocate(root: Module, device: torch.device) -> None:
    """Give the shards memory. `to_empty` would also wipe the buffers, and untie those that are shared."""
    root._apply(lambda tensor: torch.zeros_like(tensor, device=device) if tensor.is_meta else tensor)


def set_rows(tensor: Tensor, whole: Tensor, rows: Callable[[int], range]) -> None:
    local_rows = rows(len(whole)) if isinstance(tensor, DTensor) else None
    with torch.no_grad():
        arrays.fill(local(tensor), whole if local_rows is None else whole[local_rows.start : local_rows.stop])


def require_shardable(root: Module) -> None:
    if hasattr(root, "_orig_mod"):
        raise PolytrainError("FSDP compiles block by block. Give it the plain model, and pass compile=True.")
    for path, module in root.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            raise PolytrainError(
                f"{path or 'The model'} is TorchScript, which FSDP cannot shard. Give the plain module."
            )
        if isinstance(module, (torch.nn.Embedding, torch.nn.EmbeddingBag)) and (
            module.sparse or module.max_norm
        ):
            option = "sparse" if module.sparse else "max_norm"
            raise PolytrainError(
                f'{path or "The model"} has {option} set, which FSDP cannot follow. Leave it out, or use strategy="ddp".'
            )
    for name, parameter in root.named_parameters():
        misuse.require_no_gradient_hooks(name, parameter)
        if type(parameter) is not Parameter:
            raise PolytrainError(
                f'{name} is a {type(parameter).__name__}, which FSDP cannot shard. Use strategy="ddp".'
            )
