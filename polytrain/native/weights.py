"""What the core asks about the weights of any model, and about their loading."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from polytrain.errors import listing
from polytrain.ops import Tensor
from polytrain.optim.layouts import WeightLayout
from polytrain.utils.tree import Tree
from polytrain.utils.weight_names import of_model

Arrays = dict[str, np.ndarray]
ExtraState = Mapping[str, Tree]
"""What a checkpoint holds of a model beside its weights, in a form that only the model's adapter knows."""
Rename = Callable[[str], str]


class WeightEntry(NamedTuple):
    """A weight that checkpoints hold."""

    shape: tuple[int, ...]
    trainable: bool
    is_buffer: bool
    aliases: tuple[str, ...] = ()
    """The other names of a shared tensor."""


@dataclass(frozen=True)
class LoadReport:
    loaded: list[str]
    missing: list[str]
    """In the model, and not in the source."""
    unexpected: list[str]
    """In the source, and not in the model."""
    mismatched: dict[str, tuple[tuple[int, ...], tuple[int, ...]]]
    """The source's shape and the model's."""

    def __str__(self) -> str:
        shapes = [f"{name} ({found} for {wanted})" for name, (found, wanted) in self.mismatched.items()]
        problems = {"missing": self.missing, "unexpected": self.unexpected, "of another shape": shapes}
        parts = [f"{len(names)} {kind}: {listing(names)}" for kind, names in problems.items() if names]
        return "; ".join([f"{len(self.loaded)} loaded", *parts])


ReportCheck = Callable[[LoadReport], None]


class PeftAdapter(Protocol):
    """A model's active PEFT adapter."""

    names: Mapping[str, str | None]
    """By its name in a saved adapter, the model's name of each weight. None for a value that is computed."""

    def difference(self, config: Mapping[str, object], names: Collection[str]) -> str | None:
        """Why a saved adapter with this configuration and these weights would mean something else in the model."""


class ModelWeights:
    """Which weights a model has, and which of them may be trained."""

    def entries(self) -> dict[str, WeightEntry]:
        raise NotImplementedError

    def parameter_names(self) -> list[str]:
        """The entries that an optimizer may be meant for, frozen or not."""
        return [name for name, entry in self.entries().items() if not entry.is_buffer]

    def buffer_names(self) -> list[str]:
        """The entries that a forward pass may change, unlike a frozen parameter."""
        return [name for name, entry in self.entries().items() if entry.is_buffer]

    def identities(self) -> dict[str, int]:
        """By name, a number that changes when the user puts another parameter there."""
        return {}

    def held_by(self, optimizer: object) -> Collection[str] | None:
        """The names of the weights that a native optimizer was made for. None where it takes any."""

    def constraints(self) -> dict[str, Callable[[Tensor], Tensor]]:
        """By a weight's name, what is applied to it after each update."""
        return {}

    def layouts(self) -> dict[str, WeightLayout]:
        """For the weights that are not stored as torch stores them."""
        return {}


class ModelStorage(ModelWeights):
    """How a model's weights are saved and loaded. By default they are copied by name."""

    shares_extra_state = False
    """Whether all processes start from the chief's extra state, as each may have adapted a layer to its own data."""

    def saved_weights(self, read: Callable[[list[str]], Arrays]) -> Arrays:
        """As the model itself saves them. `read` gives entries by their names."""
        return read(list(of_model(self.entries())))

    def extra_state(self) -> dict[str, Tree]:
        return {}

    def set_extra_state(self, saved: ExtraState) -> bool:
        """After the weights are set. Tells whether the model has then loaded them again, in its own way."""
        return False

    def state_to_load(
        self, saved: ExtraState | None, others: Mapping[str, object], rename: Rename
    ) -> ExtraState:
        """What belongs with weights that are loaded under other names.

        That is part of a run's `saved` extra state, or for any other source, its values that are no arrays.
        """
        return {}

    def loads_itself(self, names: Collection[str], saved: ExtraState) -> bool:
        """Whether weights of these names, with this extra state, must go through `load`."""
        return False

    def load(
        self, values: Arrays, saved: ExtraState, check: ReportCheck, set_already: Collection[str] = ()
    ) -> LoadReport:
        """In the model's own way, with the weights that are `set_already`. If `check` raises, nothing has changed."""
        raise NotImplementedError

    def current_weights(self) -> Arrays:
        """What `load` has left in the user's object."""
        raise NotImplementedError

    def adapter(self) -> PeftAdapter | None: ...

    def has_adapters(self) -> bool:
        """Whether PEFT has been applied to the model, or to a part of it."""
        return False


def plain_values(state: Mapping[str, Tree], convert: Callable[[Tree], Tree]) -> dict[str, Tree]:
    """A state dict with each of its leaves converted."""

    def plain(value: Tree) -> Tree:
        if isinstance(value, Mapping):
            return {key: plain(part) for key, part in value.items()}
        return type(value)(map(plain, value)) if type(value) in (list, tuple) else convert(value)

    return {str(key): plain(value) for key, value in state.items()}


def moved_paths(by_path: Mapping[str, object], rename: Rename) -> dict[str, object]:
    """For the paths of layers, where `rename` takes the names of weights."""
    return {rename(f"{path}.".lstrip("."))[:-1]: value for path, value in by_path.items()}
