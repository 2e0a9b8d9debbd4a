"""What both adapters need of Keras. Importing it would load a framework, so this uses the one that the user loaded."""

import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from polytrain import backends
from polytrain.errors import PolytrainError, warn
from polytrain.native import loss_weights
from polytrain.native.loss_weights import Held
from polytrain.native.models import NativeModel, require_type
from polytrain.native.weights import ExtraState, Rename, WeightEntry, moved_paths
from polytrain.ops import Tensor
from polytrain.optim.layouts import WeightLayout
from polytrain.utils import tree
from polytrain.utils.shared_scope import SharedScope
from polytrain.utils.tree import Tree
from polytrain.utils.weight_names import LOSS_PREFIX, by_first_name
from polytrain_keras import NO_PRECISE_NORM as NO_PRECISE_NORM  # MOVED
from polytrain_keras import is_a, layouts, mask_of, refuse_untrained, with_mask_of
from polytrain_keras import state as keras_state

_LAYERS = "layers"
_RECURRENT_STATE = "state "
"""Starts the keys of what a stateful layer carries to its next batch, which only a resume needs."""

_updates: ContextVar[dict[str, list[Any]]] = ContextVar("updates")


class ForwardPass(NamedTuple):
    """What a forward pass leaves for the loss and the metrics."""

    inputs: Tree
    outputs: Tree
    losses: list[Tensor]
    """Those of `add_loss` and of the regularisers."""
    updates: dict[str, list[tuple[Any, Any]]]
    """By the name of one of the model's own metrics, the arguments of each call of its `update_state`."""


def set_global_seeds(generator: Any) -> Any:
    """Replaces the generator that `keras.random` uses by default, and returns it. For None, Keras makes a new one."""
    state, key = sys.modules["keras.src.backend.common.global_state"], "global_seed_generator"
    before = state.get_global_attribute(key)
    state.set_global_attribute(key, generator)
    return before


@contextmanager
def global_seeds(generator: Any) -> Iterator[None]:
    before = set_global_seeds(generator)
    try:
        yield
    finally:
        set_global_seeds(before)


