"""CUDA's autocast refuses `binary_cross_entropy`. Inside a step it runs in float32, as it does on a CPU."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import torch

from polytrain.utils.tree import Tree
from polytrain_torch import arrays

_in_step = ContextVar("in_step", default=False)


@contextmanager
def on_cuda(dtype: torch.dtype) -> Iterator[None]:
    _replace_refusal()
    token = _in_step.set(True)
    try:
        with torch.autocast("cuda", dtype, cache_enabled=False):
            yield
    finally:
        _in_step.reset(token)


@cache
def _replace_refusal() -> torch.library.Library:
    """A kernel costs the other operations nothing, where a mode would slow each of them down."""
    operator = torch.ops.aten.binary_cross_entropy.default
    refusal = torch.library.get_kernel(operator, "AutocastCUDA")

    def in_float32(keys: torch.DispatchKeySet, *args: Tree, **kwargs: Tree) -> torch.Tensor:
        if not _in_step.get():
            return refusal.call_boxed(keys, *args, **kwargs)
        with torch.autocast("cuda", enabled=False):
            return operator(*map(arrays.widened, args), **kwargs)

    library = torch.library.Library("aten", "IMPL")
    # torch warns of any kernel that replaces another.
    with warnings.catch_warnings(action="ignore"):
        library.impl(operator, in_float32, "AutocastCUDA", with_keyset=True, allow_override=True)
    return library
