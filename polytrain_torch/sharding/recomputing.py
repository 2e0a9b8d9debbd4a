"""Activation checkpointing: a block keeps only its inputs, and runs again in the backward pass."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.checkpoint import checkpoint


def recompute(root: Module, blocks: list[Module]) -> None:
    """Transformers' models do it themselves, as they must turn off their cache of keys and values."""
    own: Any = next(
        (own for own in root.modules() if getattr(type(own), "supports_gradient_checkpointing", 0)), None
    )
    covered = set() if own is None else set(own.modules())
    if own is not None:
        own.gradient_checkpointing_enable({"use_reentrant": False})
    for block in blocks:
        is_innermost = not any(part is not block and part in blocks for part in block.modules())
        if is_innermost and block not in covered:
            block.forward = partial(_checkpointed, block, block.forward)


def _checkpointed(block: Module, forward: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **keywords)
    before = [own.clone() for own in block.buffers()]
    return checkpoint(
        partial(forward, **keywords),
        *arguments,
        use_reentrant=False,
        context_fn=lambda: (nullcontext(), _with_buffers(block, before)),
    )


@contextmanager
def _with_buffers(block: Module, values: list[Tensor]) -> Iterator[None]:
    """The second pass starts from the buffers that the first had, and must not move running statistics again."""
    held = [(own._buffers, dict(own._buffers)) for own in block.modules()]
    copies = {id(own): value.clone() for own, value in zip(block.buffers(), values, strict=True)}
    try:
        for buffers, now in held:
            buffers.update({key: copies[id(own)] for key, own in now.items() if own is not None})
        yield
    finally:
        for buffers, now in held:
            buffers.update(now)
