"""Where the metrics of other libraries become polytrain's.

What stands in for one follows `Metric`, and has a `name` for when the user gives none. If its state is not plain data,
it also has `_packed(state)`, which gives what crosses to other processes. `merge` and `compute` take either form.
"""

from collections.abc import Mapping
from typing import Any

from polytrain import backends
from polytrain.errors import PolytrainError
from polytrain.metrics.base import Metric
from polytrain_keras import metrics as keras_metrics


def adopted(metric: Any) -> Metric | None:
    """None for anything but another library's metric."""
    adopters = (getattr(adapter, "adopt_metric", None) for adapter in backends.imported())
    found = (adopt(metric) for adopt in adopters if adopt is not None)
    return next((own for own in found if own is not None), None) or keras_metrics.adopt(metric)


def as_metrics(given: Any) -> Any:
    """The Trainer's `metrics` by name. What is not understood is returned as it is, for `Program` to refuse."""
    if given is None:
        return {}
    if isinstance(given, Mapping):
        return {name: adopted(metric) or metric for name, metric in given.items()}
    each: list[Any] = [adopted(metric) for metric in (given if isinstance(given, (list, tuple)) else [given])]
    if not all(each):
        return given
    names = [metric.name for metric in each]
    if len(set(names)) < len(names):
        raise PolytrainError(f"Two of the metrics {names} have one name. Give metrics as a dict of names.")
    return dict(zip(names, each, strict=True))


def packed(metric: Any, state: Any) -> Any:
    """`state` as it is sent to other processes."""
    return metric._packed(state) if hasattr(metric, "_packed") else state
