"""Turns what a torchmetrics metric computes into what a run logs, and finds which way is better."""

from collections.abc import Mapping

import numpy as np
from torchmetrics import MetricCollection, wrappers
from torchmetrics.wrappers.abstract import WrapperMetric

from polytrain.errors import warn
from polytrain.metrics.direction import stated_by
from polytrain.metrics.figures import Curves, Matrix
from polytrain.utils.tree import Tree
from polytrain_torch.arrays import to_host
from polytrain_torch.metrics import states
from polytrain_torch.metrics.states import AnyMetric

_MOST_VALUES = 1000
_MOST_CELLS = 100
_RECALLS = np.linspace(0, 1, 101)


def _members(metric: AnyMetric) -> dict[str, Tree]:
    """The metrics that it holds, by the keys of its result."""
    if isinstance(metric, MetricCollection):
        return dict(metric.items(copy_state=False))
    return dict(metric.items(flatten=False)) if isinstance(metric, wrappers.MultitaskWrapper) else {}


def direction(metric: AnyMetric) -> Tree:
    """A flag, None, or a dict of them by key."""
    if members := _members(metric):
        flags = {key: direction(member) for key, member in members.items()}
        first, *others = flags.values()
        if isinstance(first, bool) and all(other is first for other in others):
            return first
        nested = {key: flags.pop(key) for key in members if isinstance(flags[key], dict)}
        return flags | {f"{key}/{part}": flag for key in nested for part, flag in nested[key].items()}
    if isinstance(metric, WrapperMetric) and metric.higher_is_better is None:
        found = {direction(leaf) for leaf in states.leaves(metric) if leaf is not metric}
        flag = found.pop() if len(found) == 1 else None
        is_sampled = isinstance(metric, wrappers.BootStrapper)
        return {"mean": flag, "quantile": flag, "std": False} if is_sampled else flag
    return metric.higher_is_better if type(metric).__module__.startswith("torchmetrics.") else stated_by(metric)


def loggable(metric: AnyMetric, value: Tree) -> Tree:
    """Numbers and figures, in dicts. What can be neither is left out, with a warning."""
    kind = type(metric).__name__
    if isinstance(value, Mapping):
        members = _members(metric)
        return {key: loggable(members.get(key, metric), part) for key, part in _by_class(value).items()}
    if isinstance(value, (tuple, list)):
        if kind.endswith("PrecisionRecallCurve") and len(value) == 3:
            return _curves(kind, value[0], value[1])
        if kind.endswith("ROC"):
            return _left_out(kind, "a curve", "Use an AUROC for its area.")
        return {str(index): loggable(metric, part) for index, part in enumerate(value)}
    array = np.asarray(to_host(value))
    if array.dtype.kind not in "biuf":
        return _left_out(kind, f"a {type(value).__name__}", "Return numbers from compute.")
    if "ConfusionMatrix" in kind and array.ndim == 2:
        matrix = Matrix(array, list(map(str, range(len(array)))))
        return {"confusion": matrix} | (_numbered(array) if array.size <= _MOST_CELLS else {})
    if array.size > _MOST_VALUES:
        return _left_out(kind, f"an array of shape {array.shape}", "Have it reduce that to fewer numbers.")
    return _numbered(array)


def _numbered(array: np.ndarray) -> Tree:
    return {str(index): _numbered(row) for index, row in enumerate(array)} if array.ndim else float(array)


def _by_class(value: Mapping[str, Tree]) -> Mapping[str, Tree]:
    """MeanAveragePrecision lists the classes that it saw, in the order of its scores for each."""
    if not np.ndim(classes := to_host(value.get("classes"))):
        return value
    return {
        key: dict(zip(classes.tolist(), part, strict=True))
        if key.endswith("_per_class") and part.shape == classes.shape
        else part
        for key, part in value.items()
        if key != "classes"
    }


def _curves(title: str, precision: Tree, recall: Tree) -> Curves:
    """For each recall, the best precision at that recall or a higher one."""
    if not isinstance(precision, list) and precision.ndim == 1:
        precision, recall = [precision], [recall]
    rows = [
        [to_host(curve)[to_host(reached) >= level].max(initial=0) for level in _RECALLS]
        for curve, reached in zip(precision, recall, strict=True)
    ]
    return Curves(np.array(rows), list(map(str, range(len(rows)))), title)


def _left_out(kind: str, what: str, way_out: str) -> dict[str, Tree]:
    warn(f"{kind} gives {what}, which is not logged. {way_out}")
    return {}
