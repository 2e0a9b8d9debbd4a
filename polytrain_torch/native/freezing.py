"""Spares the backward pass the parameters of a native model that are not trained, for the length of a `fit`."""

from collections.abc import Mapping
from typing import Self

from torch import Tensor
from torch.optim import Optimizer

from polytrain.step.program import Program


class Freezing:
    def __init__(self, program: Program, tensors: Mapping[str, Tensor]) -> None:
        self._parameters = [
            tensors[name] for name in program.parameters.structure().identities if name in tensors
        ]
        self._trained = {id(tensors[name]) for name in program.trained}
        optimizers = [getattr(part.optimizer, "optimizer", None) for part in program.parts.values()]
        self._optimizers: list[Optimizer] = [
            optimizer for optimizer in optimizers if hasattr(optimizer, "param_groups")
        ]

    def __enter__(self) -> Self:
        self._switched = [
            parameter
            for parameter in self._parameters
            if parameter.requires_grad != (id(parameter) in self._trained)
        ]
        for parameter in self._switched:
            parameter.requires_grad_(id(parameter) in self._trained)
        self._seen = self._flags()
        return self

    def __exit__(self, *error: object) -> None:
        for parameter in self._switched:
            parameter.requires_grad_(id(parameter) not in self._trained)

    def has_changed(self) -> bool:
        """Whether a hook has frozen or unfrozen a parameter, moved one, or given an optimizer more of them."""
        return self._flags() != self._seen

    def _flags(self) -> tuple[list[tuple[bool, bool]], list[int]]:
        flags = [(parameter.requires_grad, parameter.is_cpu) for parameter in self._parameters]
        return flags, [len(optimizer.param_groups) for optimizer in self._optimizers]
