"""A call whose first pass records nothing, and whose second, in the backward pass, gives its weights their gradients.

`torch.utils.checkpoint` serves any call, but builds a graph in both passes. That costs time, and its small nodes keep the
memory of the activations between them from being used again.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from polytrain.errors import PolytrainError
from polytrain.utils import tree
from polytrain.utils.tree import Tree


def clock() -> int:
    """Nodes that are made from now on have no lower number."""
    return torch.autograd._get_sequence_nr()


def weights_behind(outputs: Tree, since: int) -> set[int] | None:
    """The ids of the leaves that they depend on. None if that goes through something computed before `since`."""
    waiting = [leaf.grad_fn for leaf in tree.leaves(outputs) if _has_gradient(leaf)]
    seen, found = set(), set()
    while waiting:
        if (node := waiting.pop()) is None:  # an output that is a weight itself
            return None
        seen.add(node)
        if hasattr(node, "variable"):
            found.add(id(node.variable))
        elif node._sequence_nr() < since:
            return None
        waiting += [following for following, _ in node.next_functions if following and following not in seen]
    return found


def run(call: Callable[[], Tree], weights: Sequence[Tensor], device: torch.device) -> Tree:
    """`call` takes no input that has a gradient."""
    forms: list[Tree] = []
    kind = device.type
    autocast = torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), False)

    def tensors() -> tuple[Tensor, ...]:
        with autocast:
            outputs = call()
        forms.append(tree.map_leaves(lambda leaf: Tensor if isinstance(leaf, Tensor) else leaf, outputs))
        return tuple(leaf for leaf in tree.leaves(outputs) if isinstance(leaf, Tensor))

    results = iter(_Twice.apply(tensors, *weights))
    return tree.map_leaves(lambda leaf: next(results) if leaf is Tensor else leaf, forms[0])


class _Twice(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: Callable[[], tuple[Tensor, ...]], *weights: Tensor) -> tuple[Tensor, ...]:
        context.call, context.weights = call, weights
        context.set_materialize_grads(False)
        return call()

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        since = clock()
        with torch.enable_grad():
            outputs = context.call()
        if (reached := weights_behind(outputs, since)) is None or not reached <= set(map(id, context.weights)):
            raise PolytrainError(
                "The model uses a tensor with a gradient in some micro-batches only, and that is none of its parameters. "
                "Register it as one, or pass it as an argument."
            )
        pairs = [
            pair
            for pair in zip(outputs, gradients, strict=True)
            if pair[0].requires_grad and pair[1] is not None
        ]
        trained = [weight for weight in context.weights if weight.requires_grad]
        if not pairs or not trained:
            return (None,) * (1 + len(context.weights))
        used, given = zip(*pairs, strict=True)
        found = iter(
            torch.autograd.grad(used, trained, given, create_graph=torch.is_grad_enabled(), allow_unused=True)
        )
        return None, *(next(found) if weight.requires_grad else None for weight in context.weights)


def _has_gradient(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and leaf.requires_grad
