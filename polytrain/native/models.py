"""One interface for every kind of model, and the base class of an adapter's wrappers."""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from polytrain import backends
from polytrain.errors import PolytrainError
from polytrain.native import loss_weights
from polytrain.native.loss_weights import Held
from polytrain.native.weights import ModelStorage, WeightEntry
from polytrain.nn import ModuleDict
from polytrain.nn.graph import Capturer
from polytrain.nn.module import Module, Parameter, weight_paths
from polytrain.nn.twins import Built
from polytrain.ops import Tensor
from polytrain.utils.tree import Tree
from polytrain.utils.weight_names import by_first_name


class ModelInterface(ModelStorage):
    """All that the core asks of a model. `interface_of` gives it for a portable one too."""

    is_native = True
    """Whether it is the user's own object, which is trained in place."""
    is_watched = False
    """Whether hooks of the user's run between its steps, and may read or change it."""
    is_detector = False
    """Whether it gives its losses in training, and its detections in evaluation."""
    takes_text = False
    """Whether its framework has tensors of strings."""
    gives_masks = False
    """Whether its outputs were seen to carry masks, which `outputs_for_masks` then gives."""

    @property
    def root(self) -> Any:
        """What the user gave."""
        raise NotImplementedError

    @property
    def is_built(self) -> bool:
        """False while the model makes its weights at its first call."""
        return True

    def build(self, inputs: Tree) -> None:
        """Call a model that is not built once, on NumPy arrays."""

    def take_loss(self, held: list[Held], functions: list[Held], optimizer: object) -> None:
        """List a loss's own weights among the entries. `functions` are the parts of `held` that are called as losses."""
        raise NotImplementedError

    def scope(self, trained: Collection[str]) -> AbstractContextManager[object]:
        """Surrounds a call of the Trainer, after which the model is in the modes that it came in."""
        return nullcontext()

    def preserved(self) -> AbstractContextManager[object]:
        """Whatever a forward pass inside changes in the model is put back."""
        return nullcontext()

    def supplied_arguments(self) -> tuple[str, ...]:
        """The root's arguments that are told whether it is training."""
        return ()

    def collate(self) -> Callable[[list[Tree]], Tree] | None:
        """What makes a batch of samples, for a model that does not take them stacked."""

    def penalty(self) -> Tensor | None:
        """What the last forward pass added to the loss by itself, as Keras's regularisers do. None for nothing."""

    def outputs_for_masks(self, inputs: Tree) -> Tree:
        """A pass that changes nothing. In a graph, all of it is pruned that the masks do not need."""
        raise NotImplementedError


class PortableModel(ModelInterface):
    """A description in `polytrain.nn`, which a strategy builds."""

    is_native = False

    def __init__(self, description: Module) -> None:
        self._description = description

    @property
    def root(self) -> Module:
        return self._description

    def entries(self) -> dict[str, WeightEntry]:
        return {
            name: WeightEntry(weight.shape, weight.trainable, not isinstance(weight, Parameter), aliases)
            for name, (weight, aliases) in by_first_name(weight_paths(self.root)).items()
            if weight.persistent
        }

    def take_loss(self, held: list[Held], functions: list[Held], optimizer: object) -> None:
        loss_weights.refuse_trainable(functions, "a polytrain.nn model")


class NativeModel(Built, ModelInterface):
    """The user's own object, as a strategy runs it. Each adapter derives from this."""

    backend: str
    can_be_captured = False
    """Whether it has `capturer`, `kernels` and `synchronised`, with which another backend translates it."""

    def __init__(self, model: object) -> None:
        super().__init__({"": model})

    def place(self, program: Any, device: Any, /) -> None:
        """Make the weights ready for a strategy of this backend, and fill `tensors`."""
        raise NotImplementedError

    def set_mode(self, training: bool, phase: str | None) -> None:
        self.training, self.phase, self.mode = training, phase, (training, phase)

    def is_random(self) -> bool:
        """It may use the framework's global generators."""
        return True

    def trainable_flags(self) -> list[bool]:
        """Quick to read, and other after the user has frozen or unfrozen anything."""
        return []

    def capturer(self) -> Capturer:
        raise NotImplementedError

    def kernels(self) -> Collection[str]:
        """The names of the convolutions' weights."""
        return ()

    def synchronised(self) -> Collection[str]:
        """The paths of the batch norm layers that take their statistics over all replicas."""
        return ()

    def runs_on(self, backend: str) -> bool:
        """As it is, or by translation."""
        return backend == self.backend or (self.can_be_captured and backends.adapters()[backend].INTERPRETS)

    def require_backend(self, backend: str) -> None:
        if not self.runs_on(backend):
            raise PolytrainError(
                f"The model {type(self.root).__name__} runs on the backend {self.backend!r}, not {backend!r}. Leave "
                f"backend out, or {self.way_to(backend)}."
            )

    def way_to(self, backend: str) -> str:
        return "write it in polytrain.nn, which runs on both"


def require_type(found: Iterable[str], wanted: np.dtype) -> None:
    """`found` names the types of a native model's weights."""
    if odd := {name for name in found if "float" in name} - {wanted.name}:
        raise PolytrainError(
            f"The model has {odd.pop()} weights, and this precision keeps them in {wanted.name}. Make those that "
            f'you train {wanted.name}. precision="bf16" and "fp16" take float32 weights, and "fp64" takes float64.'
        )


def adopt(model: object) -> Module | NativeModel:
    """A dict of models becomes one that has them as attributes, and predicts with the first."""
    if isinstance(model, Mapping) and model:
        kinds = [adopt(part) for part in model.values()]
        if all(isinstance(kind, Module) for kind in kinds):
            return _Several(model)
        if len(set(map(type, kinds))) > 1:
            raise PolytrainError("The dict mixes kinds of model. Write all of them for one framework.")
    elif isinstance(model, Module):
        return model
    adopted: NativeModel | None = backends.ask(lambda backend: backend.adopt_model(model))
    if adopted is None:
        raise PolytrainError(
            f"The model is a {type_name(model)}. Give a polytrain.nn.Module, a torch.nn.Module, a tf.Module, or a Keras "
            "model with KERAS_BACKEND set to torch or tensorflow."
        )
    return adopted


class _Several(ModuleDict):
    def forward(self, x: Tree) -> Tree:
        return self.values()[0](x)


def interface_of(model: Module | ModelInterface) -> ModelInterface:
    return model if isinstance(model, ModelInterface) else PortableModel(model)


def type_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__name__}"