class KerasModel(NativeModel):
    shares_extra_state = True
    records_metrics = False
    """Whether the metrics that layers update are logged. Their updates are then noted, and not made."""
    revision = 0
    """Counts the loads after which layers have derived new constants, and so outdated any graph."""

    def __init__(self, model: Any) -> None:
        self.keras = sys.modules["keras"]
        super().__init__(self._joined(model) if isinstance(model, Mapping) else model)
        self.last_pass = ForwardPass(None, None, [], {})
        self._own_metrics: dict[str, Any] | None = None
        self._losses: dict[str, Any] = {}
        self._recorders = SharedScope()

    def _joined(self, models: Mapping[str, Any]) -> Any:
        first = next(iter(models))
        joined = type("Models", (self.keras.Model,), {"call": lambda model, x: getattr(model, first)(x)})()
        for name, model in models.items():
            setattr(joined, name, model)
        joined.built = True
        return joined

    @property
    def is_built(self) -> bool:
        return self.root.built

    def build(self, inputs: Tree) -> None:
        # A symbolic call makes the variables and changes none. Not every model takes one.
        with suppress(Exception):
            specs = tree.map_leaves(lambda array: self.keras.KerasTensor(array.shape, array.dtype.name), inputs)
            self.root(self._as_declared(specs), training=False)
        with self.preserved():
            self.root(self._as_declared(inputs), training=False)

    @contextmanager
    def preserved(self) -> Iterator[None]:
        variables = [*self.state_variables(), *self.seed_states()]
        saved = [np.array(variable.numpy()) for variable in variables]
        try:
            yield
        finally:
            for variable, value in zip(variables, saved, strict=True):
                variable.assign(value)

    def take_loss(self, held: list[Held], functions: list[Held], optimizer: Any) -> None:
        """A loss that is a layer is trained. The variables that any other holds are not, as under Keras's `fit`."""
        self._losses = {name: function for name, function, _ in functions if is_a(function, "Layer")}
        loss_weights.refuse_trainable(
            [part for part in functions if part.name not in self._losses], "a Keras model"
        )
        for layer in self._losses.values():
            if not layer.built and not getattr(layer.build, "_is_default", False):
                raise PolytrainError(
                    f"The loss {type(layer).__name__} has not made its weights yet. Call it once, or call its build."
                )
        names = self.variables()
        loss_weights.refuse_network(
            [name for name, variable in names.items() if name.startswith(LOSS_PREFIX) and variable.trainable]
        )
        refuse_untrained(held, names.values(), "a Layer")

    def roots(self) -> list[Any]:
        """The model, and the losses that are layers."""
        return [self.root, *self._losses.values()]

    def _named(self) -> dict[str, tuple[Any, tuple[str, ...]]]:
        losses = (_walk(LOSS_PREFIX + (name and f"{name}."), layer) for name, layer in self._losses.items())
        return by_first_name(
            part for part in chain(_walk("", self.root), *losses) if not is_a(part[1], "Layer")
        )

    def variables(self) -> dict[str, Any]:
        return {name: variable for name, (variable, _) in self._named().items()}

    def entries(self) -> dict[str, WeightEntry]:
        trained = {id(variable) for layer in self.roots() for variable in layer.trainable_variables}
        return {
            name: WeightEntry(
                tuple(variable.shape), id(variable) in trained, id(variable) not in trained, aliases
            )
            for name, (variable, aliases) in self._named().items()
        }

    def parameter_names(self) -> list[str]:
        """Keras does not tell a frozen weight from a buffer."""
        return list(self.variables())

    def buffer_names(self) -> list[str]:
        return self.changing_buffers()

    def layouts(self) -> dict[str, WeightLayout]:
        return layouts.of(self.root, self.variables())

    def identities(self) -> dict[str, int]:
        # A frozen layer may run otherwise, whether or not it has weights to train.
        frozen = {
            f"{number}/frozen": 0
            for number, layer in enumerate(self.root._flatten_layers())
            if not layer.trainable
        }
        return {name: id(variable._value) for name, variable in self.variables().items()} | frozen

    def constraints(self) -> dict[str, Callable[[Any], Any]]:
        return {
            name: variable.constraint
            for name, variable in self.variables().items()
            if variable.constraint is not None
        }

    def state_variables(self) -> list[Any]:
        """Those that a forward pass is meant to change, which a frozen weight is not."""
        listed = [
            variable for layer in self.root._flatten_layers() for variable in layer._non_trainable_variables
        ]
        return listed + self.recurrent_states()

    def recurrent_states(self) -> list[Any]:
        """What stateful layers carry from batch to batch. Keras lists these variables nowhere."""
        layers = [layer for layer in self.root._flatten_layers() if getattr(layer, "stateful", False)]
        found = (self.keras.tree.flatten(getattr(layer, "states", None)) for layer in layers)
        return [state for states in found for state in states if is_a(state, "Variable")]

    def extra_state(self) -> dict[str, Any]:
        states = enumerate(self.recurrent_states())
        saved: dict[str, Any] = {
            f"{_RECURRENT_STATE}{number}": np.array(state.numpy()) for number, state in states
        }
        return saved | {_LAYERS: keras_state.read(self.keras, self._layers_by_path())}

    def set_extra_state(self, saved: Mapping[str, Any]) -> bool:
        for number, state in enumerate(self.recurrent_states()):
            if (key := f"{_RECURRENT_STATE}{number}") in saved:
                state.assign(saved[key])
        layers = self._layers_by_path()
        if not keras_state.write(self.keras, layers, saved.get(_LAYERS, {})):
            return False
        self.revision += 1
        for model in (layer for layer in layers.values() if is_a(layer, "Model")):
            model.train_function = model.test_function = model.predict_function = None
        return True

    def state_to_load(
        self, saved: ExtraState | None, others: Mapping[str, object], rename: Rename
    ) -> ExtraState:
        return {_LAYERS: moved_paths((saved or {}).get(_LAYERS, {}), rename)}

    def _layers_by_path(self) -> dict[str, Any]:
        found = by_first_name(part for part in _walk("", self.root) if is_a(part[1], "Layer"))
        return {"": self.root} | {path: layer for path, (layer, _) in found.items()}

    def running_statistics(self) -> list[str]:
        return [name for name in self.tensors if name.endswith(("moving_mean", "moving_variance"))]

    def changing_buffers(self) -> list[str]:
        state = set(map(id, self.state_variables()))
        return [name for name, variable in self.variables().items() if id(variable) in state]

    def seed_states(self) -> list[Any]:
        return [source.state for layer in self.root._flatten_layers() for source in layer._seed_generators]

    def forward(self, inputs: Tree) -> Tree:
        """The outputs in the type of the weights, with their masks."""
        with self.recording({}) as updates:
            outputs = self.root(inputs := self._as_declared(inputs), training=self.training)
        self.last_pass = ForwardPass(inputs, outputs, list(self.root.losses), updates)
        self.gives_masks |= any(mask_of(leaf) is not None for leaf in tree.leaves(outputs))
        return tree.map_leaves(self._widened, outputs)

    def run(self, function: Callable[[], Tree], needs_loss: bool) -> Tree:
        """Keras tells the mode to the layers that are called inside another, so the function runs inside one."""
        results = []
        outer = type(
            "Mode", (self.keras.Layer,), {"call": lambda layer, training: results.append(function())}
        )()
        outer.built = True
        self.root._clear_losses()
        outer(training=self.training)
        self.last_pass = ForwardPass(None, None, list(self.root.losses), {})
        return results[-1]

    def _widened(self, output: Any) -> Any:
        is_half = "float16" in str(getattr(output, "dtype", ""))
        return with_mask_of(output, self.keras.ops.cast(output, self._float_type)) if is_half else output

    def outputs_for_masks(self, inputs: Tree) -> Tree:
        """A pass that changes nothing. In a graph, all of it is pruned that the masks do not need."""
        with self.keras.StatelessScope():
            return self.root(self._as_declared(inputs), training=False)

    def _as_declared(self, inputs: Tree) -> Tree:
        """Several inputs come as a tuple, and Keras tells a tuple from the list that a model was made with."""
        declared = getattr(self.root, "_inputs_struct", None)
        return list(inputs) if isinstance(inputs, tuple) and not isinstance(declared, tuple) else inputs

    @property
    def adds_losses(self) -> bool:
        """Whether the last pass has added more to the loss than the regularisers of the weights."""
        regularised = [variable for variable in self.root.trainable_weights if variable.regularizer is not None]
        return len(self.last_pass.losses) > len(regularised)

    def penalty(self) -> Any:
        penalties = [
            self.keras.ops.sum(self.keras.ops.cast(loss, self._float_type)) for loss in self.last_pass.losses
        ]
        return sum(penalties[1:], penalties[0]) if penalties else None

    def compute_loss(self, outputs: Tree, targets: Tree, sample_weight: Tree) -> Any:
        """The model's own method, for the last forward pass."""
        root, (inputs, _, losses, updates) = self.root, self.last_pass
        if root._compile_loss is not None and not root._compile_loss.built:
            # It is about to make the metrics of its outputs.
            self._own_metrics = None
            with self.keras.StatelessScope():
                root._compute_loss(inputs, targets, outputs, sample_weight, training=False)
        root._losses_override.extend(losses)
        try:
            with self.recording(updates):
                value = root._compute_loss(inputs, targets, outputs, sample_weight, training=self.training)
        finally:
            del root._losses_override[:]
        return self.keras.ops.cast(value, self._float_type)

    def own_metrics(self) -> dict[str, Any]:
        """Those that the model's layers and methods update, by name."""
        if self._own_metrics is None:
            root, self._own_metrics = self.root, {}
            for metric in root.metrics:
                if metric is root._loss_tracker or metric is root._compile_metrics:
                    continue
                if type(metric).update_state.__module__.startswith("keras."):
                    self._own_metrics[metric.name] = metric
                else:
                    warn(
                        f"The model's metric {metric.name} has an update_state of its own, and is not logged. Use a Mean."
                    )
        return self._own_metrics

    @contextmanager
    def recording(self, updates: dict[str, list[Any]]) -> Iterator[dict[str, list[Any]]]:
        token = _updates.set(updates)
        try:
            with self._recorders.entered(_noting_updates(self.own_metrics() if self.records_metrics else {})):
                yield updates
        finally:
            _updates.reset(token)

    _recording = recording  # UNTIL losses: polytrain_keras/calls.py calls recording

    def way_to(self, backend: str) -> str:
        return f"set KERAS_BACKEND={backends.adapters()[backend].FRAMEWORK} before Keras is imported"

    def require_types(self, wanted: np.dtype) -> None:
        state = set(map(id, self.state_variables()))
        require_type(
            {variable.dtype for variable in self.variables().values() if id(variable) not in state}, wanted
        )
        self._float_type = wanted.name

    @contextmanager
    def mixed(self, half_type: str | None) -> Iterator[None]:
        """Keras's own mixed precision, with the layers left as they were afterwards."""
        layers = self.root._flatten_layers() if half_type else ()
        before = [(layer, layer.dtype_policy) for layer in layers if layer.dtype_policy.name == "float32"]
        try:
            for layer, _ in before:
                layer.dtype_policy = f"mixed_{half_type}"
            yield
        finally:
            for layer, policy in before:
                layer.dtype_policy = policy


@contextmanager
def _noting_updates(metrics: Mapping[str, Any]) -> Iterator[None]:
    def note(name: str, /, *arguments: Any, **keywords: Any) -> None:
        _updates.get().setdefault(name, []).append((arguments, keywords))

    for name, metric in metrics.items():
        vars(metric)["update_state"] = partial(note, name)
    try:
        yield
    finally:
        for metric in metrics.values():
            del vars(metric)["update_state"]


def _walk(prefix: str, layer: Any) -> Iterator[tuple[str, Any]]:
    """Variables and layers. Keras numbers its automatic names through the process, so they are counted afresh."""
    held = vars(layer) | getattr(layer, "_modules", {})
    attributes = {id(value): key for key, value in held.items() if not key.startswith("_")}
    seen: Counter[str] = Counter()

    def name_of(part: Any) -> str:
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
