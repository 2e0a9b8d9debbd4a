"""Builds a description on a framework.

Each module gets a twin, whose class derives from the module's own class and from a native base. Its children are
twins and its weights are native tensors, so the user's `forward` runs as native code with nothing in between.
"""

import re
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from types import MethodType
from typing import Any, Protocol

import numpy as np

from polytrain.errors import PolytrainError
from polytrain.nn.layers import BatchNorm, Convolution, Dropout, Layer
from polytrain.nn.module import Buffer, Module, Weight, walk
from polytrain.nn.translated import Translated
from polytrain.utils import seeding, tree
from polytrain.utils.tree import Tree


class TwinFactory(Protocol):
    def module(self, description: Module) -> Any:
        """An empty twin."""

    def tensor(self, name: str, weight: Weight, value: np.ndarray, is_kernel: bool) -> Any:
        """`is_kernel` marks a convolution's weight, which a framework may lay out in its own way."""

    def attach(self, twin: Any, attribute: str, weight: Weight, tensor: Any) -> None: ...


@dataclass
class Built:
    """A built model, with its twins and its persistent tensors by name."""

    modules: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, Any] = field(default_factory=dict)
    buffers: list[tuple[Any, str, Any]] = field(default_factory=list)
    """The twin, the attribute and the tensor of each buffer in a user's own module."""
    training: bool = False
    phase: str | None = None
    mode: tuple[bool, str | None] | None = None
    """What `set_mode` was last given. None once other code may have changed the mode."""
    has_half_weights = False
    wrapper: Any = None
    """Calls a root that takes several inputs."""

    @property
    def root(self) -> Any:
        return self.modules[""]

    @property
    def network(self) -> Any:
        """What a step calls with its inputs."""
        return self.root if self.wrapper is None else self.wrapper

    def run(self, function: Callable[[], Tree], needs_loss: bool) -> Tree:
        """Call a function that calls the root itself, in the current mode."""
        return function()

    def set_mode(self, training: bool, phase: str | None) -> None:
        self.training, self.phase, self.mode = training, phase, (training, phase)
        for twin in self.modules.values():
            vars(twin).update(training=training, phase=phase)

    def require_buffers_in_place(self) -> None:
        for twin, attribute, tensor in self.buffers:
            if getattr(twin, attribute) is not tensor:
                setattr(twin, attribute, tensor)
                raise PolytrainError(
                    f"{type(twin).__name__} assigns to its buffer self.{attribute} in forward, which would be neither "
                    "saved nor shared between replicas. Keep running values in a hook, or use batch norm."
                )

    def batch_norms(self) -> dict[str, Any]:
        """The batch norm layers that follow their batches."""
        return {name: m for name, m in self.modules.items() if isinstance(m, BatchNorm) and not m.frozen}

    def running_statistics(self) -> list[str]:
        """The names of batch norm's buffers that a forward pass changes."""
        layers = (f"{name}." if name else "" for name in self.batch_norms())
        return [
            layer + name for layer in layers for name in ("running_mean", "running_var", "num_batches_tracked")
        ]

    def changing_buffers(self) -> list[str]:
        """The names of those that a skipped step puts back."""
        translated = [
            f"{path}.{name}".lstrip(".")
            for path, twin in self.translated().items()
            for name, stored in twin._original.tensors().items()
            if stored.is_buffer
        ]
        return self.running_statistics() + [name for name in translated if name in self.tensors]

    def translated(self) -> dict[str, Any]:
        return {name: twin for name, twin in self.modules.items() if isinstance(twin, Translated)}

    def is_random(self) -> bool:
        return bool(self.translated()) or any(
            isinstance(twin, Dropout) and twin.p > 0 for twin in self.modules.values()
        )


def native_base(description: type, bases: Mapping[type, type]) -> type:
    return next(bases[ancestor] for ancestor in description.__mro__ if ancestor in bases)


@cache
def twin_class(description: type, base: type) -> type:
    namespace = {"__call__": base.__call__, "__module__": description.__module__, "_description": description}
    return type(description.__name__, (description, base), namespace)


