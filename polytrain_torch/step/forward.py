"""Calls a built model on its device, in the Trainer's precision."""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import torch

from polytrain.errors import PolytrainError
from polytrain.nn.twins import Built
from polytrain.step.graphs.python_state import Roots
from polytrain.step.program import CUDA_GRAPHS, Program
from polytrain.utils import tree
from polytrain.utils.tree import Tree, WholeBatch
from polytrain_keras import is_a
from polytrain_torch import accelerators, arrays, updates
from polytrain_torch.copies import Backup
from polytrain_torch.graphs.capturing import Graphed
from polytrain_torch.kernels import products
from polytrain_torch.native.base import ModelOnTorch
from polytrain_torch.step.placement import NO_SCOPE, Placement

if TYPE_CHECKING:
    from polytrain_torch.native.keras import KerasOnTorch

Network = Callable[[Tree], Tree]


@dataclass(eq=False, repr=False)
class Forward:
    """What training and evaluation share. It is made anew whenever the model's structure changes."""

    program: Program
    built: Built
    update: updates.TorchUpdate
    accelerator: accelerators.CPU
    placement: Placement
    eager_model: Network
    model: Network
    """Compiled, if the user asked for that."""
    strategy: object

    def __post_init__(self) -> None:
        self.native = self.built if isinstance(self.built, ModelOnTorch) else None
        self.is_graphed = self.program.compile == CUDA_GRAPHS
        self._is_keras = is_a(self.built.root, "Layer")

    def set_mode(self, training: bool, phase: str | None) -> None:
        self.update.set_training(training)
        if self.built.mode != (training, phase):
            self.built.set_mode(training, phase)

    def backup(self) -> Backup:
        """Of the buffers that a pass in training mode changes."""
        if self.native:
            return self.native.backup()
        return Backup(self.built.tensors[name] for name in self.built.changing_buffers())

    def put(self, inputs: Tree, targets: Tree) -> tuple[Tree, Tree]:
        """Both on the device. A model that computes its own loss takes the whole batch as its inputs."""
        targets = tree.map_leaves(self.accelerator.put, targets)
        is_shared = type(inputs) is WholeBatch and targets is not None
        return WholeBatch(targets) if is_shared else tree.map_leaves(self.accelerator.put, inputs), targets

    def run(self, model: Network, inputs: Tree) -> Tree:
        """The outputs, in the type of the weights."""
        if type(inputs) is WholeBatch and self.program.compile is not True:
            with self.placement.on_use():
                return self._in_precision(model, inputs)
        return self._in_precision(model, inputs)

    def _in_precision(self, model: Network, inputs: Tree) -> Tree:
        if self.program.precision.half_type is None and not self.built.has_half_weights:
            return model(inputs)
        try:
            with self.half_precision():
                outputs = model(inputs)
        except RuntimeError as error:
            if self.program.precision.half_type is None and re.search("BFloat16|Half", str(error)):
                raise PolytrainError(
                    f"The model has frozen weights in half precision, and float32 values reach them: {error} Set "
                    'precision="bf16" or "fp16" to match, or make the model float32.'
                ) from error
            raise
        return arrays.widened_outputs(outputs)

    def half_precision(self) -> AbstractContextManager[object]:
        half_type = self.program.precision.half_type
        if half_type is None or self.update.casts_model:
            return NO_SCOPE
        if self._is_keras:
            return cast("KerasOnTorch", self.native).mixed(half_type)
        return self.accelerator.autocast(getattr(torch, half_type))

    def chosen_kernels(self) -> AbstractContextManager[object]:
        if self.native and self.program.device.onednn_linear and not self.program.compile:
            return products.on_onednn(self.built.root)
        return NO_SCOPE

    def graphed(self, function: Callable[[Any, Tree], Tree], keep: int, **called: object) -> Graphed:
        """`called` are the user's objects that `function` calls beside the model and the loss."""
        is_cuda = isinstance(self.accelerator, accelerators.CUDA)
        if not is_cuda or self.program.precision.engine is not None:
            cause = "apex waits for it" if is_cuda else f"the device is {self.accelerator.name()}"
            raise PolytrainError(
                f'compile="{CUDA_GRAPHS}" needs a CUDA device and no apex, but {cause}. Leave it out.'
            )
        roots = {"model": self.built.root, "loss": self.program.loss, "a host tensor": self.placement.copies}
        # A step may refer to its Trainer, whose records change at each step.
        watched = Roots(list((roots | called).items()), ignored=[self.strategy, self.built])
        return Graphed(function, watched, self.accelerator.device, keep)
