"""Chooses a Trainer's strategy, and fills in the abilities that it lacks."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, cast

import numpy as np

from polytrain import backends
from polytrain.data.loading.batch import Batch, Shard
from polytrain.errors import PolytrainError, listing, require_choice
from polytrain.native.models import NativeModel
from polytrain.step import capabilities
from polytrain.step.capabilities import FullStrategy
from polytrain.step.program import Program
from polytrain.step.strategy import Strategy
from polytrain.step.values import Scored, StepValues
from polytrain.utils import tree
from polytrain.utils.tree import Tree

_REQUIRED = [name for name in vars(Strategy) if not name.startswith("_")]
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


class MissingAbility(PolytrainError, AttributeError):
    """A strategy lacks a member that is needed now."""


def choose_strategy(strategy: str | Strategy, backend: str | None, model: Any) -> Strategy:
    if not isinstance(strategy, str):
        _require_strategy(strategy)
        if backend not in (None, own := getattr(strategy, "backend", backend)):
            raise PolytrainError(
                f"The strategy {type(strategy).__name__} belongs to the backend {own!r}, not "
                f'{backend!r}. Use strategy="auto", or change the backend.'
            )
        backend = own
    if isinstance(model, NativeModel):
        require_choice("backend", backend := backend or model.backend, backends.adapters())
        model.require_backend(backend)
    return (
        backends.adapters()[backends.choose(backend)].strategy(strategy)
        if isinstance(strategy, str)
        else strategy
    )


def _require_strategy(strategy: object) -> None:
    if isinstance(strategy, type) or not any(hasattr(strategy, name) for name in _REQUIRED):
        raise PolytrainError(f'strategy is {strategy!r}. Give a name such as "auto", or a strategy object.')
    if missing := [name for name in _REQUIRED if not hasattr(strategy, name)]:
        raise PolytrainError(
            f"The strategy {type(strategy).__name__} lacks {listing(missing, 8)}. Add what "
            "polytrain.protocols.Strategy describes."
        )


def set_up(strategy: Strategy, program: Program, backend: str | None) -> FullStrategy:
    if program.auto_accumulate is not None and not getattr(strategy, "undoes_steps", False):
        raise PolytrainError(
            f'accumulate="auto" needs a step that can be undone, which {type(strategy).__name__} lacks. Give a number.'
        )
    strategy.setup(program)
    members = (name for name in (*dir(FullStrategy), "rank", "backend") if not name.startswith("_"))
    if set(members) <= set(dir(strategy)):
        return cast(FullStrategy, strategy)
    return cast(FullStrategy, _WithDefaults(strategy, program, backend))


def require(strategy: FullStrategy, member: str) -> None:
    """Raise `MissingAbility` now, and not when the member is first used."""
    getattr(strategy, member)


class _Defaults:
    rank, processes, local_replicas, static_shapes = 0, 1, 1, False

    def __init__(self, strategy: Any, program: Program, backend: str | None) -> None:
        self._strategy, self._program = strategy, program
        self.backend = program.model.backend if isinstance(program.model, NativeModel) else backend
        self.steps: list[StepValues] = []
        if isinstance(program.model, NativeModel):
            self.native = program.model.root

    def broadcast(self, value: Any) -> Any:
        return self._strategy.gather(value)[0]

    def read_steps(self) -> list[StepValues]:
        steps, self.steps = self.steps, []
        return steps

    def probe(self, inputs: Tree, phase: str | None) -> Tree:
        if not hasattr(self._strategy, "predict_step"):
            return None
        with self._program.preserving_buffers():
            return self._strategy.predict_step([inputs], phase)[0]

    def native_rates(self, optimizer: str) -> list[float]:
        return []

    def model_scope(self, training: bool) -> AbstractContextManager[None]:
        return nullcontext()

    def peak_memory(self) -> int | None:
        return None

    def is_out_of_memory(self, error: BaseException) -> bool:
        return False

    def describe(self) -> dict[str, Any]:
        return {
            "backend": getattr(self._strategy, "backend", self.backend),
            "strategy": type(self._strategy).__name__,
        }


class _WithDefaults:
    def __init__(self, strategy: Strategy, program: Program, backend: str | None) -> None:
        self._strategy, self._name = strategy, type(strategy).__name__
        self._defaults = _Defaults(strategy, program, backend or "")
        self._is_deferred = hasattr(strategy, "read_steps")
        has_rank = hasattr(strategy, "rank") and hasattr(strategy, "processes")
        if not has_rank and (processes := len(strategy.gather(None))) > 1:
            raise PolytrainError(
                f"The strategy {self._name} gathers from {processes} processes. Give it the `rank` and `processes` "
                "that polytrain.protocols.Distributed describes."
            )

    def __getattr__(self, member: str) -> Any:
        for source in (self._strategy, self._defaults):
            with suppress(AttributeError):
                return getattr(source, member)
        if member not in _NEEDED_BY:
            raise AttributeError(member)
        ability, user = _NEEDED_BY[member]
        raise MissingAbility(
            f"The strategy {self._name} has no `{member}`, which {user} needs. Add it as "
            f"polytrain.protocols.{ability.__name__} describes, or use another strategy."
        )

    def train_step(self, batch: Batch, rates: Sequence[float], phase: str | None) -> None:
        values = self._strategy.train_step(batch, rates, phase)
        if self._is_deferred:
            return
        if not isinstance(values, StepValues):
            raise PolytrainError(
                f"{self._name}.train_step gave {values!r}. Return protocols.StepValues(terms, grad_norm), or add "
                "read_steps as polytrain.protocols.DeferredSteps describes."
            )
        terms = {term: float(_on_host(value)) for term, value in values.terms.items()}
        self._defaults.steps.append(values._replace(terms=terms, grad_norm=float(_on_host(values.grad_norm))))

    def eval_step(self, shards: Sequence[Shard], phase: str | None) -> list[Scored]:
        return tree.map_leaves(_on_host, self._strategy.eval_step(shards, phase))


def _on_host(leaf: Any) -> Any:
    """A user's strategy may hand back its framework's tensors."""
    leaf = leaf.detach().cpu() if hasattr(leaf, "detach") else leaf
    return np.asarray(leaf) if hasattr(leaf, "__array__") else leaf
