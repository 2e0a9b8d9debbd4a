"""A `torch.nn.Module`, or a Keras model on torch, as the model of a strategy."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from polytrain import tree
from polytrain.errors import PolytrainError
from polytrain.native import keras
from polytrain.native.models import Entry, NativeModel
from polytrain.program import Program
from polytrain.tree import Tree
from polytrain_torch import layers


def adopt(model: Any) -> NativeModel | None:
    if keras.runs_on(model, "torch"):
        return KerasOnTorch(model)
    if (
        isinstance(model, Mapping)
        and model
        and all(isinstance(part, torch.nn.Module) for part in model.values())
    ):
        return TorchModel(Models(model))
    return TorchModel(model) if isinstance(model, torch.nn.Module) else None


class Models(torch.nn.ModuleDict):
    def forward(self, x: Tree) -> Tree:
        return next(iter(self.values()))(x)


class TorchModel(NativeModel):
    backend = "torch"

    @property
    def is_built(self) -> bool:  # type: ignore[override]
        return not any(map(torch.nn.parameter.is_lazy, self.root.parameters()))

    @torch.no_grad()
    def build(self, inputs: Tree) -> None:
        device = next(self.root.parameters()).device
        self.root.eval()(tree.map_leaves(lambda array: torch.tensor(array, device=device), inputs))

    def _current(self) -> dict[str, Tensor]:
        return {
            name: own for name, own in self.root.state_dict(keep_vars=True).items() if isinstance(own, Tensor)
        }

    def entries(self) -> dict[str, Entry]:
        # A tied parameter is saved under each of its names, and trained under the first.
        trained = {name for name, parameter in self.root.named_parameters() if parameter.requires_grad}
        return {
            name: Entry(tuple(tensor.shape), name in trained, not isinstance(tensor, torch.nn.Parameter))
            for name, tensor in self._current().items()
        }

    def place(self, program: Program, device: torch.device) -> None:
        if program.dtype == np.float64:
            self.root.double()
        self.require_type(
            {str(own.dtype).removeprefix("torch.") for own in self.root.parameters()}, program.dtype
        )
        self.root.to(device)
        if program.device.channels_last:
            for parameter in self.root.parameters():
                if parameter.ndim in layers.KERNEL_FORMATS:
                    parameter.data = parameter.data.to(memory_format=layers.KERNEL_FORMATS[parameter.ndim])
        self.tensors = self._current()

    def set_mode(self, training: bool, phase: str | None) -> None:
        super().set_mode(training, phase)
        self.root.train(training)
        if phase is not None:
            self.root.phase = phase

    def require_buffers_in_place(self) -> None:
        """torch lets `forward` assign to a buffer."""
        self.tensors.update(self._current())

    def _norms(self, kind: type) -> dict[str, Any]:
        found = self.root.named_modules()
        return {name: own for name, own in found if isinstance(own, kind) and own.track_running_stats}  # type: ignore[attr-defined]

    def running_statistics(self) -> list[str]:
        norms = self._norms(_NormBase).items()
        return [
            f"{name}.{key}".lstrip(".") for name, own in norms for key, _ in own.named_buffers(recurse=False)
        ]

    def is_random(self) -> bool:
        return True

    def seed(self, seed: int) -> None:
        """Its layers draw from torch's own generators."""

    @contextmanager
    def observing(self, observe: Any) -> Iterator[None]:
        """Batch norm goes by each batch, and `observe(name, x)` sees its input channels-last."""

        def before(name: str, layer: Any, inputs: tuple[Tensor]) -> None:
            observe(name, inputs[0].movedim(1, -1))

        self.root.train()
        norms = {name: layer for name, layer in self._norms(_BatchNorm).items() if layer.training}
        self.root.eval()
        hooks = [
            layer.train().register_forward_pre_hook(partial(before, name)) for name, layer in norms.items()
        ]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()


class _KerasCall(torch.nn.Module):
    def __init__(self, owner: "KerasOnTorch", device: torch.device) -> None:
        super().__init__()
        self.model, self._owner, self._device = owner.root, owner, str(device)

    def forward(self, inputs: Tree) -> Tree:
        with self._owner.keras.device(self._device):
            return self._owner.forward(inputs)


class KerasOnTorch(keras.KerasModel):
    backend = "torch"

    def place(self, program: Program, device: torch.device) -> None:
        variables = self.variables()
        self.require_type({variable.dtype for variable in variables.values()}, program.dtype)
        self.root.to(device)
        self.tensors = {name: variable.value for name, variable in variables.items()}
        self._call, self._seed_states = _KerasCall(self, device), self.seed_states()

    @property
    def network(self) -> Any:
        return self._call

    def seed(self, seed: int) -> None:
        for number, state in enumerate(self._seed_states):
            # Keras adds the two halves, and counts draws in the second.
            state.assign([(seed + (number << 16)) % 2**30, 0])

    def observing(self, observe: Any) -> Any:
        raise PolytrainError(keras.NO_PRECISE_NORM)
