"""A `torch.nn.Module` as the model of a strategy."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.modules.conv import _ConvNd
from torch.nn.parameter import is_lazy

from polytrain.errors import PolytrainError, listing, warn
from polytrain.native import loss_weights
from polytrain.native.loss_weights import Held
from polytrain.native.models import NativeModel, require_type
from polytrain.native.weights import (
    Arrays,
    ExtraState,
    LoadReport,
    PeftAdapter,
    Rename,
    ReportCheck,
    WeightEntry,
)
from polytrain.step.program import Program
from polytrain.utils import tree
from polytrain.utils.tree import Tree
from polytrain.utils.weight_names import LOSS_PREFIX, by_first_name, plain_name
from polytrain_torch import arrays, layers
from polytrain_torch.native import adapters, buffers, extra_state, libraries
from polytrain_torch.native.modes import Modes
from polytrain_torch.native.state import ModuleState, state_to_load
from polytrain_torch.step.calling import taking_inputs


def adopt(model: Any) -> NativeModel | None:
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
    backend, can_be_captured = "torch", True

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__(model)
        self.wrapper, self.is_detector = taking_inputs(model), libraries.is_detector(model)
        self._modes = Modes(model, list(model.values()) if isinstance(model, Models) else [model])
        self._state = ModuleState(model)
        self._loss_modules: dict[str, torch.nn.Module] = {}
        self._loss_parameters: dict[str, Tensor] = {}
        self._loss_parts: list[Any] = []
        self.device = torch.device("cpu")
        """Where the strategy runs it."""
        self.stand_ins: dict[int, int] = {}
        """By the id of a shard that an optimizer holds, the id of its parameter."""

    def run(self, function: Callable[[], Tree], needs_loss: bool) -> Tree:
        switches = self.is_detector and needs_loss and not self.training
        with libraries.giving_losses(self.root) if switches else nullcontext():
            return function()

    def capturer(self) -> Any:
        from polytrain_torch.translation.capturing import Capturer

        return Capturer([self.root, *self._loss_modules.values()], self.current_tensors, self._loss_parts)

    def kernels(self) -> Collection[str]:
        held = {id(own._parameters.get("weight")) for own in self.root.modules() if isinstance(own, _ConvNd)}
        return {name for name, own in self.current_tensors().items() if id(own) in held}

    def synchronised(self) -> list[str]:
        return list(self._norms(torch.nn.SyncBatchNorm))

    def keep_scope(self, trained: Collection[str]) -> None:
        """For a copy that is polytrain's own, and is never handed back."""
        self._scope = self.scope(trained)
        self._scope.__enter__()

    def collate(self) -> Callable[[list[Any]], Tree] | None:
        return libraries.collate_for_detector if self.is_detector else None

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
        self._state.note_shapes()

    def take_loss(self, held: list[Held], functions: list[Held], optimizer: Any) -> None:
        """A torch optimizer trains those that it was given. Any other trains those of modules in training mode."""
        given = getattr(optimizer, "param_groups", None)
        optimised = {id(own) for group in given or () for own in group["params"]}
        known, left_out = set(map(id, self.root.parameters())), []
        for name, parameter, is_meant in _parameters_among(held):
            if id(parameter) not in known:
                known.add(id(parameter))
                if id(parameter) in optimised or (given is None and is_meant and parameter.requires_grad):
                    self._loss_parameters[LOSS_PREFIX + name] = parameter
                elif is_meant and parameter.requires_grad:
                    left_out.append(name)
        modules = (own for own in held if isinstance(own.value, torch.nn.Module) and not own.is_referred)
        self._loss_modules = {name: module for name, module, _ in modules if module is not self.root}
        self._loss_state_at_start, self._loss_parts = self._loss_state(), [own.value for own in held]
        if given is None:
            loss_weights.refuse_network(list(self._loss_parameters))
        if left_out:
            warn(
                f"The loss has parameters that are not in the optimizer, and so are not trained: {listing(left_out)}. "
                "Add loss.parameters() to the optimizer, or freeze them."
            )

    def current_tensors(self) -> dict[str, Tensor]:
        return self._state.tensors() | self._loss_parameters

    def entries(self) -> dict[str, WeightEntry]:
        # A shared tensor is saved under each of its names.
        parameters, entries = self._parameters(), {}
        for first, (tensor, others) in by_first_name(self.current_tensors().items()).items():
            for name in (first, *others):
                aliases = tuple(other for other in (first, *others) if other != name)
                is_parameter = name in parameters
                entries[name] = WeightEntry(
                    tuple(tensor.shape), is_parameter and tensor.requires_grad, not is_parameter, aliases
                )
        return {name: entries[name] for name in self.current_tensors()}

    def identities(self) -> dict[str, int]:
        # Loading may give a parameter another shape.
        return {name: hash((id(parameter), parameter.shape)) for name, parameter in self._parameters().items()}

    def _parameters(self) -> dict[str, Tensor]:
        return {
            name: tensor
            for name, tensor in self.current_tensors().items()
            if isinstance(tensor, torch.nn.Parameter) or name in self._loss_parameters
        }

    def held_by(self, optimizer: Any) -> Collection[str] | None:
        if not hasattr(optimizer, "param_groups"):
            return None
        given = [id(parameter) for group in optimizer.param_groups for parameter in group["params"]]
        held = {self.stand_ins.get(own, own) for own in given}
        return {name for name, parameter in self._parameters().items() if id(parameter) in held}

    def place(self, program: Program, device: torch.device | None) -> None:
        """Without a device, the weights stay where they are."""
        for name, own in self.root.named_parameters():
            if arrays.is_sharded(own):
                raise PolytrainError(
                    f"{name} is sharded already. Give each Trainer a plain model, and load the weights into it."
                )
            if own.is_meta and device is not None:
                raise PolytrainError(
                    f'{name} is on the meta device. Use strategy="fsdp", or make the model on the CPU.'
                )
        # Moving or casting a module gives each holder of a shared buffer a copy of its own.
        holders: dict[int, list[tuple[Any, str]]] = {}
        for module in self.root.modules():
            for key, buffer in module._buffers.items():
                holders.setdefault(id(module if buffer is None else buffer), []).append((module, key))
        if program.dtype == np.float64:
            self.root.double()
        # Frozen weights may stay in half precision.
        current = self.current_tensors()
        trained = {id(current[name]) for name in program.trained}
        halves = {
            id(own) for own in self.root.parameters() if own.dtype in (torch.float16, torch.bfloat16)
        } - trained
        self.has_half_weights = bool(halves)
        require_type(
            {str(own.dtype).removeprefix("torch.") for own in self.root.parameters() if id(own) not in halves},
            program.dtype,
        )
        self.root.to(device)
        for (first, first_key), *others in holders.values():
            for module, key in others:
                module._buffers[key] = first._buffers[first_key]
        for parameter in self._loss_parameters.values():
            parameter.data = parameter.data.to(device, getattr(torch, program.dtype.name))
        # An NPU's optimizers pack contiguous tensors.
        if program.device.channels_last and program.device.kind != "npu":
            for parameter in self.root.parameters():
                if parameter.ndim in layers.KERNEL_FORMATS:
                    parameter.data = parameter.data.to(memory_format=layers.KERNEL_FORMATS[parameter.ndim])
        self.require_buffers_in_place()

    @contextmanager
    def scope(self, trained: Collection[str]) -> Iterator[None]:
        current = self.current_tensors() if trained else {}
        try:
            self.mode = None
            with self._modes.scope({id(current[name]) for name in trained}):
                yield
        finally:
            self.mode = None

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

    def _with_loss(self) -> torch.nn.Module:
        return torch.nn.ModuleList([self.root, *self._loss_modules.values()])

    def with_loss_by_name(self) -> dict[str, torch.nn.Module]:
        losses = self._loss_modules.items()
        return {"": self.root} | {(LOSS_PREFIX + name).rstrip("."): module for name, module in losses}

    def has_rnn_dropout(self) -> bool:
        layers = (module for module in self._with_loss().modules() if isinstance(module, torch.nn.RNNBase))
        return any(layer.dropout and layer.num_layers > 1 for layer in layers)

    def backup(self) -> buffers.BufferBackup:
        statistics = {id(self.tensors[name]): self.tensors[name] for name in self.running_statistics()}
        return buffers.BufferBackup(self._with_loss(), self.tensors, statistics.values())

    def require_buffers_in_place(self) -> None:
        """torch lets `forward` assign to a buffer."""
        current = self.current_tensors()
        for name in self.tensors.keys() - current.keys():
            del self.tensors[name]
        self.tensors.update(current)

    def extra_state(self) -> dict[str, Any]:
        return self._state.read(self.device) | {
            name: value
            for name, value in self._loss_state().items()
            # One that training never changed is an option, such as class weights, which a resume may change.
            if name not in self._loss_state_at_start or not _is_same(value, self._loss_state_at_start[name])
        }

    def _loss_state(self) -> dict[str, Any]:
        found = (
            extra_state.read(module, LOSS_PREFIX + name, self.device, dense=True)
            for name, module in self._loss_modules.items()
        )
        return {name: value for own in found for name, value in own.items()}

    def set_extra_state(self, saved: Mapping[str, Any]) -> bool:
        extra_state.write(self.root, "", saved, self.device)
        self._set_loss_state(saved)
        return False

    def _set_loss_state(self, saved: Mapping[str, Any]) -> None:
        for name, module in self._loss_modules.items():
            extra_state.write(module, LOSS_PREFIX + name, saved, self.device)

    def state_to_load(
        self, saved: ExtraState | None, others: Mapping[str, object], rename: Rename
    ) -> ExtraState:
        return state_to_load(saved, others, rename)

    def loads_itself(self, names: Collection[str], saved: Mapping[str, Any]) -> bool:
        return self._state.loads_itself(names, saved)

    def load(
        self, values: Arrays, saved: ExtraState, check: ReportCheck, set_already: Collection[str] = ()
    ) -> LoadReport:
        """Through `load_state_dict`. It is given copies of the weights that are `set_already`, as shards are."""
        current = self.current_tensors()
        copies = {name: current[name].detach().clone() for name in set_already}
        report = self._state.load({**values, **copies}, saved, self.device, check)
        self._set_loss_state(saved)
        return report

    def current_weights(self) -> dict[str, np.ndarray]:
        return arrays.copy_to_host(self._state.tensors())

    def saved_weights(self, read: Callable[[list[str]], dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
        return self._state.weights(read)

    def adapter(self) -> PeftAdapter | None:
        return adapters.active(self.root, self._state.tensors())

    def has_adapters(self) -> bool:
        return any("peft_config" in vars(module) for module in self.root.modules())

    def frozen_tensors(self) -> list[Tensor]:
        return [parameter for parameter in self.root.parameters() if not parameter.requires_grad]

    def _norms(self, kind: type) -> dict[str, Any]:
        found = self.root.named_modules()
        return {
            plain_name(f"{name}.")[:-1]: own
            for name, own in found
            if isinstance(own, kind) and own.track_running_stats  # type: ignore[attr-defined]
        }

    def running_statistics(self) -> list[str]:
        norms = self._norms(_NormBase).items()
        return [
            f"{name}.{key}".lstrip(".") for name, own in norms for key, _ in own.named_buffers(recurse=False)
        ]

    def trainable_flags(self) -> list[bool]:
        return [own.requires_grad for own in self.tensors.values()]

    def sparse_parameters(self) -> list[Tensor]:
        """Those whose gradients are sparse."""
        kinds = torch.nn.Embedding, torch.nn.EmbeddingBag
        return [own.weight for own in self.root.modules() if isinstance(own, kinds) and own.sparse]

    def seed(self, seed: int) -> None:
        """Its layers draw from torch's own generators."""

    @contextmanager
    def observing(self, observe: Any) -> Iterator[None]:
        """Batch norm goes by each batch, unless it is frozen, and `observe(name, x)` sees its input channels-last."""

        def before(name: str, layer: Any, inputs: tuple[Tensor]) -> None:
            observe(name, inputs[0].movedim(1, -1))

        self.set_mode(True, self.phase)
        norms = {name: layer for name, layer in self._norms(_BatchNorm).items() if layer.training}
        self.set_mode(False, self.phase)
        hooks = [
            layer.train().register_forward_pre_hook(partial(before, name)) for name, layer in norms.items()
        ]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()
            self.set_mode(False, self.phase)


def _is_same(a: Any, b: Any) -> bool:
    return isinstance(a, np.ndarray) and np.array_equal(a, b)


def _parameters_among(held: list[Held]) -> Iterator[tuple[str, Tensor, bool]]:
    """Each with its name, and whether it looks meant to be trained. A network that a function calls does not."""
    for name, value, is_referred in held:
        if isinstance(value, torch.nn.Parameter) or (isinstance(value, Tensor) and value.is_leaf):
            yield name, value, True
        elif isinstance(value, torch.nn.Module):
            for path, module in value.named_modules(prefix=name):
                for key, parameter in module.named_parameters(path, recurse=False):
                    yield key, parameter, module.training and not is_referred
