"""Where the metrics of other libraries become polytrain's."""

import copy
from collections.abc import Mapping
from typing import Any

from polytrain import backends
from polytrain.errors import PolytrainError
from polytrain.metrics.classes import OverClasses


def adopted(metric: object) -> Any:
    """A `WrappedMetric` for another library's metric, and None for anything else."""
    return backends.ask(lambda backend: backend.adopt_metric(metric))


def as_metrics(given: object, from_logits: bool | None) -> Any:
    """The Trainer's `metrics` by name. What is not understood is returned as it is, for `Program` to refuse.

    A metric that is not told whether a single score is a logit takes `from_logits`, which is how the loss reads it.
    """
    if given is None:
        return {}
    if isinstance(given, Mapping):
        return {name: adopted(metric) or _reading(metric, from_logits) for name, metric in given.items()}
    metrics = list(map(adopted, given if isinstance(given, (list, tuple)) else [given]))
    if not all(metrics):
        return given
    names = [metric.name for metric in metrics]
    if len(set(names)) < len(names):
        raise PolytrainError(f"Two of the metrics {names} have one name. Give metrics as a dict of names.")
    return dict(zip(names, metrics, strict=True))


def _reading(metric: object, from_logits: bool | None) -> object:
    if isinstance(metric, OverClasses) and metric.from_logits is None and from_logits is not None:
        metric = copy.copy(metric)
        metric.from_logits = from_logits
    return metric
