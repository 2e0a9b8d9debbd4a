"""The native bases of `polytrain.nn`'s twins.

Each derives from torch's own layer, so that tools which look for those find them. Tensors come channels-last, and
the permuted view that torch's kernels take is free: it is what torch calls channels-last memory.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from polytrain import nn
from polytrain.nn import statistics, twins
from polytrain.nn.module import Weight
from polytrain_torch import (
    arrays,
    ops,  # noqa: F401  (registered before torch.compile can meet it)
    winograd,
)

KERNEL_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
_ONEDNN_BLOCK = 16


class Twin(torch.nn.Module):
    _description: type
    _torch_options: ClassVar[dict[str, Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        # A generated class cannot be found by its name.
        return _empty_twin, (self._description,), vars(self)


class _ChannelsLast(Twin):
    """Runs the `forward` of the torch layer that follows it in the order of bases."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.movedim(-1, 1)).movedim(1, -1)


class _Conv2d(_ChannelsLast):
    def forward(self, x: Tensor) -> Tensor:
        is_strided_point = self.kernel_size == (1, 1) and self.stride != (1, 1) and self.padding == (0, 0)
        if is_strided_point and x.is_cpu and self.in_channels < _ONEDNN_BLOCK * self.groups:
            # oneDNN's gradient of this kernel writes past its memory (uxlfoundation/oneDNN#6035).
            cells = x[..., :: self.stride[0], :: self.stride[1], :].movedim(-1, 1)
            return functional.conv2d(cells, self.weight, self.bias, groups=self.groups).movedim(1, -1)
        if side := winograd.tile_side(self, x):
            return winograd.Convolution.apply(x.movedim(-1, 1), self.weight, self.bias, side).movedim(1, -1)
        return super().forward(x)


class _BatchNorm(Twin):
    pool: Callable[[Tensor], tuple[Tensor, Tensor, Tensor]] | None = None
    """Set by a strategy with several replicas, for a layer that is synchronised."""

    def forward(self, x: Tensor) -> Tensor:
        learning = self.training and not self.frozen
        if learning:
            self.num_batches_tracked.add_(1)
            if self.pool is not None:
                wide = arrays.widened(x)
                mean, variance, unbiased = self.pool(wide)
                self.running_mean.lerp_(mean.detach(), self.momentum)
                self.running_var.lerp_(unbiased.detach(), self.momentum)
                return statistics.normalise(wide, mean, variance, self).to(x.dtype)
            statistics.require_several_values(x)
        return functional.batch_norm(
            x.movedim(-1, 1),
            self.running_mean,
            self.running_var,
            self.weight,
            self.bias,
            learning,
            self.momentum,
            self.eps,
        ).movedim(1, -1)


class _Embedding(Twin):
    def forward(self, x: Tensor) -> Tensor:
        return functional.embedding(x.long(), self.weight)


_POOLING = {
    "dilation": 1,
    "ceil_mode": False,
    "return_indices": False,
    "count_include_pad": True,
    "divisor_override": None,
}
_LOOKUP = {
    "padding_idx": None,
    "max_norm": None,
    "norm_type": 2.0,
    "scale_grad_by_freq": False,
    "sparse": False,
}
# Layers by their behaviour, with the options of torch's that polytrain leaves at their defaults.
_LAYERS: list[tuple[type, tuple[str, ...], dict[str, Any]]] = [
    (Twin, ("Linear", "LayerNorm"), {}),
    (Twin, ("Dropout",), {"inplace": False}),
    (_ChannelsLast, ("GroupNorm", "PReLU", "AdaptiveAvgPool2d", "AdaptiveAvgPool3d"), {}),
    (_Conv2d, ("Conv2d",), {"padding_mode": "zeros", "transposed": False}),
    (_ChannelsLast, ("Conv3d",), {"padding_mode": "zeros", "transposed": False}),
    (_ChannelsLast, ("ConvTranspose2d", "ConvTranspose3d"), {"padding_mode": "zeros", "transposed": True}),
    (_ChannelsLast, ("MaxPool2d", "MaxPool3d", "AvgPool2d", "AvgPool3d"), _POOLING),
    (_BatchNorm, ("BatchNorm1d", "BatchNorm2d", "BatchNorm3d"), {"track_running_stats": True}),
    (_Embedding, ("Embedding",), _LOOKUP),
]
_BASES: dict[type, type] = {
    getattr(nn, name): type(name, (behaviour, getattr(torch.nn, name)), {"_torch_options": options})
    for behaviour, names, options in _LAYERS
    for name in names
} | {nn.Module: Twin}


def _empty_twin(description: type) -> Any:
    twin: Any = object.__new__(twins.twin_class(description, twins.native_base(description, _BASES)))
    torch.nn.Module.__init__(twin)
    vars(twin).update(twin._torch_options)
    return twin


class Factory:
    def __init__(self, device: torch.device, channels_last: bool) -> None:
        self._device, self._channels_last = device, channels_last

    def module(self, description: nn.Module) -> Any:
        return _empty_twin(type(description))

    def tensor(self, name: str, weight: Weight, value: np.ndarray, is_kernel: bool) -> Tensor:
        memory_format = (
            KERNEL_FORMATS[value.ndim] if is_kernel and self._channels_last else torch.contiguous_format
        )
        tensor = torch.from_numpy(value).to(self._device, memory_format=memory_format, copy=True)
        return torch.nn.Parameter(tensor, weight.trainable) if isinstance(weight, nn.Parameter) else tensor

    def attach(self, twin: Any, attribute: str, weight: Weight, tensor: Tensor) -> None:
        if isinstance(weight, nn.Parameter):
            twin.register_parameter(attribute, tensor)
        else:
            twin.register_buffer(attribute, tensor, persistent=weight.persistent)
