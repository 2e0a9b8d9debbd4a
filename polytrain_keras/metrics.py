"""Keras's metrics. Their variables are never changed: polytrain keeps the state, and runs them in a stateless scope."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypedDict

import keras
import numpy as np

from polytrain import ops
from polytrain.errors import PolytrainError
from polytrain.metrics.base import AttachedMetrics, WrappedMetric
from polytrain.ops import Tensor
from polytrain.utils import tree
from polytrain.utils.tree import Tree
from polytrain_keras import mask_of
from polytrain_keras.models import KerasModel

Values = list[np.ndarray] | None
"""Those of a metric's variables. None before the first batch."""


class KerasMetric(WrappedMetric):
    """Nearly all of Keras's metrics add each batch to their variables, and so the sums of any split can be merged.

    The first batch shows whether this one does. Any other is updated on the host, batch after batch.
    """

    needs_example = True

    def __init__(self, metric: keras.Metric) -> None:
        self.metric, self.name = metric, metric.name
        self._adds: bool | None = None
        if (direction := getattr(metric, "_direction", None)) in ("up", "down"):
            self.higher_is_better = direction == "up"

    def reduce(self, outputs: Tree, targets: Tree, sample_weight: Tree = None) -> dict[str, Tree]:
        leaves = tree.leaves(outputs)
        if self._adds and keras.ops.is_tensor(leaves[0]):
            update = partial(self._update_state, outputs, targets, sample_weight)
            return {"added": _added_by(self.metric, update, leaves[0])}
        return {"batch": (outputs, targets, sample_weight), "masks": list(map(mask_of, leaves))}

    def _update_state(self, outputs: Tree, targets: Tree, sample_weight: Tree) -> None:
        keywords = {} if sample_weight is None else {"sample_weight": sample_weight}
        self.metric.update_state(targets, outputs, **keywords)

    def empty(self) -> Values:
        return None

    def update(self, state: Values, reduced: Mapping[str, Tree]) -> Values:
        if "added" in reduced:
            return _summed(state, reduced["added"])
        batch = tree.map_leaves(keras.ops.convert_to_tensor, reduced["batch"])
        for leaf, mask in zip(tree.leaves(batch[0]), reduced["masks"], strict=True):
            if mask is not None:
                leaf._keras_mask = keras.ops.convert_to_tensor(mask)
        update = partial(self._update_state, *batch)
        if self._adds is None:
            self._adds = self._only_adds(update)
        if self._adds:
            return _summed(state, self._after(update, self._start))
        return self._after(update, self._start if state is None else state)

    def _only_adds(self, update: Callable[[], None]) -> bool:
        # Some metrics make their variables at the first batch.
        with keras.StatelessScope():
            update()
        for part in getattr(self.metric, "metrics", [self.metric]):
            if not part.variables:
                raise PolytrainError(
                    f"The metric {part.name} has no variables, so polytrain cannot tell its state. Keep that in "
                    "variables from add_variable."
                )
        self._start = start = _on_host(self.metric.stateless_reset_state())
        if any(value.any() or value.dtype.kind not in "if" for value in start):
            return False
        added = self._after(update, start)
        return all(
            np.allclose(found, value + shift, rtol=1e-4, atol=1e-4, equal_nan=True)
            for shift in (-3, 3)
            for found, value in zip(self._after(update, [zero + shift for zero in start]), added, strict=True)
        )

    def _after(self, update: Callable[[], None], state: Sequence[np.ndarray]) -> list[np.ndarray]:
        return _on_host(_updated(self.metric, update, state))

    def merge(self, a: Values, b: Values) -> Values:
        return a if b is None else b if a is None else _summed(a, b)

    def pack(self, state: Values) -> Values:
        if self._adds is False:
            raise PolytrainError(
                f"The metric {self.name} does not only add to its variables, so the states of several processes cannot "
                "be merged. Write it as a polytrain metric, with a merge of its own."
            )
        return state

    def compute(self, state: Values) -> Tree:
        return {} if state is None else _result_of(self.metric, state)


class _States(TypedDict):
    """Checkpoints hold these keys."""

    own: dict[str, Values]
    """By name, those of the metrics that layers update."""
    compiled: Values


