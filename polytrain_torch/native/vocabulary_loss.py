"""torch's cross-entropy over a large vocabulary, with the same bits and without two of its four full-size tensors.

On a CPU each such tensor comes fresh from the system, and touching its pages costs more than the arithmetic does.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from polytrain_torch.native.libraries import is_transformer

# Smaller blocks are reused by the allocator. A chunk should stay in the cache.
_FEWEST_VALUES, _CHUNK_VALUES = 2**23, 2**20
_PLAIN = {"size_average": None, "reduce": None, "reduction": "mean", "label_smoothing": 0.0}


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(context: FunctionCtx, logits: Tensor, labels: Tensor, ignored: int) -> Tensor:
        log_probabilities = logits.log_softmax(1)
        context.save_for_backward(log_probabilities, labels)
        context.ignored = ignored
        return functional.nll_loss(log_probabilities, labels, ignore_index=ignored)

    @staticmethod
    @once_differentiable
    def backward(context: FunctionCtx, gradient: Tensor) -> tuple[Tensor, None, None]:
        """The gradient is written over the log-probabilities, so torch refuses a second backward pass."""
        values, labels = context.saved_tensors
        counted = labels != context.ignored
        shares = torch.where(counted, -(gradient / counted.sum()), 0.0)[:, None]
        columns = torch.where(counted, labels, 0)[:, None]
        rows = max(_CHUNK_VALUES // values.shape[1], torch.get_num_threads())
        blank = values.new_zeros(rows, values.shape[1])
        for start in range(0, len(values), rows):
            chunk, at = values[start : start + rows], columns[start : start + rows]
            picked = blank[: len(chunk)].scatter_(1, at, shares[start : start + rows])
            torch._log_softmax_backward_data(picked, chunk, 1, chunk.dtype, out=chunk)
            picked.scatter_(1, at, 0.0)
        return values.detach(), None, None


class _Replacing(TorchFunctionMode):
    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if function is functional.cross_entropy and len(args) == 2 and _is_plain(args[0], args[1], kwargs):
            return _CrossEntropy.apply(*args, kwargs.get("ignore_index", -100))
        return function(*args, **kwargs)


def _is_plain(logits: Tensor, labels: Tensor, options: dict[str, object]) -> bool:
    return (
        type(logits) is Tensor
        and logits.ndim == 2
        and logits.numel() >= _FEWEST_VALUES
        and logits.dtype in (torch.float32, torch.float64)
        and labels.dtype == torch.int64
        and all(options.get(name, usual) == usual for name, usual in _PLAIN.items())
        and options.get("weight") is None
    )


def scope_for(model: torch.nn.Module, device: torch.device) -> type[AbstractContextManager[object]]:
    """For the training pass of a model that computes its own loss. Only those of Transformers are known to allow it."""
    return _Replacing if device.type == "cpu" and is_transformer(model) else nullcontext
