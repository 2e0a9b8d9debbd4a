"""Synchronises the batch norm inside a torch model that is a part of a portable one."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from polytrain.nn import statistics
from polytrain_torch import arrays

PooledMoments = Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]
"""Gives the mean, the biased variance and the unbiased one of a channels-last tensor, over all replicas."""


class PooledNorm(TorchFunctionMode):
    """It replaces the function, as timm's norm layers have `forward` methods of their own."""

    def __init__(self, pool: PooledMoments) -> None:
        super().__init__()
        self._pool = pool

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.batch_norm and kwargs["training"]:
            return self._normalised(*args, **kwargs)
        return func(*args, **kwargs or {})

    def _normalised(self, x: Tensor, running_mean: Any, running_var: Any, **options: Any) -> Tensor:
        layer, wide = SimpleNamespace(**options), arrays.widened(x).movedim(1, -1)
        mean, variance, unbiased = self._pool(wide)
        if running_mean is not None:
            with torch.no_grad():
                running_mean.lerp_(mean, layer.momentum)
                running_var.lerp_(unbiased, layer.momentum)
        if layer.bias is None:
            layer.bias = 0.0
        return statistics.normalise(wide, mean, variance, layer).movedim(-1, 1).to(x.dtype)