class CompiledMetrics(AttachedMetrics):
    """All that Keras's `fit` logs beside the loss: the metrics of `compile`, and those that layers update."""

    needs_example = True

    def __init__(self, model: KerasModel) -> None:
        self._model, compiled = model, model.root._compile_metrics
        self._compiled = None if compiled is None else KerasMetric(compiled)
        model.records_metrics = True

    def reduce(self, outputs: Tree, targets: Tree, sample_weight: Tree = None) -> dict[str, Tree]:
        added = {}
        for name, calls in self._model.last_pass.updates.items():
            metric = self._model.held_metrics()[name]
            added[name] = _added_by(metric, partial(_replay, metric, calls), tree.leaves(outputs)[0])
        compiled = self._compiled and self._compiled.reduce(outputs, targets, sample_weight)
        return {"own": added, "compiled": compiled}

    def empty(self) -> _States:
        return {"own": {}, "compiled": None}

    def update(self, state: _States, reduced: Mapping[str, Tree]) -> _States:
        compiled = self._compiled.update(state["compiled"], reduced["compiled"]) if self._compiled else None
        return {"own": _joined(state["own"], reduced["own"]), "compiled": compiled}

    def merge(self, a: _States, b: _States) -> _States:
        compiled = self._compiled.merge(a["compiled"], b["compiled"]) if self._compiled else None
        return {"own": _joined(a["own"], b["own"]), "compiled": compiled}

    def fits(self, saved: _States) -> bool:
        variables = self._compiled.metric.variables if self._compiled else []
        shapes = [tuple(variable.shape) for variable in variables]
        is_same = [value.shape for value in saved["compiled"] or ()] == shapes
        return is_same and saved["own"].keys() <= self._model.held_metrics().keys()

    def pack(self, state: _States) -> _States:
        if self._compiled:
            self._compiled.pack(state["compiled"])
        return state

    def compute(self, state: _States) -> dict[str, Tree]:
        values = self._compiled.compute(state["compiled"]) if self._compiled else {}
        for name, totals in state["own"].items():
            result = _result_of(self._model.held_metrics()[name], totals or [])
            is_named = isinstance(result, dict) and 0 not in result
            values |= result if is_named else {name: result}
        return values


def _updated(metric: keras.Metric, update: Callable[[], None], state: Sequence[Tensor]) -> list[Tensor]:
    with keras.StatelessScope(list(zip(metric.variables, state, strict=True))) as scope:
        update()
    return list(map(scope.get_current_value, metric.variables))


def _added_by(metric: keras.Metric, update: Callable[[], None], like: Tensor) -> list[Tensor]:
    """What `update` would add to each of the metric's variables, on the device of `like`."""
    zeros = [ops.asarray(np.zeros(held.shape), like=like, dtype=held.dtype) for held in metric.variables]
    return _updated(metric, update, zeros)


def _on_host(values: Sequence[Tensor]) -> list[np.ndarray]:
    return [np.array(keras.ops.convert_to_numpy(value)) for value in values]


def _summed(state: Values, added: Sequence[np.ndarray]) -> list[np.ndarray]:
    wide = [np.asarray(value, np.float64 if value.dtype.kind == "f" else np.int64) for value in added]
    return wide if state is None else [np.asarray(a + b) for a, b in zip(state, wide, strict=True)]


def _joined(a: dict[str, Values], b: Mapping[str, Tree]) -> dict[str, Values]:
    return a | {name: _summed(a.get(name), added) for name, added in b.items()}


def _result_of(metric: keras.Metric, state: Sequence[np.ndarray]) -> Tree:
    """A number, or a dict. A score for each class comes as a dict by index."""

    def plain(value: Tree) -> Tree:
        if isinstance(value, Mapping):
            return {key: plain(part) for key, part in value.items()}
        array = np.asarray(keras.ops.convert_to_numpy(value), np.float64)
        return array.item() if array.size == 1 else dict(enumerate(array.ravel().tolist()))

    pairs = zip(metric.variables, state, strict=True)
    # Some results are the variables themselves, which are read inside the scope.
    with keras.StatelessScope([(variable, value.astype(variable.dtype)) for variable, value in pairs]):
        return plain(metric.result())


def _replay(metric: keras.Metric, calls: Sequence[tuple[Tree, Tree]]) -> None:
    for arguments, keywords in calls:
        metric.update_state(*arguments, **keywords)
