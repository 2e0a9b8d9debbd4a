"""The modules and parameters that a loss holds, which are trained and saved with a torch model's."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module, Parameter

from polytrain.errors import listing, warn
from polytrain.native.loss_weights import Held, refuse_network
from polytrain.native.weights import ExtraState
from polytrain.utils.tree import Tree
from polytrain.utils.weight_names import LOSS_PREFIX
from polytrain_torch.native import extra_state


class LossParts:
    """A torch optimizer trains those that it was given. Any other trains those of modules in training mode."""

    def __init__(self, root: Module, held: Sequence[Held] = (), optimizer: object = None) -> None:
        self.values = [part.value for part in held]
        self.modules = {
            LOSS_PREFIX + name: value
            for name, value, is_referred in held
            if isinstance(value, Module) and not is_referred and value is not root
        }
        self.parameters: dict[str, Tensor] = {}
        groups = getattr(optimizer, "param_groups", None)
        optimised = {id(parameter) for group in groups or () for parameter in group["params"]}
        known, left_out = set(map(id, root.parameters())), []
        for name, parameter, is_meant in _parameters_among(held):
            if id(parameter) not in known:
                known.add(id(parameter))
                if id(parameter) in optimised or (groups is None and is_meant and parameter.requires_grad):
                    self.parameters[LOSS_PREFIX + name] = parameter
                elif is_meant and parameter.requires_grad:
                    left_out.append(name)
        self._first_state = self._state(torch.device("cpu"))
        if groups is None:
            refuse_network(list(self.parameters))
        if left_out:
            warn(
                f"The loss has parameters that are not in the optimizer, and so are not trained: {listing(left_out)}. "
                "Add loss.parameters() to the optimizer, or freeze them."
            )

    def _state(self, device: torch.device) -> dict[str, Tree]:
        states = (
            extra_state.read(module, prefix, device, dense=True) for prefix, module in self.modules.items()
        )
        return {name: value for state in states for name, value in state.items()}

    def changed_state(self, device: torch.device) -> dict[str, Tree]:
        """A buffer that training never changed is an option, such as class weights, which a resume may change."""
        now, first = self._state(device), self._first_state
        both = [name for name in now if name in first and isinstance(now[name], np.ndarray)]
        unchanged = {name for name in both if np.array_equal(now[name], first[name])}
        return {name: value for name, value in now.items() if name not in unchanged}

    def set_state(self, saved: ExtraState, device: torch.device) -> None:
        for prefix, module in self.modules.items():
            extra_state.write(module, prefix, saved, device)


def _parameters_among(held: Sequence[Held]) -> Iterator[tuple[str, Tensor, bool]]:
    """Each with its name, and whether it looks meant to be trained. A network that a function calls does not."""
    for name, value, is_referred in held:
        if isinstance(value, Parameter) or (isinstance(value, Tensor) and value.is_leaf):
            yield name, value, True
        elif isinstance(value, Module):
            for path, module in value.named_modules(prefix=name):
                for key, parameter in module.named_parameters(path, recurse=False):
                    yield key, parameter, module.training and not is_referred
