"""Sets a strategy up, and gives a user's strategy the defaults of the members that it lacks."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, cast

import numpy as np

from polytrain.data.loading.batch import Batch, Shard
from polytrain.errors import PolytrainError
from polytrain.native.models import NativeModel
from polytrain.step import capabilities
from polytrain.step.capabilities import FullStrategy
from polytrain.step.program import Program
from polytrain.step.strategies.base import BaseStrategy, T
from polytrain.step.strategies.choosing import choose_strategy as choose_strategy  # MOVED
from polytrain.step.strategy import Strategy
from polytrain.step.values import Scored, StepValues
from polytrain.utils import tree
from polytrain.utils.arrays import as_numpy
from polytrain.utils.tree import Tree

# The members that have no default, each with its protocol and what needs it.
_NEEDED_BY = {
    "predict_step": (capabilities.Predicting, "predicting"),
    "score": (capabilities.Predicting, "evaluation in windows"),
    "built": (capabilities.Building, "this export"),
    "native": (capabilities.Building, "Trainer.native"),
    "build_for": (capabilities.Building, "a model that makes its weights at its first call"),
    "new_average": (capabilities.Averaging, "hooks.MovingAverage"),
    "batch_moments": (capabilities.BatchMoments, "hooks.PreciseBatchNorm"),
    "profile": (capabilities.Profiling, "hooks.Profiler"),
}


class MissingCapability(PolytrainError, AttributeError):
    """A strategy lacks a member that is needed now."""


def set_up(strategy: Strategy, program: Program, backend: str | None) -> FullStrategy:
    is_complete = isinstance(strategy, BaseStrategy)
    full = cast(FullStrategy, strategy if is_complete else _WithDefaults(strategy, program, backend))
    if program.auto_accumulate is not None and not full.undoes_steps:
        raise PolytrainError(
            f'accumulate="auto" needs a step that can be undone, which {type(strategy).__name__} lacks. Give a number.'
        )
    full.setup(program)
    return full


def require(strategy: FullStrategy, member: str) -> None:
    """Raise `MissingCapability` now, and not when the member is first used."""
    getattr(strategy, member)


class _Defaults(BaseStrategy):
    """Those that follow from what the user's strategy does have."""

    def __init__(self, given: Any, program: Program, backend: str | None) -> None:
        self._given, self.program, self.backend = given, program, backend or ""
        self.steps: list[StepValues] = []
        if isinstance(program.model, NativeModel):
            self.native, self.backend = program.model.root, program.model.backend
        self.is_sharded, self.can_score = hasattr(given, "weight_shards"), hasattr(given, "score")

    def weights(self, names: Sequence[str] | None = None) -> dict[str, np.ndarray]:
        return self._given.weights(names)

    def broadcast(self, value: T) -> T:
        return self._given.gather(value)[0]

    def read_steps(self) -> list[StepValues]:
        steps, self.steps = self.steps, []
        return steps

    def probe(self, inputs: Tree, phase: str | None) -> Tree:
        if not hasattr(self._given, "predict_step"):
            return None
        with self.program.preserving_buffers():
            return self._given.predict_step([inputs], phase)[0]

    def running_statistics(self) -> list[str]:
        return self._given.built.running_statistics() if hasattr(self._given, "built") else []

    def describe(self) -> dict[str, object]:
        return {
            "backend": getattr(self._given, "backend", self.backend),
            "strategy": type(self._given).__name__,
        }


class _WithDefaults:
    def __init__(self, given: Strategy, program: Program, backend: str | None) -> None:
        self._given, self._name = given, type(given).__name__
        self._defaults = _Defaults(given, program, backend)

    def __getattr__(self, member: str) -> Any:
        for source in (self._given, self._defaults):
            with suppress(AttributeError):
                return getattr(source, member)
        if member not in _NEEDED_BY:
            raise AttributeError(member)
        capability, user = _NEEDED_BY[member]
        raise MissingCapability(
            f"The strategy {self._name} has no `{member}`, which {user} needs. Add it as "
            f"polytrain.protocols.{capability.__name__} describes, or use another strategy."
        )

    def setup(self, program: Program) -> None:
        self._given.setup(program)
        has_rank = hasattr(self._given, "rank") and hasattr(self._given, "processes")
        if not has_rank and (processes := len(self._given.gather(None))) > 1:
            raise PolytrainError(
                f"The strategy {self._name} gathers from {processes} processes. Give it the `rank` and `processes` "
                "that polytrain.protocols.Distributed describes."
            )

    def train_step(self, batch: Batch, rates: Sequence[float], phase: str | None) -> None:
        values = self._given.train_step(batch, rates, phase)
        if hasattr(self._given, "read_steps"):
            return
        if not isinstance(values, StepValues):
            raise PolytrainError(
                f"{self._name}.train_step gave {values!r}. Return protocols.StepValues(terms, grad_norm), or add "
                "read_steps as polytrain.protocols.DeferredSteps describes."
            )
        terms = {term: float(_on_host(value)) for term, value in values.terms.items()}
        self._defaults.steps.append(values._replace(terms=terms, grad_norm=float(_on_host(values.grad_norm))))

    def eval_step(self, shards: Sequence[Shard], phase: str | None) -> list[Scored]:
        return tree.map_leaves(_on_host, self._given.eval_step(shards, phase))


def _on_host(leaf: Tree) -> Tree:
    """A user's strategy may hand back its framework's tensors."""
    return as_numpy(leaf) if hasattr(leaf, "__array__") else leaf
