"""`polytrain.ops` on torch tensors."""

import operator
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

import polytrain.ops
from polytrain.ops import Axes
from polytrain_torch import arrays
from polytrain_torch.kernels.focal import focal_loss  # noqa: F401
from polytrain_torch.kernels.products import matmul  # noqa: F401

TENSOR_TYPES = (Tensor,)


def _patchable(module: Any, name: str) -> Callable[..., Tensor]:
    """Looked up at each call, as apex's O1 replaces it with one that casts, long after this module is imported."""
    return lambda *arguments: getattr(module, name)(*arguments)


exp, log, log1p = (_patchable(torch, name) for name in ("exp", "log", "log1p"))
concat, stack, gelu = _patchable(torch, "cat"), _patchable(torch, "stack"), _patchable(functional, "gelu")
abs, sqrt, square = torch.abs, torch.sqrt, torch.square
add, sign, expm1, vector_norm = operator.add, torch.sign, torch.expm1, torch.linalg.vector_norm
tanh, sigmoid, relu, silu = torch.tanh, torch.sigmoid, torch.relu, functional.silu
softmax, log_softmax, clip, where = torch.softmax, torch.log_softmax, torch.clamp, torch.where
zeros_like, ones_like, stop_gradient = torch.zeros_like, torch.ones_like, torch.detach
reshape, permute_dims, flip = torch.reshape, torch.permute, torch.flip
expand_dims, squeeze, broadcast_to = torch.unsqueeze, torch.squeeze, torch.broadcast_to

_LINEAR_MODES = {1: "linear", 2: "bilinear", 3: "trilinear"}


def _type(dtype: Any, like: Tensor) -> torch.dtype:
    if not isinstance(dtype, torch.dtype):
        dtype = getattr(torch, dtype if isinstance(dtype, str) else np.dtype(dtype).name)
    return torch.float32 if dtype == torch.float64 and like.device.type in ("mps", "npu") else dtype


def asarray(value: Any, like: Tensor, dtype: Any) -> Tensor:
    if torch.compiler.is_compiling():
        return torch.as_tensor(value, dtype=_type(dtype, like), device=like.device).clone()
    array = np.asarray(value)
    return _constant(array.tobytes(), array.dtype, array.shape, _type(dtype, like), like.device).clone()


@cache
def _constant(
    content: bytes, kind: np.dtype, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Sent to the device once, and never freed, as a captured graph reads it at every replay."""
    return torch.tensor(np.frombuffer(content, kind).reshape(shape), dtype=dtype, device=device)


def astype(x: Tensor, dtype: Any) -> Tensor:
    dtype = _type(dtype, x)
    return x if x.dtype == dtype else x.to(dtype)


def softplus(x: Tensor) -> Tensor:
    # Past the default threshold of 20, the shortcut is off by 2e-9.
    return functional.softplus(x, threshold=40)


def _both_tensors(a: Any, b: Any) -> tuple[Tensor, Tensor]:
    return a if isinstance(a, Tensor) else b.new_full((), a), b if isinstance(b, Tensor) else a.new_full((), b)


def maximum(a: Any, b: Any) -> Tensor:
    return torch.maximum(*_both_tensors(a, b))


def minimum(a: Any, b: Any) -> Tensor:
    return torch.minimum(*_both_tensors(a, b))


def sum(x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    return x.sum() if axis is None and not keepdims else x.sum(axis, keepdims)


def mean(x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    return x.mean(axis, keepdims)


def max(x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    return x.amax(() if axis is None else axis, keepdims)


def min(x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    return x.amin(() if axis is None else axis, keepdims)


def argmax(x: Tensor, axis: int) -> Tensor:
    # On a CPU this is a tenth faster than torch.argmax.
    return x.detach().max(axis).indices


def any(x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    return x.bool().any(axis, keepdims)


def attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool) -> Tensor:
    if mask is not None and is_causal:
        seen = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool, device=query.device).tril()
        mask, is_causal = (
            mask & seen if mask.dtype == torch.bool else torch.where(seen, mask, -torch.inf),
            False,
        )
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, is_causal=is_causal)


def size_along(x: Tensor, axis: int) -> Tensor:
    """For a size that an export leaves open."""
    return torch.scalar_tensor(x.shape[axis], dtype=torch.int64, device=x.device)


def top_k(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    values, places = x.topk(k)
    return values, places


def pad(x: Tensor, widths: Sequence[tuple[int, int]], value: float) -> Tensor:
    return functional.pad(x, [width for pair in reversed(widths) for width in pair], value=value)


def take(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    taken = x.index_select(axis, indices.reshape(-1))
    return taken.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def take_along_last_axis(x: Tensor, indices: Tensor) -> Tensor:
    return x.gather(-1, indices)


def resize(x: Tensor, size: tuple[int, ...], mode: str) -> Tensor:
    if len(size) == 1 and mode == "linear" and x.is_cuda and torch.are_deterministic_algorithms_enabled():
        # On a GPU, torch has a gradient that repeats only for two or three axes.
        return resize(x[:, None], (1, *size), mode)[:, 0]
    mode = _LINEAR_MODES[len(size)] if mode == "linear" else "nearest-exact"
    return functional.interpolate(x.movedim(-1, 1), size, mode=mode).movedim(1, -1)


def cross_entropy(logits: Tensor, labels: Tensor, ignore_index: int | None) -> Tensor:
    ignore_index = -100 if ignore_index is None else ignore_index
    if logits.ndim > 2:
        logits = logits.movedim(-1, 1)
    return functional.cross_entropy(logits, labels, ignore_index=ignore_index, reduction="none")


def reporting_reductions(reductions: Any) -> AbstractContextManager[Any]:
    from polytrain_torch.step.reductions import Reporting

    return Reporting(reductions)


def saved_value(value: Any, most_bytes: int) -> tuple[int, Callable[[], bool], Callable[[], Any]] | None:
    """For a tensor or a generator: the size of a copy, what tells whether it has changed, and what puts it back."""
    if isinstance(value, torch.Generator):
        state = value.get_state()
        return 0, lambda: not torch.equal(value.get_state(), state), lambda: value.set_state(state)
    if isinstance(value, Tensor) and arrays.is_sharded(value):
        value = value._local_tensor
    if type(value) not in (Tensor, torch.nn.Parameter) or value.is_inference() or not arrays.is_dense(value):
        return None
    version = value._version
    if value.nbytes > most_bytes or value.is_meta:
        return 0, lambda: value._version != version, bool
    copy = value.detach().clone()

    def has_changed() -> bool:
        """A change through `data` is not counted, and the tensor may have been placed on the device meanwhile."""
        now = value.detach().to(copy.device)
        return value._version != version or not torch.equal(now.nan_to_num(), copy.nan_to_num())

    def restore() -> None:
        if value.shape != copy.shape:
            value.data = copy.to(value.device)
        elif has_changed():
            arrays.fill(value.data, copy)

    return copy.nbytes, has_changed, restore


polytrain.ops._register(sys.modules[__name__])
