"""A Keras model's variables by name, and what a checkpoint holds beside them."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain

import keras
import numpy as np

from polytrain.errors import PolytrainError
from polytrain.native import loss_weights
from polytrain.native.loss_weights import Held
from polytrain.native.models import NativeModel
from polytrain.native.weights import ExtraState, Rename, WeightEntry, moved_paths
from polytrain.ops import Tensor
from polytrain.optim.layouts import WeightLayout
from polytrain.utils.tree import Tree
from polytrain.utils.weight_names import LOSS_PREFIX, by_first_name
from polytrain_keras import layouts, refuse_untrained, state

_LAYERS = "layers"
_RECURRENT_STATE = "state "
"""Starts the keys of what a stateful layer carries to its next batch, which only a resume needs."""


class KerasWeights(NativeModel):
    shares_extra_state = True
    revision = 0
    """Counts the loads after which layers have derived new constants, and so outdated any graph."""

    def __init__(self, model: keras.Layer) -> None:
        super().__init__(model)
        self._roots: dict[str, keras.Layer] = {"": model}
        """The model and the losses that are layers, by what starts the names of their weights."""

    def take_loss(self, held: list[Held], functions: list[Held], optimizer: object) -> None:
        """A loss that is a layer is trained. The variables that any other holds are not, as under Keras's `fit`."""
        layers = loss_weights.take_modules(functions, keras.Layer, "a Keras model")
        for layer in layers.values():
            if not layer.built and not getattr(layer.build, "_is_default", False):
                raise PolytrainError(
                    f"The loss {type(layer).__name__} has not made its weights yet. Call it once, or call its build."
                )
        self._roots = {"": self.root} | layers
        variables = self.variables()
        of_loss = (name for name in variables if name.startswith(LOSS_PREFIX))
        loss_weights.refuse_network([name for name in of_loss if variables[name].trainable])
        refuse_untrained(held, variables.values(), "a Layer")

    def _named(self) -> dict[str, tuple[keras.Variable, tuple[str, ...]]]:
        parts = chain.from_iterable(_walk(prefix, root) for prefix, root in self._roots.items())
        return by_first_name((name, part) for name, part in parts if not isinstance(part, keras.Layer))

    def variables(self) -> dict[str, keras.Variable]:
        return {name: variable for name, (variable, _) in self._named().items()}

    def entries(self) -> dict[str, WeightEntry]:
        trained = {id(variable) for root in self._roots.values() for variable in root.trainable_variables}
        return {
            name: WeightEntry(tuple(weight.shape), id(weight) in trained, id(weight) not in trained, aliases)
            for name, (weight, aliases) in self._named().items()
        }

    def parameter_names(self) -> list[str]:
        """Keras does not tell a frozen weight from a buffer."""
        return list(self.variables())

    def changing_buffers(self) -> list[str]:
        changing = set(map(id, self.state_variables()))
        return [name for name, variable in self.variables().items() if id(variable) in changing]

    buffer_names = changing_buffers

    def running_statistics(self) -> list[str]:
        return [name for name in self.tensors if name.endswith(("moving_mean", "moving_variance"))]

    def layouts(self) -> dict[str, WeightLayout]:
        return layouts.of(self.root, self.variables())

    def identities(self) -> dict[str, int]:
        # A frozen layer may run otherwise, whether or not it has weights to train.
        layers = enumerate(self.root._flatten_layers())
        frozen = {f"{number}/frozen": 0 for number, layer in layers if not layer.trainable}
        return {name: id(variable._value) for name, variable in self.variables().items()} | frozen

    def constraints(self) -> dict[str, Callable[[Tensor], Tensor]]:
        variables = self.variables().items()
        return {name: variable.constraint for name, variable in variables if variable.constraint is not None}

    def state_variables(self) -> list[keras.Variable]:
        """Those that a forward pass is meant to change, which a frozen weight is not."""
        listed = [
            variable for layer in self.root._flatten_layers() for variable in layer._non_trainable_variables
        ]
        return listed + self.recurrent_states()

    def recurrent_states(self) -> list[keras.Variable]:
        """What stateful layers carry from batch to batch. Keras lists these variables nowhere."""
        layers = [layer for layer in self.root._flatten_layers() if getattr(layer, "stateful", False)]
        found = keras.tree.flatten([getattr(layer, "states", None) for layer in layers])
        return [variable for variable in found if isinstance(variable, keras.Variable)]

    def seed_states(self) -> list[keras.Variable]:
        return [source.state for layer in self.root._flatten_layers() for source in layer._seed_generators]

    @contextmanager
    def preserved(self) -> Iterator[None]:
        saved = [
            (variable, np.array(variable.numpy())) for variable in self.state_variables() + self.seed_states()
        ]
        try:
            yield
        finally:
            for variable, value in saved:
                variable.assign(value)

    def extra_state(self) -> dict[str, Tree]:
        recurrent = enumerate(self.recurrent_states())
        saved = {f"{_RECURRENT_STATE}{number}": np.array(variable.numpy()) for number, variable in recurrent}
        return {**saved, _LAYERS: state.read(self._layers_by_path())}

    def set_extra_state(self, saved: ExtraState) -> bool:
        for number, variable in enumerate(self.recurrent_states()):
            if (key := f"{_RECURRENT_STATE}{number}") in saved:
                variable.assign(saved[key])
        if has_acted := state.write(self._layers_by_path(), saved.get(_LAYERS, {})):
            self.revision += 1
            self._drop_graphs()
        return has_acted

    def state_to_load(
        self, saved: ExtraState | None, others: Mapping[str, object], rename: Rename
    ) -> ExtraState:
        return {_LAYERS: moved_paths((saved or {}).get(_LAYERS, {}), rename)}

    def _drop_graphs(self) -> None:
        """Those of Keras's own `fit` and `predict`, which would go on reading what was replaced."""
        for model in (layer for layer in self.root._flatten_layers() if isinstance(layer, keras.Model)):
            model.train_function = model.test_function = model.predict_function = None

    def _layers_by_path(self) -> dict[str, keras.Layer]:
        found = by_first_name(part for part in _walk("", self.root) if isinstance(part[1], keras.Layer))
        return {"": self.root} | {path: layer for path, (layer, _) in found.items()}


def _walk(prefix: str, layer: keras.Layer) -> Iterator[tuple[str, keras.Layer | keras.Variable]]:
    """Keras numbers its automatic names through the process, so they are counted afresh."""
    held = vars(layer) | getattr(layer, "_modules", {})
    attributes = {id(value): key for key, value in held.items() if not key.startswith("_")}
    seen: Counter[str] = Counter()

    def name_of(part: keras.Layer | keras.Variable) -> str:
        stem = re.sub(r"_\d+$", "", part.name)
        is_automatic = stem.replace("_", "") == type(part).__name__.lower().replace("_", "")
        name = attributes.get(id(part)) or (stem if is_automatic else part.name)
        seen[name] += 1
        return prefix + (name if seen[name] == 1 else f"{name}_{seen[name] - 1}")

    for variable in (*layer._trainable_variables, *layer._non_trainable_variables):
        yield name_of(variable), variable
    for child in layer._flatten_layers(include_self=False, recursive=False):
        yield (path := name_of(child)), child
        yield from _walk(f"{path}.", child)
