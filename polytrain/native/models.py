"""Tells a framework's own model from a description, and lists the weights of either."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from polytrain import backends
from polytrain.errors import PolytrainError
from polytrain.nn import ModuleDict
from polytrain.nn.module import Module, Parameter, named_weights
from polytrain.nn.twins import Built
from polytrain.tree import Tree


class Entry(NamedTuple):
    """A weight that checkpoints hold."""

    shape: tuple[int, ...]
    trainable: bool
    is_buffer: bool


class NativeModel(Built):
    """The user's own object, which is trained in place. Each adapter derives from this."""

    backend: str
    is_built = True
    """False while the model makes its weights at its first call."""

    def __init__(self, model: Any) -> None:
        super().__init__({"": model})

    def entries(self) -> dict[str, Entry]:
        raise NotImplementedError

    def build(self, inputs: Tree) -> None:
        """Call the model once, on NumPy arrays."""
        raise NotImplementedError

    def place(self, program: Any, where: Any, /) -> None:
        """Make the weights ready for a strategy of this backend, and fill `tensors`."""
        raise NotImplementedError

    def penalty(self) -> Any:
        """What the last forward pass added to the loss by itself, as Keras's regularisers do. None for nothing."""

    def set_mode(self, training: bool, phase: str | None) -> None:
        self.training, self.phase = training, phase

    def require_backend(self, backend: str) -> None:
        if backend != self.backend:
            raise PolytrainError(
                f"The model {type(self.root).__name__} runs on the backend {self.backend!r}, not {backend!r}. Leave "
                f"backend out, or {self.way_to(backend)}."
            )

    def way_to(self, backend: str) -> str:
        return "write it in polytrain.nn, which runs on both"

    def require_type(self, found: set[str], wanted: np.dtype) -> None:
        if odd := {name for name in found if "float" in name} - {wanted.name}:
            raise PolytrainError(
                f"The model has {odd.pop()} weights, and this precision keeps them in {wanted.name}. Make the model in "
                f'{wanted.name}. precision="bf16" and "fp16" take float32 weights, and "fp64" takes float64.'
            )


def adopt(model: Any) -> Module | NativeModel:
    """A dict of models becomes one that has them as attributes, and predicts with the first."""
    if isinstance(model, Mapping) and model:
        kinds = [adopt(part) for part in model.values()]
        if all(isinstance(kind, Module) for kind in kinds):
            return _Several(model)
        if len(set(map(type, kinds))) > 1:
            raise PolytrainError("The dict mixes kinds of model. Write all of them for one framework.")
    elif isinstance(model, Module):
        return model
    for adapter in backends.imported():
        if hasattr(adapter, "adopt") and (adopted := adapter.adopt(model)) is not None:
            return adopted
    raise PolytrainError(
        f"The model is a {type_name(model)}. Give a polytrain.nn.Module, a torch.nn.Module, a tf.Module, or a Keras "
        "model with KERAS_BACKEND set to torch or tensorflow."
    )


class _Several(ModuleDict):
    def forward(self, x: Tree) -> Tree:
        return self.values()[0](x)


def entries_of(model: Module | NativeModel) -> dict[str, Entry]:
    if isinstance(model, NativeModel):
        return model.entries()
    return {
        name: Entry(weight.shape, weight.trainable, not isinstance(weight, Parameter))
        for name, weight in named_weights(model).items()
        if weight.persistent
    }


def type_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__name__}"
