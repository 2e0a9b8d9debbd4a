"""A `torch.nn.Module` as the model of a strategy."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.modules.conv import _ConvNd
from torch.nn.parameter import is_lazy

from polytrain.errors import PolytrainError
from polytrain.native.models import require_type
from polytrain.native.weights import WeightEntry
from polytrain.step.program import Program
from polytrain.utils import tree
from polytrain.utils.tree import Tree
from polytrain.utils.weight_names import by_first_name, plain_name
from polytrain_torch import arrays, layers
from polytrain_torch.native import buffers, libraries
from polytrain_torch.native.modes import Modes
from polytrain_torch.native.state import StoredModule
from polytrain_torch.step.calling import taking_inputs


def adopt(model: object) -> "TorchModel | None":
    if isinstance(model, Mapping) and model and all(isinstance(part, Module) for part in model.values()):
        return TorchModel(Models(model))
    return TorchModel(model) if isinstance(model, Module) else None


class Models(torch.nn.ModuleDict):
    def forward(self, x: Tree) -> Tree:
        return next(iter(self.values()))(x)


class TorchModel(StoredModule):
    can_be_captured = True

    def __init__(self, model: Module) -> None:
        super().__init__(model)
        self.wrapper, self.is_detector = taking_inputs(model), libraries.is_detector(model)
        self._modes = Modes(model, list(model.values()) if isinstance(model, Models) else [model])
        self.stand_ins: dict[int, int] = {}
        """By the id of a shard that an optimizer holds, the id of its parameter."""

    @property
    def is_built(self) -> bool:
        return not any(map(is_lazy, chain(self.root.parameters(), self.root.buffers())))

    @torch.no_grad()
    def build(self, inputs: Tree) -> None:
        device = next(self.root.parameters()).device
        # A lazy layer notes its sizes in attributes.
        with self._modes.scope(()), buffers.preserved(self.root, attributes=False):
            self._modes.set(False)
            self.network(tree.map_leaves(lambda array: torch.tensor(array, device=device), inputs))
        self._first_shapes = self._buffer_shapes()

    def run(self, function: Callable[[], Tree], needs_loss: bool) -> Tree:
        switches = self.is_detector and needs_loss and not self.training
        with libraries.giving_losses(self.root) if switches else nullcontext():
            return function()

    def collate(self) -> Callable[[list[Tree]], Tree] | None:
        return libraries.collate_for_detector if self.is_detector else None

    def entries(self) -> dict[str, WeightEntry]:
        """A shared tensor is saved under each of its names."""
        tensors, parameters, entries = self.current_tensors(), self._parameters(), {}
        for first, (tensor, others) in by_first_name(tensors.items()).items():
            for name in (first, *others):
                aliases = tuple(other for other in (first, *others) if other != name)
                trainable = name in parameters and tensor.requires_grad
                entries[name] = WeightEntry(tuple(tensor.shape), trainable, name not in parameters, aliases)
        return {name: entries[name] for name in tensors}

    def _parameters(self) -> dict[str, Tensor]:
        tensors = self._saved_tensors().items()
        of_model = {name: tensor for name, tensor in tensors if isinstance(tensor, Parameter)}
        return of_model | self._loss.parameters

    def identities(self) -> dict[str, int]:
        # Loading may give a parameter another shape.
        return {name: hash((id(parameter), parameter.shape)) for name, parameter in self._parameters().items()}

    def trainable_flags(self) -> list[bool]:
        return [tensor.requires_grad for tensor in self.tensors.values()]

    def held_by(self, optimizer: object) -> Collection[str] | None:
        if not hasattr(optimizer, "param_groups"):
            return None
        given = [id(parameter) for group in optimizer.param_groups for parameter in group["params"]]
        held = {self.stand_ins.get(identity, identity) for identity in given}
        return {name for name, parameter in self._parameters().items() if id(parameter) in held}

    def place(self, program: Program, device: torch.device | None) -> None:
        """Without a device, the weights stay where they are."""
        for name, parameter in self.root.named_parameters():
            if arrays.is_sharded(parameter):
                raise PolytrainError(
                    f"{name} is sharded already. Give each Trainer a plain model, and load the weights into it."
                )
            if parameter.is_meta and device is not None:
                raise PolytrainError(
                    f'{name} is on the meta device. Use strategy="fsdp", or make the model on the CPU.'
                )
        with buffers.kept_shared(self.root):
            if program.dtype == np.float64:
                self.root.double()
            self._require_types(program)
            self.root.to(device)
        for parameter in self._loss.parameters.values():
            parameter.data = parameter.data.to(device, getattr(torch, program.dtype.name))
        # An NPU's optimizers pack contiguous tensors.
        if program.device.channels_last and program.device.kind != "npu":
            for parameter in self.root.parameters():
                if parameter.ndim in layers.KERNEL_FORMATS:
                    parameter.data = parameter.data.to(memory_format=layers.KERNEL_FORMATS[parameter.ndim])
        self.require_buffers_in_place()

    def _require_types(self, program: Program) -> None:
        """Frozen weights may stay in half precision."""
        current = self.current_tensors()
        trained = {id(current[name]) for name in program.trained}
        types = {id(weight): str(weight.dtype).removeprefix("torch.") for weight in self.root.parameters()}
        halves = {identity for identity in types.keys() - trained if "float16" in types[identity]}
        self.has_half_weights = bool(halves)
        require_type((types[identity] for identity in types.keys() - halves), program.dtype)

    def require_buffers_in_place(self) -> None:
        """torch lets `forward` assign to a buffer."""
        current = self.current_tensors()
        for name in self.tensors.keys() - current.keys():
            del self.tensors[name]
        self.tensors.update(current)

    @contextmanager
    def scope(self, trained: Collection[str]) -> Iterator[None]:
        current = self.current_tensors() if trained else {}
        try:
            self.mode = None
            with self._modes.scope({id(current[name]) for name in trained}):
                yield
        finally:
            self.mode = None

    def keep_scope(self, trained: Collection[str]) -> None:
        """For a copy that is polytrain's own, and is never handed back."""
        self._scope = self.scope(trained)
        self._scope.__enter__()

    def set_mode(self, training: bool, phase: str | None) -> None:
        super().set_mode(training, phase)
        self._modes.set(training)
        if phase is not None:
            self.root.phase = phase

    @contextmanager
    def preserved(self) -> Iterator[None]:
        # A model may draw random numbers in evaluation too, and the user's loader shuffles with that generator.
        with buffers.preserved(self._with_loss()), torch.random.fork_rng([]):
            yield

    def backup(self) -> buffers.BufferBackup:
        statistics = [self.tensors[name] for name in self.running_statistics()]
        return buffers.BufferBackup(self._with_loss(), self.tensors, statistics)

    def _with_loss(self) -> torch.nn.ModuleList:
        return torch.nn.ModuleList([self.root, *self._loss.modules.values()])

    def with_loss_by_name(self) -> dict[str, Module]:
        return {"": self.root} | {name.rstrip("."): module for name, module in self._loss.modules.items()}

    def capturer(self) -> Any:
        from polytrain_torch.translation import capturing

        return capturing.ExportCapturer(list(self._with_loss()), self.current_tensors, self._loss.values)

    def kernels(self) -> Collection[str]:
        held = {
            id(layer._parameters.get("weight")) for layer in self.root.modules() if isinstance(layer, _ConvNd)
        }
        return {name for name, tensor in self.current_tensors().items() if id(tensor) in held}

    def sparse_parameters(self) -> list[Tensor]:
        kinds = torch.nn.Embedding, torch.nn.EmbeddingBag
        return [layer.weight for layer in self.root.modules() if isinstance(layer, kinds) and layer.sparse]

    def has_rnn_dropout(self) -> bool:
        recurrent = (module for module in self._with_loss().modules() if isinstance(module, torch.nn.RNNBase))
        return any(layer.dropout and layer.num_layers > 1 for layer in recurrent)

    def synchronised(self) -> list[str]:
        return list(_norms(self.root, torch.nn.SyncBatchNorm))

    def running_statistics(self) -> list[str]:
        norms = _norms(self.root, _NormBase).items()
        return [name for path, layer in norms for name, _ in layer.named_buffers(path, recurse=False)]

    @contextmanager
    def observing(self, observe: Callable[[str, Tensor], None]) -> Iterator[None]:
        def before(name: str, layer: Module, inputs: tuple[Tensor]) -> None:
            observe(name, inputs[0].movedim(1, -1))

        self.set_mode(True, self.phase)
        norms = {name: layer for name, layer in _norms(self.root, _BatchNorm).items() if layer.training}
        self.set_mode(False, self.phase)
        with ExitStack() as stack:
            stack.callback(lambda: self.set_mode(False, self.phase))
            for name, layer in norms.items():
                stack.enter_context(layer.train().register_forward_pre_hook(partial(before, name)))
            yield


def _norms(root: Module, kind: type[_NormBase]) -> dict[str, _NormBase]:
    """By path, the layers of this kind that keep running statistics."""
    norms = ((path, layer) for path, layer in root.named_modules() if isinstance(layer, kind))
    return {plain_name(f"{path}.")[:-1]: layer for path, layer in norms if layer.track_running_stats}
