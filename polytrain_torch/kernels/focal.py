"""The sigmoid focal loss, in little memory: only the logits are kept for the backward pass."""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_APEX_DEVICE = "cuda"
# On a CPU a part stays in the cache, and on an accelerator there are few launches.
_CELLS_ON_A_CPU, _CELLS_ELSEWHERE = 2**18, 2**26


def _miss(x: Tensor, gamma: float) -> Tensor:
    """The loss of a logit whose class is absent, before alpha. That of a present class is the same of -x."""
    return torch.sigmoid(x) ** gamma * functional.softplus(x, threshold=40)


def _miss_slope(x: Tensor, gamma: float) -> Tensor:
    chance = torch.sigmoid(x)
    return torch.addcmul(chance, 1 - chance, functional.softplus(x, threshold=40), value=gamma).mul_(
        chance**gamma
    )


def _each(
    function: Callable[[Tensor], Tensor], x: Tensor, labels: Tensor, absent: Tensor, present: Tensor
) -> Tensor:
    """absent × function(x) for each logit, but present × function(-x) for the label's."""
    column = labels.clamp(min=0)
    each, labelled = function(x) * absent, x.gather(-1, column)
    return each.scatter_(
        -1, column, torch.where(labels >= 0, function(-labelled) * present, function(labelled) * absent)
    )


def _parts(logits: Tensor, *others: Tensor) -> Any:
    rows = max(1, (_CELLS_ON_A_CPU if logits.is_cpu else _CELLS_ELSEWHERE) // logits.shape[-1])
    return zip(*(tensor.flatten(0, -2).split(rows) for tensor in (logits, *others)), strict=True)


class _Focal(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, logits: Tensor, labels: Tensor, absent: Tensor, present: Tensor, gamma: float
    ) -> Tensor:
        context.save_for_backward(logits, labels, absent, present)
        context.gamma, loss = gamma, partial(_miss, gamma=gamma)
        sums = [_each(loss, *part).sum(-1) for part in _parts(logits, labels, absent, present)]
        return torch.cat(sums).view(logits.shape[:-1])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        logits, labels, absent, present = context.saved_tensors
        result = torch.empty_like(logits, memory_format=torch.contiguous_format)
        slope, gradient = partial(_miss_slope, gamma=context.gamma), gradient[..., None]
        for out, *part in _parts(result, logits, labels, absent * gradient, -present * gradient):
            out.copy_(_each(slope, *part))
        return result, None, None, None, None


@cache
def _apex_kernel() -> Any:
    try:
        # The package deletes this name, and only prints a message when its extension was not built.
        return import_module("apex.contrib.focal_loss.focal_loss").focal_loss
    except ImportError:
        return None


def _fits_apex(logits: Tensor) -> bool:
    is_aligned = logits.is_contiguous() and logits.shape[-1] % 4 == 0 and logits.storage_offset() % 4 == 0
    # The kernel adds atomically, in an order that varies.
    may_vary = not torch.are_deterministic_algorithms_enabled()
    return logits.device.type == _APEX_DEVICE and logits.dtype == torch.float32 and is_aligned and may_vary


def focal_loss(logits: Tensor, labels: Tensor, alpha: float, gamma: float, weights: Tensor | None) -> Tensor:
    is_compiling = torch.compiler.is_compiling()
    if not is_compiling and weights is None and _fits_apex(logits) and (kernel := _apex_kernel()):
        one, rows = logits.new_ones(1), zip(logits.unbind(), labels.contiguous().unbind(), strict=True)
        return torch.stack(
            [kernel(x, labels, one, x.shape[-1], alpha, gamma).reshape(()) for x, labels in rows]
        )
    labels = labels[..., None]
    absent = (labels >= -1).to(logits.dtype) * (1 - alpha)
    present = torch.full_like(absent, alpha) if weights is None else alpha * weights[..., None]
    if is_compiling:
        return _each(partial(_miss, gamma=gamma), logits, labels, absent, present).flatten(1).sum(1)
    return _Focal.apply(logits, labels, absent, present, gamma).flatten(1).sum(1)
