"""Tells a framework's own model from a description, and lists the weights of either."""

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from polytrain import backends
from polytrain.errors import PolytrainError
from polytrain.native.loading import Adapter
from polytrain.native.loss_weights import Held
from polytrain.nn import ModuleDict
from polytrain.nn.graph import Capturer
from polytrain.nn.module import Module, Parameter, weight_paths
from polytrain.nn.twins import Built
from polytrain.utils.tree import Tree
from polytrain.utils.weight_names import by_first_name, of_model


class Entry(NamedTuple):
    """A weight that checkpoints hold."""

    shape: tuple[int, ...]
    trainable: bool
    is_buffer: bool
    aliases: tuple[str, ...] = ()
    """The other names of a shared tensor."""


class NativeModel(Built):
    """The user's own object, which is trained in place. Each adapter derives from this."""

    backend: str
    is_built = True
    """False while the model makes its weights at its first call."""
    is_detector = False
    takes_text = False
    """Whether its framework has tensors of strings."""
    can_be_captured = False
    """Whether it has the methods that a backend with an interpreter needs to translate it."""
    is_watched = False
    """Whether hooks of the user's run between its steps, and may read or change it."""
    gives_masks = False
    """Whether its outputs were seen to carry Keras masks."""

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

    def take_loss(self, held: list[Held], functions: list[Held], optimizer: Any) -> None:
        """List a loss's own weights among the entries. `functions` are the parts of `held` that are called as losses."""
        raise NotImplementedError

    def identities(self) -> dict[str, int]:
        """By name, a number that changes when the user puts another parameter there."""
        raise NotImplementedError

    def held_by(self, optimizer: Any) -> Collection[str] | None:
        """The names of the weights that a native optimizer was made for. None where it takes any."""

    def scope(self, trained: Collection[str]) -> AbstractContextManager[Any]:
        """Surrounds a call of the Trainer, after which the model is in the modes that it came in."""
        return nullcontext()

    def supplied_arguments(self) -> tuple[str, ...]:
        """The root's arguments that are told whether it is training."""
        return ()

    def collate(self) -> Callable[[list[Any]], Tree] | None:
        """What makes a batch of samples, for a model that does not take them stacked."""

    def capturer(self) -> Capturer:
        raise NotImplementedError

    def kernels(self) -> Collection[str]:
        """The names of the convolutions' weights."""
        return ()

    def synchronised(self) -> Collection[str]:
        """The paths of the batch norm layers that take their statistics over all replicas."""
        return ()

    def constraints(self) -> dict[str, Callable[[Any], Any]]:
        """By a weight's name, what is applied to it after each update."""
        return {}

    def extra_state(self) -> dict[str, Any]:
        """What a checkpoint must hold of the model beside its entries."""
        return {}

    def set_extra_state(self, saved: Mapping[str, Any]) -> bool:
        """After the weights are set. Tells whether the model has then loaded them again, in its own way."""
        return False

    def loads_itself(self, names: Collection[str], saved: Mapping[str, Any]) -> bool:
        """Whether weights of these names, with this extra state, must go through its method `load`."""
        return False

    def saved_weights(self, read: Callable[[list[str]], dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
        """As the model itself saves them. `read` gives entries by their names."""
        return read(list(of_model(self.entries())))

    def adapter(self) -> Adapter | None: ...

    def preserved(self) -> AbstractContextManager[Any]:
        """Whatever a forward pass inside changes in the model is put back."""
        return nullcontext()

    def penalty(self) -> Any:
        """What the last forward pass added to the loss by itself, as Keras's regularisers do. None for nothing."""

    def set_mode(self, training: bool, phase: str | None) -> None:
        self.training, self.phase, self.mode = training, phase, (training, phase)

    def runs_on(self, backend: str) -> bool:
        """As it is, or by translation."""
        return backend == self.backend or (
            self.can_be_captured and hasattr(backends.adapters()[backend], "interpreter")
        )

    def require_backend(self, backend: str) -> None:
        if not self.runs_on(backend):
            raise PolytrainError(
                f"The model {type(self.root).__name__} runs on the backend {self.backend!r}, not {backend!r}. Leave "
                f"backend out, or {self.way_to(backend)}."
            )

    def way_to(self, backend: str) -> str:
        return "write it in polytrain.nn, which runs on both"

    def require_type(self, found: set[str], wanted: np.dtype) -> None:
        if odd := {name for name in found if "float" in name} - {wanted.name}:
            raise PolytrainError(
                f"The model has {odd.pop()} weights, and this precision keeps them in {wanted.name}. Make those that "
                f'you train {wanted.name}. precision="bf16" and "fp16" take float32 weights, and "fp64" takes float64.'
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
        name: Entry(weight.shape, weight.trainable, not isinstance(weight, Parameter), aliases)
        for name, (weight, aliases) in by_first_name(weight_paths(model)).items()
        if weight.persistent
    }


def saved_weights(
    model: Module | NativeModel, read: Callable[[list[str]], dict[str, np.ndarray]]
) -> dict[str, np.ndarray]:
    return model.saved_weights(read) if isinstance(model, NativeModel) else read(list(entries_of(model)))


def type_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__name__}"
