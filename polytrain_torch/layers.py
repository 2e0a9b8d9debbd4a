"""The native bases of `polytrain.nn`'s twins.

Each derives from torch's own layer, so that tools which look for those find them. Tensors come channels-last, and
the permuted view that torch's kernels take is free: it is what torch calls channels-last memory.
"""

from contextlib import nullcontext
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.modules import module as torch_modules

from polytrain import nn
from polytrain.nn import statistics, twins
from polytrain.nn.fusion import finished
from polytrain.nn.module import Weight
from polytrain.nn.translated import Translated
from polytrain_torch import arrays
from polytrain_torch.kernels import fusion, pooling, products, winograd
from polytrain_torch.kernels.pooled_norm import PooledMoments, PooledNorm

KERNEL_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
_ONEDNN_BLOCK = 16


class Twin(torch.nn.Module):
    _description: type
    _torch_options: ClassVar[dict[str, Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        # A generated class cannot be found by its name.
        return _empty_twin, (self._description,), vars(self)

    @property
    def _is_plain(self) -> bool:
        """Whether nothing would notice if another layer did this one's work. A compiler fuses by itself."""
        if torch.compiler.is_compiling() or "forward" in vars(self):
            return False
        hooks = self._forward_hooks, self._forward_pre_hooks, self._backward_hooks, self._backward_pre_hooks
        return not (any(hooks) or torch_modules._has_any_global_hook())


class _Product(Twin):
    """What `polytrain.nn.fusion` needs of a convolution or a linear layer."""

    def _can_fuse(self, x: Tensor) -> bool:
        """On a GPU, folding would launch more kernels than it saves. In float16, a folded weight may vanish."""
        is_float16 = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.float16
        is_whole = type(self.weight) is torch.nn.Parameter and self.weight.element_size() >= 4
        return x.is_cpu and x.is_floating_point() and is_whole and not is_float16

    def _fused(
        self,
        x: Tensor,
        factor: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        activation: str | None,
    ) -> Tensor:
        weight = self.weight if factor is None else self.weight * factor.view(-1, *[1] * (self.weight.ndim - 1))
        if not fusion.serves(x, weight, bias, residual):
            return finished(self._multiply(x, weight, bias), residual, activation)
        if residual is None and activation is not None:
            return self._multiply_and_activate(x, weight, bias, activation)
        y = self._multiply(x, weight, bias)
        y = y if residual is None else y.add_(residual)
        return y.relu_() if activation == "relu" else finished(y, None, activation)


class _Linear(_Product):
    _multiply, _multiply_and_activate = staticmethod(products.linear), staticmethod(fusion.linear)

    def forward(self, x: Tensor) -> Tensor:
        return products.linear(x, self.weight, self.bias)


class _Convolution(_Product):
    _multiply_and_activate = fusion.convolve

    def forward(self, x: Tensor) -> Tensor:
        return self._multiply(x, self.weight, self.bias)

    def _multiply(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._conv_forward(x.movedim(-1, 1), weight, bias).movedim(1, -1)


class _ChannelsLast(Twin):
    """Runs the `forward` of the torch layer that follows it in the order of bases."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.movedim(-1, 1)).movedim(1, -1)


class _Pool(_ChannelsLast):
    """One whose gradient torch cannot repeat on a GPU."""

    def forward(self, x: Tensor) -> Tensor:
        if not pooling.must_repeat(x):
            return super().forward(x)
        return self._repeatably(x.movedim(-1, 1)).movedim(1, -1)


class _MaxPool3d(_Pool):
    _repeatably = pooling.max_3d


class _AvgPool3d(_Pool):
    _repeatably = pooling.average_3d


class _AdaptiveAvgPool(_Pool):
    _repeatably = pooling.adaptive_average


class _Conv2d(_Convolution):
    def _multiply(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        is_strided_point = self.kernel_size == (1, 1) and self.stride != (1, 1) and self.padding == (0, 0)
        if is_strided_point and x.is_cpu and self.in_channels < _ONEDNN_BLOCK * self.groups:
            # oneDNN's gradient of this kernel writes past its memory (uxlfoundation/oneDNN#6035).
            cells = x[..., :: self.stride[0], :: self.stride[1], :].movedim(-1, 1)
            return functional.conv2d(cells, weight, bias, groups=self.groups).movedim(1, -1)
        if side := winograd.tile_side(self, x):
            return winograd.WinogradConvolution.apply(x.movedim(-1, 1), weight, bias, side).movedim(1, -1)
        return super()._multiply(x, weight, bias)


class _BatchNorm(Twin):
    pool: PooledMoments | None = None
    """Set by a strategy with several replicas, for a layer that is synchronised."""

    @property
    def _is_fixed(self) -> bool:
        return self.frozen or not self.training

    def forward(self, x: Tensor) -> Tensor:
        learning = not self._is_fixed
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


class _Translated(Twin):
    _pool: PooledMoments | None = None

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        with PooledNorm(self._pool) if self._pool is not None and self.training else nullcontext():
            return self._original.run(dict(self._held(getattr)), self.training, arguments, keywords)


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
    (_Linear, ("Linear",), {}),
    (Twin, ("LayerNorm",), {}),
    (Twin, ("Dropout",), {"inplace": False}),
    (_ChannelsLast, ("GroupNorm", "PReLU"), {}),
    (_AdaptiveAvgPool, ("AdaptiveAvgPool2d", "AdaptiveAvgPool3d"), {}),
    (_Conv2d, ("Conv2d",), {"padding_mode": "zeros", "transposed": False}),
    (_Convolution, ("Conv3d",), {"padding_mode": "zeros", "transposed": False}),
    (_ChannelsLast, ("ConvTranspose2d", "ConvTranspose3d"), {"padding_mode": "zeros", "transposed": True}),
    (_ChannelsLast, ("MaxPool2d", "AvgPool2d"), _POOLING),
    (_MaxPool3d, ("MaxPool3d",), _POOLING),
    (_AvgPool3d, ("AvgPool3d",), _POOLING),
    (_BatchNorm, ("BatchNorm1d", "BatchNorm2d", "BatchNorm3d"), {"track_running_stats": True}),
    (_Embedding, ("Embedding",), _LOOKUP),
]
_BASES: dict[type, type] = {
    getattr(nn, name): type(name, (behaviour, getattr(torch.nn, name)), {"_torch_options": options})
    for behaviour, names, options in _LAYERS
    for name in names
} | {nn.Module: Twin, Translated: _Translated}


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
        formats = KERNEL_FORMATS if is_kernel and self._channels_last else {}
        memory_format = formats.get(value.ndim, torch.contiguous_format)
        tensor = torch.from_numpy(value).to(self._device, memory_format=memory_format, copy=True)
        return torch.nn.Parameter(tensor, weight.trainable) if isinstance(weight, nn.Parameter) else tensor

    def attach(self, twin: Any, attribute: str, weight: Weight, tensor: Tensor) -> None:
        if isinstance(weight, nn.Parameter):
            twin.register_parameter(attribute, tensor)
        else:
            twin.register_buffer(attribute, tensor, persistent=weight.persistent)
