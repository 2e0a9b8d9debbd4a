"""Activation checkpointing: a block keeps only its inputs, and runs again in the backward pass."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.checkpoint import checkpoint

from polytrain.utils.tree import Tree


def recompute(root: Module, blocks: list[Module]) -> None:
    """Transformers' models do it themselves, as they must turn off their cache of keys and values."""
    transformer = next(
        (part for part in root.modules() if getattr(type(part), "supports_gradient_checkpointing", 0)), None
    )
    covered = set() if transformer is None else set(transformer.modules())
    if transformer is not None:
        # Transformers has renamed it.
        enable = getattr(transformer, "activation_checkpointing_enable", None)
        (enable or transformer.gradient_checkpointing_enable)({"use_reentrant": False})
    for block in blocks:
        is_innermost = not any(part is not block and part in blocks for part in block.modules())
        if is_innermost and block not in covered:
            block.forward = partial(_checkpointed, block, block.forward)


def _checkpointed(block: Module, forward: Callable[..., Tree], /, *arguments: Tree, **keywords: Tree) -> Tree:
    if not torch.is_grad_enabled():
        return forward(*arguments, **keywords)
    before = [buffer.clone() for buffer in block.buffers()]
    return checkpoint(
        partial(forward, **keywords),
        *arguments,
        use_reentrant=False,
        context_fn=lambda: (nullcontext(), _with_buffers(block, before)),
    )


@contextmanager
def _with_buffers(block: Module, values: list[Tensor]) -> Iterator[None]:
    """The second pass starts from the buffers that the first had, and must not move running statistics again."""
    held = [(module._buffers, dict(module._buffers)) for module in block.modules()]
    copies = {id(buffer): value.clone() for buffer, value in zip(block.buffers(), values, strict=True)}
    try:
        for buffers, now in held:
            buffers.update({key: copies[id(buffer)] for key, buffer in now.items() if buffer is not None})
        yield
    finally:
        for buffers, now in held:
            buffers.update(now)