def build(model: Module, factory: TwinFactory, seed: int, dtype: np.dtype) -> Built:
    built, parts = Built(), list(walk(model))
    kernels = {id(part.weight) for _, part in parts if isinstance(part, Convolution)}
    twins: dict[int, Any] = {}
    for name, part in parts:
        if isinstance(part, Module):
            _check(name or "the model", part)
            twins[id(part)] = built.modules[name] = factory.module(part)
        else:
            value = _initial_value(name, part, seed, dtype)
            twins[id(part)] = factory.tensor(name, part, value, part.is_kernel or id(part) in kernels)
            if part.persistent:
                built.tensors[name] = twins[id(part)]
    for _, part in parts:
        if isinstance(part, Module):
            _fill(part, twins, factory.attach)
            attributes = [] if isinstance(part, Layer) else vars(part).items()
            built.buffers += [
                (twins[id(part)], key, twins[id(value)])
                for key, value in attributes
                if isinstance(value, Buffer)
            ]
    built.set_mode(training=False, phase=None)
    return built


def _fill(description: Module, twins: Mapping[int, Any], attach: Callable[..., None]) -> None:
    twin = twins[id(description)]
    for attribute, value in vars(description).items():
        if isinstance(value, (Module, Weight)) and getattr(type(twin), attribute, None) is not None:
            raise PolytrainError(
                f"{type(description).__name__} sets self.{attribute}, a name that its class or the framework's modules "
                "use already. Choose another."
            )
        if isinstance(value, Module):
            setattr(twin, attribute, twins[id(value)])
        elif isinstance(value, Weight):
            attach(twin, attribute, value, twins[id(value)])
        elif isinstance(value, MethodType) and id(value.__self__) in twins:
            vars(twin)[attribute] = MethodType(value.__func__, twins[id(value.__self__)])
        else:
            vars(twin)[attribute] = value


def _initial_value(name: str, weight: Weight, seed: int, dtype: np.dtype) -> np.ndarray:
    value = np.asarray(weight.init(seeding.weights_rng(seed, name), weight.shape))
    if value.shape != weight.shape:
        raise PolytrainError(f"The initialiser of {name} gave the shape {value.shape}, not {weight.shape}.")
    return value.astype(dtype) if weight.trainable or value.dtype.kind == "f" else value


def _check(name: str, module: Module) -> None:
    where = f"{name} ({type(module).__name__})"
    for attribute, value in vars(module).items():
        if attribute in ("training", "phase"):
            raise PolytrainError(f"{where} sets self.{attribute}, which the Trainer owns. Choose another name.")
        if isinstance(value, (list, tuple, dict)) and any(
            isinstance(item, (Module, Weight)) for item in tree.leaves(value)
        ):
            raise PolytrainError(
                f"{where} keeps layers or weights in the {type(value).__name__} self.{attribute}, where they have "
                "no names. Use nn.ModuleList or nn.ModuleDict, and set each weight on self."
            )


@contextmanager
def blaming_layers(built: Built, inputs: Tree) -> Iterator[None]:
    """Turns a framework's complaint from inside a layer into an error that names the layer."""
    try:
        yield
    except PolytrainError:
        raise
    except Exception as error:
        if (layer := _failing_layer(error, built)) is None:
            raise
        cause = re.sub(r"\{\{.*?\}\}", "", str(error)).strip().partition("\n")[0]
        raise PolytrainError(
            f"{layer}, from a batch of {tree.describe(inputs)}: {cause.rstrip('.')}. Check the layer's sizes, and "
            "that inputs are channels-last floating-point arrays."
        ) from error


def _failing_layer(error: BaseException, built: Built) -> str | None:
    names = {id(twin): name for name, twin in built.modules.items()}
    for frame, _ in traceback.walk_tb(error.__traceback__):
        arguments = [frame.f_locals.get(name) for name in frame.f_code.co_varnames[: frame.f_code.co_argcount]]
        if (
            frame.f_code.co_name == "forward"
            and len(arguments) == 2
            and isinstance(twin := arguments[0], Layer)
        ):
            sizes = {key: value for key, value in vars(twin).items() if key.startswith(("in_", "num_"))}
            settings = ", ".join(f"{key}={value}" for key, value in sizes.items() if isinstance(value, int))
            layer = f"{names.get(id(twin)) or 'model'!r}, {type(twin).__name__}({settings})"
            return f"The layer {layer}, cannot take {tree.describe(arguments[1])}"
    return None
