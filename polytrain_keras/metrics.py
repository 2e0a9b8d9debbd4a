"""Keras's metrics. Their variables are never changed, as polytrain keeps the state and lends it to them."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from polytrain import ops
from polytrain.errors import PolytrainError
from polytrain.utils import tree
from polytrain.utils.tree import Tree
from polytrain_keras import models as keras

State = list[np.ndarray] | None
"""The values of a metric's variables. None before the first batch."""


def adopt(metric: Any) -> "KerasMetric | None":
    return KerasMetric(metric) if keras.is_a(metric, "Metric") else None


class KerasMetric:
    """Nearly all of Keras's metrics add each batch to their variables, and so the sums of any split can be merged.

    The first batch shows whether this one does. Any other is updated on the host, batch after batch.
    """

    _needs_example = True

    def __init__(self, metric: Any) -> None:
        self.metric, self.name, self._keras = metric, metric.name, sys.modules["keras"]
        self._adds: bool | None = None
        if (direction := getattr(metric, "_direction", None)) in ("up", "down"):
            self.higher_is_better = direction == "up"

    def reduce(self, outputs: Tree, targets: Tree, sample_weight: Tree = None) -> dict[str, Any]:
        first = tree.leaves(outputs)[0]
        if self._adds and self._keras.ops.is_tensor(first):
            update = partial(self._update_state, outputs, targets, sample_weight)
            return {"added": added_by(self.metric, update, first)}
        masks = [keras.mask_of(leaf) for leaf in tree.leaves(outputs)]
        return {"batch": (outputs, targets, sample_weight), "masks": masks}

    def _update_state(self, outputs: Tree, targets: Tree, sample_weight: Tree) -> None:
        weighing = {} if sample_weight is None else {"sample_weight": sample_weight}
        self.metric.update_state(targets, outputs, **weighing)

    def empty(self) -> State:
        return None

    def update(self, state: State, reduced: Mapping[str, Any]) -> State:
        if "added" in reduced:
            return summed(state, reduced["added"])
        batch = tree.map_leaves(self._keras.ops.convert_to_tensor, reduced["batch"])
        for leaf, mask in zip(tree.leaves(batch[0]), reduced["masks"], strict=True):
            if mask is not None:
                leaf._keras_mask = self._keras.ops.convert_to_tensor(mask)
        update = partial(self._update_state, *batch)
        if self._adds is None:
            self._adds = self._study(update)
        if self._adds:
            return summed(state, self._after(update, self._start))
        return self._after(update, self._start if state is None else state)

    def _study(self, update: Callable[[], None]) -> bool:
        # Some metrics make their variables at the first batch.
        with self._keras.StatelessScope():
            update()
        for own in getattr(self.metric, "metrics", [self.metric]):
            if not own.variables:
                raise PolytrainError(
                    f"The metric {own.name} has no variables, so polytrain cannot tell its state. Keep that in "
                    "variables from add_variable."
                )
        self._start = self._on_host(self.metric.stateless_reset_state())
        if any(own.any() or own.dtype.kind not in "if" for own in self._start):
            return False
        added = self._after(update, self._start)
        return all(
            np.allclose(found, own + shift, rtol=1e-4, atol=1e-4, equal_nan=True)
            for shift in (-3, 3)
            for found, own in zip(self._after(update, [own + shift for own in self._start]), added, strict=True)
        )

    def _after(self, update: Callable[[], None], state: Sequence[Any]) -> list[np.ndarray]:
        return self._on_host(_updated(self.metric, update, state))

    def _on_host(self, values: Sequence[Any]) -> list[np.ndarray]:
        return [np.array(self._keras.ops.convert_to_numpy(own)) for own in values]

    def merge(self, a: State, b: State) -> State:
        return a if b is None else b if a is None else summed(a, b)

    def _packed(self, state: State) -> State:
        if self._adds is False:
            raise PolytrainError(
                f"The metric {self.name} does not only add to its variables, so the states of several processes cannot "
                "be merged. Write it as a polytrain metric, with a merge of its own."
            )
        return state

    def compute(self, state: State) -> Any:
        return {} if state is None else result_of(self.metric, state)


