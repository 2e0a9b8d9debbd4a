"""All that a strategy needs to know to build a model and take its steps."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from polytrain.errors import PolytrainError, require_count, require_number
from polytrain.hardware import Device, Precision
from polytrain.losses import Loss
from polytrain.nn.module import Module, named_weights
from polytrain.optim import Optimizer, ResolvedGroup
from polytrain.protocols import Metric, Scored
from polytrain.tree import Tree

CUDA_GRAPHS = "cuda-graphs"


@dataclass(frozen=True)
class Program:
    model: Module
    loss: Loss | None
    optimizer: Optimizer | None
    metrics: Mapping[str, Metric]
    seed: int
    precision: Precision
    accumulate: int
    clip_norm: float | None
    device: Device
    compile: bool | str | None

    def __post_init__(self) -> None:
        if not isinstance(self.model, Module):
            raise PolytrainError(f"The model is a {_type_name(self.model)}. Write it as a polytrain.nn.Module.")
        if not hasattr(self.model, "forward") and type(self.model).__mro__[1] is Module:
            raise PolytrainError(f"{type(self.model).__name__} has no forward method. Add forward(self, x).")
        if self.optimizer is not None and not isinstance(self.optimizer, Optimizer):
            raise PolytrainError(
                f"The optimizer is a {_type_name(self.optimizer)}. Give one of polytrain's, such as optim.Adam()."
            )
        if not isinstance(self.metrics, Mapping):
            raise PolytrainError('metrics must be a dict of names, such as {"accuracy": metrics.Accuracy()}.')
        if "loss" in self.metrics and self.loss is not None:
            raise PolytrainError(
                'A metric is called "loss", which is the key of the loss. Choose another name.'
            )
        for name, metric in self.metrics.items():
            if isinstance(metric, type) or not isinstance(metric, Metric):
                raise PolytrainError(
                    f"The metric {name!r} is {metric!r}. Give an object with empty, update, merge and compute, "
                    "or wrap a function in metrics.Mean."
                )
        require_count("seed", self.seed, minimum=0)
        require_count("accumulate", self.accumulate)
        if not isinstance(self.compile, bool) and self.compile not in (None, CUDA_GRAPHS):
            raise PolytrainError(f'compile is {self.compile!r}. Choose from True, False and "{CUDA_GRAPHS}".')
        if self.clip_norm is not None and not require_number("clip_norm", self.clip_norm):
            raise PolytrainError("clip_norm is 0, which would stop all learning. Leave it out for no clipping.")
        self.groups  # noqa: B018  (a bad pattern is reported before a framework is loaded)

    @property
    def dtype(self) -> np.dtype:
        """The type of the weights, to which floating-point data is cast too."""
        return np.dtype(np.float64 if self.precision.name == "fp64" else np.float32)

    @cached_property
    def groups(self) -> list[ResolvedGroup]:
        trainable = [name for name, weight in named_weights(self.model).items() if weight.trainable]
        return self.optimizer.resolve(trainable) if self.optimizer else []

    def score(self, outputs: Tree, targets: Tree) -> Scored:
        """The part of an evaluation step that follows the forward pass, on the device."""
        metrics: Mapping[str, Any] = self.metrics
        reduced = {
            name: metric.reduce(outputs, targets) if hasattr(metric, "reduce") else (outputs, targets)
            for name, metric in metrics.items()
        }
        if self.loss is None:
            return Scored({}, 0, reduced)
        return Scored(self.loss.sums(outputs, targets), self.loss.weights(targets), reduced)


def _type_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__name__}"
