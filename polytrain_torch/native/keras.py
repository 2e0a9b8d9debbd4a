"""A Keras model on torch, as the model of a strategy."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import keras
import torch
from torch import Tensor

from polytrain.errors import PolytrainError
from polytrain.step.program import Program
from polytrain.utils.tree import Tree
from polytrain_keras import NO_PRECISE_NORM
from polytrain_keras.models import KerasModel, set_global_seeds
from polytrain_torch.native.base import ModelOnTorch


class _KerasCall(torch.nn.Module):
    def __init__(self, owner: "KerasOnTorch") -> None:
        super().__init__()
        self.model, self._owner = owner.root, owner

    def forward(self, inputs: Tree) -> Tree:
        with self._owner.on_device():
            return self._owner.forward(inputs)


class KerasOnTorch(KerasModel, ModelOnTorch):
    def place(self, program: Program, device: torch.device) -> None:
        self.require_types(program.dtype)
        for layer in self._roots.values():
            layer.to(device)
        self.tensors.clear()
        self.tensors.update({name: variable.value for name, variable in self.variables().items()})
        self.wrapper, self.device, self._seed_states = _KerasCall(self), device, self.seed_states()

    def on_device(self) -> AbstractContextManager[None]:
        """Keras would make new tensors on its default device."""
        return keras.device(str(self.device))

    def run(self, function: Callable[[], Tree], needs_loss: bool) -> Tree:
        with self.on_device():
            return super().run(function, needs_loss)

    @torch.no_grad()
    def outputs_for_masks(self, inputs: Tree) -> Tree:
        with self.on_device():
            return super().outputs_for_masks(inputs)

    def seed(self, seed: int) -> None:
        # If it is needed, it is made anew from Python's generator, which the step has seeded.
        set_global_seeds(None)
        for number, state in enumerate(self._seed_states):
            # Keras adds the two halves, and counts draws in the second.
            state.assign([(seed + (number << 16)) % 2**30, 0])

    def observing(self, observe: Callable[[str, Tensor], None]) -> AbstractContextManager[None]:
        raise PolytrainError(NO_PRECISE_NORM)