def _updated(metric: Any, update: Callable[[], None], state: Sequence[Any]) -> list[Any]:
    with sys.modules["keras"].StatelessScope(list(zip(metric.variables, state, strict=True))) as scope:
        update()
    return [scope.get_current_value(own) for own in metric.variables]


def added_by(metric: Any, update: Callable[[], None], like: Any) -> list[Any]:
    """What `update` would add to each of the metric's variables, on the device of `like`."""
    zeros = [ops.asarray(np.zeros(own.shape), like=like, dtype=own.dtype) for own in metric.variables]
    return _updated(metric, update, zeros)


def summed(state: State, added: Sequence[np.ndarray]) -> list[np.ndarray]:
    wide = [np.asarray(own, np.float64 if own.dtype.kind == "f" else np.int64) for own in added]
    return wide if state is None else [np.asarray(a + b) for a, b in zip(state, wide, strict=True)]


def result_of(metric: Any, state: Sequence[np.ndarray]) -> Any:
    """A number, or a dict. A score for each class comes as a dict by index."""
    to_numpy = sys.modules["keras"].ops.convert_to_numpy

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: plain(own) for key, own in value.items()}
        array = np.asarray(to_numpy(value), np.float64)
        return array.item() if array.size == 1 else dict(enumerate(array.ravel().tolist()))

    values = [own.astype(variable.dtype) for own, variable in zip(state, metric.variables, strict=True)]
    # Some results are the variables themselves, which are read inside the scope.
    with sys.modules["keras"].StatelessScope(list(zip(metric.variables, values, strict=True))):
        return plain(metric.result())


class CompiledMetrics:
    """All that Keras's `fit` logs beside the loss: the metrics of `compile`, and those that layers update."""

    _needs_example = True

    def __init__(self, model: keras.KerasModel) -> None:
        self._model, compiled = model, model.root._compile_metrics
        self._compiled = None if compiled is None else KerasMetric(compiled)
        model.records_metrics = True

    def reduce(self, outputs: Tree, targets: Tree, sample_weight: Tree = None) -> dict[str, Any]:
        reduced: dict[str, Any] = {}
        for name, calls in self._model.last_pass.updates.items():
            metric = self._model.own_metrics()[name]
            reduced[name] = added_by(metric, partial(_replay, metric, calls), tree.leaves(outputs)[0])
        return {
            "own": reduced,
            "compiled": self._compiled and self._compiled.reduce(outputs, targets, sample_weight),
        }

    def empty(self) -> dict[str, Any]:
        return {"own": {}, "compiled": None}

    def update(self, state: dict[str, Any], reduced: Mapping[str, Any]) -> dict[str, Any]:
        compiled = self._compiled and self._compiled.update(state["compiled"], reduced["compiled"])
        return {"own": _joined(state["own"], reduced["own"]), "compiled": compiled}

    def merge(self, a: dict[str, Any], b: dict[str, Any]) -> dict[str, Any]:
        compiled = self._compiled and self._compiled.merge(a["compiled"], b["compiled"])
        return {"own": _joined(a["own"], b["own"]), "compiled": compiled}

    def fits(self, saved: dict[str, Any] | None) -> bool:
        """Whether a checkpoint's state is of these metrics, which may have been changed since."""
        if saved is None:
            return False
        variables = self._compiled.metric.variables if self._compiled else []
        is_same = [own.shape for own in saved["compiled"] or ()] == [tuple(own.shape) for own in variables]
        return is_same and saved["own"].keys() <= self._model.own_metrics().keys()

    def _packed(self, state: dict[str, Any]) -> dict[str, Any]:
        return state | {"compiled": self._compiled and self._compiled._packed(state["compiled"])}

    def compute(self, state: dict[str, Any]) -> dict[str, Any]:
        values = self._compiled.compute(state["compiled"]) if self._compiled else {}
        for name, own in state["own"].items():
            result = result_of(self._model.own_metrics()[name], own)
            is_named = isinstance(result, dict) and 0 not in result
            values |= result if is_named else {name: result}
        return values


def _replay(metric: Any, calls: Sequence[tuple[Any, Any]]) -> None:
    for arguments, keywords in calls:
        metric.update_state(*arguments, **keywords)


def _joined(a: dict[str, State], b: Mapping[str, Any]) -> dict[str, State]:
    return a | {name: summed(a.get(name), own) for name, own in b.items()}
