"""Runs a Keras model's forward pass, and keeps what that leaves for the loss and the metrics."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import NamedTuple

import keras
import numpy as np
from keras.src.backend.common import global_state

from polytrain import backends
from polytrain.errors import warn
from polytrain.native.models import require_type
from polytrain.ops import Tensor
from polytrain.utils import tree
from polytrain.utils.shared_scope import SharedScope
from polytrain.utils.tree import Tree
from polytrain_keras import mask_of, with_mask_of
from polytrain_keras.weights import KerasWeights

MetricUpdates = dict[str, list[tuple[tuple[Tensor, ...], dict[str, Tensor]]]]
"""By the name of a metric that the model holds, the arguments of each call of its `update_state`."""

_updates: ContextVar[MetricUpdates] = ContextVar("updates")


class PassRecord(NamedTuple):
    """What a forward pass leaves for the loss and the metrics."""

    inputs: Tree
    outputs: Tree
    losses: list[Tensor]
    """Those of `add_loss` and of the regularisers."""
    updates: MetricUpdates


def set_global_seeds(generator: keras.random.SeedGenerator | None) -> keras.random.SeedGenerator | None:
    """Replaces the generator that `keras.random` uses by default, and returns it. For None, Keras makes a new one."""
    before = global_state.get_global_attribute("global_seed_generator")
    global_state.set_global_attribute("global_seed_generator", generator)
    return before


@contextmanager
def global_seeds(generator: keras.random.SeedGenerator) -> Iterator[None]:
    before = set_global_seeds(generator)
    try:
        yield
    finally:
        set_global_seeds(before)


class KerasModel(KerasWeights):
    records_metrics = False
    """Whether the metrics that layers update are logged. Their updates are then noted, and not made."""

    def __init__(self, model: keras.Layer | Mapping[str, keras.Layer]) -> None:
        super().__init__(_joined(model) if isinstance(model, Mapping) else model)
        self.last_pass = PassRecord(None, None, [], {})
        self._held_metrics: dict[str, keras.Metric] | None = None
        self._recorders = SharedScope()

    @property
    def is_built(self) -> bool:
        return self.root.built

    def build(self, inputs: Tree) -> None:
        # A symbolic call makes the variables and changes none. Not every model takes one.
        with suppress(Exception):
            specs = tree.map_leaves(lambda array: keras.KerasTensor(array.shape, array.dtype.name), inputs)
            self.root(self._as_declared(specs), training=False)
        with self.preserved():
            self.root(self._as_declared(inputs), training=False)

    def forward(self, inputs: Tree) -> Tree:
        """The outputs in the type of the weights, with their masks."""
        with self.recording({}) as updates:
            outputs = self.root(inputs := self._as_declared(inputs), training=self.training)
        self.last_pass = PassRecord(inputs, outputs, list(self.root.losses), updates)
        self.gives_masks |= any(mask_of(leaf) is not None for leaf in tree.leaves(outputs))
        return tree.map_leaves(self._widened, outputs)

    def run(self, function: Callable[[], Tree], needs_loss: bool) -> Tree:
        """Keras tells the mode to the layers that are called inside another, so the function runs inside one."""
        results = []
        outer = type("Mode", (keras.Layer,), {"call": lambda self, training: results.append(function())})()
        outer.built = True
        self.root._clear_losses()
        outer(training=self.training)
        self.last_pass = PassRecord(None, None, list(self.root.losses), {})
        return results[-1]

    def _widened(self, output: Tensor) -> Tensor:
        is_half = "float16" in str(getattr(output, "dtype", ""))
        return with_mask_of(output, keras.ops.cast(output, self._float_type)) if is_half else output

    def outputs_for_masks(self, inputs: Tree) -> Tree:
        with keras.StatelessScope():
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

    def penalty(self) -> Tensor | None:
        penalties = [keras.ops.sum(keras.ops.cast(loss, self._float_type)) for loss in self.last_pass.losses]
        return sum(penalties[1:], penalties[0]) if penalties else None

    def compute_loss(self, outputs: Tree, targets: Tree, sample_weight: Tree) -> Tensor:
        """The model's own method, for the last forward pass."""
        root, (inputs, _, losses, updates) = self.root, self.last_pass
        if root._compile_loss is not None and not root._compile_loss.built:
            # It is about to make the metrics of its outputs.
            self._held_metrics = None
            with keras.StatelessScope():
                root._compute_loss(inputs, targets, outputs, sample_weight, training=False)
        root._losses_override.extend(losses)
        try:
            with self.recording(updates):
                value = root._compute_loss(inputs, targets, outputs, sample_weight, training=self.training)
        finally:
            del root._losses_override[:]
        return keras.ops.cast(value, self._float_type)

    def held_metrics(self) -> dict[str, keras.Metric]:
        """Those that the model's layers and methods update, by name."""
        if self._held_metrics is None:
            root, self._held_metrics = self.root, {}
            for metric in root.metrics:
                if metric is root._loss_tracker or metric is root._compile_metrics:
                    continue
                if type(metric).update_state.__module__.startswith("keras."):
                    self._held_metrics[metric.name] = metric
                else:
                    warn(
                        f"The model's metric {metric.name} has an update_state of its own, and is not logged. Use a Mean."
                    )
        return self._held_metrics

    @contextmanager
    def recording(self, updates: MetricUpdates) -> Iterator[MetricUpdates]:
        token = _updates.set(updates)
        try:
            with self._recorders.entered(_noting_updates(self.held_metrics() if self.records_metrics else {})):
                yield updates
        finally:
            _updates.reset(token)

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
def _noting_updates(metrics: Mapping[str, keras.Metric]) -> Iterator[None]:
    def note(name: str, /, *arguments: Tensor, **keywords: Tensor) -> None:
        _updates.get().setdefault(name, []).append((arguments, keywords))

    for name, metric in metrics.items():
        vars(metric)["update_state"] = partial(note, name)
    try:
        yield
    finally:
        for metric in metrics.values():
            del vars(metric)["update_state"]


def _joined(models: Mapping[str, keras.Layer]) -> keras.Model:
    first = next(iter(models))
    joined = type("Models", (keras.Model,), {"call": lambda self, x: getattr(self, first)(x)})()
    for name, model in models.items():
        setattr(joined, name, model)
    joined.built = True
    return joined
