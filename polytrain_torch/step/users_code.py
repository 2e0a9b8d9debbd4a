"""Tells whether a step runs any code but torch's and polytrain's, neither of which draws from Python's generators."""

from typing import Any

from torch.nn import Module

from polytrain.native.loss_weights import reachable
from polytrain.step.program import Program

_LIBRARIES = ("torch.nn.", "torch.optim.", "polytrain.", "polytrain_keras.", "polytrain_torch.")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def is_in_step(program: Program, root: Module, strategy: Any) -> bool:
    modules = list(root.modules())
    losses = [part for _, part, _ in reachable(program.loss) if callable(part) or hasattr(part, "sums")]
    optimizer = getattr(program.optimizer, "optimizer", program.optimizer)
    return (
        program.step is not None
        or not all(
            type(part).__module__.startswith(_LIBRARIES) for part in (*modules, *losses, optimizer, strategy)
        )
        or any(_is_changed(module) for module in modules)
    )


def _is_changed(module: Module) -> bool:
    """A translated module holds a model of the user's."""
    return not vars(module).keys().isdisjoint(("forward", "_original")) or any(
        getattr(module, name) for name in _HOOKS
    )
