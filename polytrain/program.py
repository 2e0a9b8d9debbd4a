"""All that a strategy needs to know to build a model and take its steps."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from polytrain.errors import PolytrainError, listing, require_count, require_number
from polytrain.hardware import Device, Precision
from polytrain.losses.base import Loss, Weights
from polytrain.native.models import Entry, NativeModel, entries_of
from polytrain.native.optimizers import NativeOptimizer
from polytrain.nn.module import Module
from polytrain.optim import Optimizer, ResolvedGroup
from polytrain.protocols import Metric, Scored
from polytrain.tree import Tree

CUDA_GRAPHS = "cuda-graphs"


@dataclass(frozen=True)
class Program:
    model: Module | NativeModel
    loss: Loss | None
    optimizer: Optimizer | NativeOptimizer | None
    metrics: Mapping[str, Metric]
    seed: int
    precision: Precision
    accumulate: int
    clip_norm: float | None
    device: Device
    compile: bool | str | None
    step: Callable[[Any, Tree, Tree], Any] | None = None
    optimizers: Mapping[str, Any] = field(default_factory=dict)
    """Those of `step`, each by the name of the part of the model that it trains."""
    prefix: str = ""
    """`optimizer` trains the parameters whose names start so."""

    def __post_init__(self) -> None:
        self._check_model()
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
        if self.is_built:
            self.groups  # noqa: B018  (a bad pattern is reported before a framework is loaded)

    def _check_model(self) -> None:
        if (self.step is None) == bool(self.optimizers):
            raise PolytrainError(
                "A step of your own goes with a dict of optimizers, each named after the model that it trains: "
                'Trainer({"a": ..., "b": ...}, step=..., optimizer={"a": ..., "b": ...}).'
            )
        if self.step is not None and self.accumulate != 1:
            raise PolytrainError(
                "A step of your own updates as it goes, so it cannot accumulate. Set accumulate=1."
            )
        if isinstance(self.model, Module):
            if not hasattr(self.model, "forward") and type(self.model).__mro__[1] is Module:
                raise PolytrainError(
                    f"{type(self.model).__name__} has no forward method. Add forward(self, x)."
                )
            if isinstance(self.optimizer, NativeOptimizer):
                raise PolytrainError(
                    f"{type(self.optimizer.optimizer).__name__} is a framework's optimizer, and the model is a "
                    "polytrain.nn one. Give one of polytrain's, such as optim.Adam()."
                )

    @property
    def is_built(self) -> bool:
        return isinstance(self.model, Module) or self.model.is_built

    @property
    def dtype(self) -> np.dtype:
        """The type of the weights, to which floating-point data is cast too."""
        return np.dtype(np.float64 if self.precision.name == "fp64" else np.float32)

    @cached_property
    def entries(self) -> dict[str, Entry]:
        if not self.is_built:
            raise PolytrainError(
                "The model has no weights yet. Call it on a batch, or start with fit or predict."
            )
        return entries_of(self.model)

    @cached_property
    def parts(self) -> dict[str, "Program"]:
        """One for each optimizer."""
        return {
            name: replace(self, step=None, optimizers={}, optimizer=optimizer, prefix=f"{name}.")
            for name, optimizer in self.optimizers.items()
        } or {"": self}

    @cached_property
    def groups(self) -> list[ResolvedGroup]:
        if self.step is not None:
            return [group for part in self.parts.values() for group in part.groups]
        trainable = [name for name, entry in self.entries.items() if entry.trainable]
        own = [name for name in trainable if name.startswith(self.prefix)]
        if self.prefix and not own:
            raise PolytrainError(
                f"The optimizer {self.prefix[:-1]!r} has no parameter to train. Name it after a part of the model: "
                f"{listing({name.partition('.')[0]: None for name in trainable})}."
            )
        if self.optimizer is None:
            return []
        return (self.optimizer if isinstance(self.optimizer, Optimizer) else Optimizer()).resolve(own)

    def rates_of(self, optimizer: str) -> slice:
        """Where one optimizer's groups stand among all."""
        names = list(self.parts)
        start = sum(len(self.parts[name].groups) for name in names[: names.index(optimizer)])
        return slice(start, start + len(self.parts[optimizer].groups))

    @staticmethod
    def joined_state(states: Mapping[str, Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
        return {f"{name}|{key}": array for name, state in states.items() for key, array in state.items()}

    @staticmethod
    def state_of(optimizer: str, joined: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {
            key.partition("|")[2]: array for key, array in joined.items() if key.startswith(f"{optimizer}|")
        }

    def loss_weights(self, targets: Tree) -> Weights:
        """In training, where a step of the user's own gives means over rows."""
        return (self.loss if self.loss is not None and self.step is None else Loss()).weights(targets)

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
