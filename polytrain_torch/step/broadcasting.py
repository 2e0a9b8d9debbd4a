"""Watches one call of a loss for outputs and targets that are broadcast against each other."""

from collections.abc import Callable
from itertools import permutations

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from polytrain.losses.broadcasting import refuse_crossed_rows
from polytrain.utils import tree
from polytrain.utils.tree import Tree


class BroadcastCheck(TorchFunctionMode):
    """What comes from the outputs has a gradient. What comes from the targets is followed from call to call."""

    def __init__(self, targets: Tree) -> None:
        super().__init__()
        self._rows = tree.count_rows(targets)
        # The tensors are held, so that no id is used again.
        self._from_targets = {id(leaf): leaf for leaf in tree.leaves(targets)}

    def __torch_function__(
        self, func: Callable[..., Tree], types: object, args: Tree = (), kwargs: Tree = None
    ) -> Tree:
        operands = [leaf for leaf in tree.leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        pairs = [
            (output, target)
            for output, target in permutations(operands, 2)
            if output.requires_grad and id(target) in self._from_targets
        ]
        if getattr(func, "__name__", "").endswith(("_loss", "kl_div")):
            # These reduce at once, so their result does not show it.
            for output, target in pairs:
                refuse_crossed_rows(output.shape, target.shape, _joint_shape(output, target), self._rows)
        result = func(*args, **kwargs or {})
        for leaf in (leaf for leaf in tree.leaves(result) if isinstance(leaf, Tensor)):
            for output, target in pairs:
                refuse_crossed_rows(output.shape, target.shape, leaf.shape, self._rows)
            if not leaf.requires_grad and any(id(operand) in self._from_targets for operand in operands):
                self._from_targets[id(leaf)] = leaf
        return result


def _joint_shape(a: Tensor, b: Tensor) -> tuple[int, ...]:
    try:
        return tuple(torch.broadcast_shapes(a.shape, b.shape))
    except RuntimeError:
        return ()
