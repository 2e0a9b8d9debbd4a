"""Sets a strategy up, and gives a user's strategy the defaults of the members that it lacks."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from polytrain.data.loading import generators
from polytrain.data.loading.batch import Batch, Shard
from polytrain.data.loading.device_tensors import as_numpy
from polytrain.errors import PolytrainError
from polytrain.losses.model_loss import ModelLoss
from polytrain.native.models import NativeModel
from polytrain.step.program import Program
from polytrain.step.strategies import capabilities
from polytrain.step.strategies.capabilities import FullStrategy, T
from polytrain.step.strategies.protocol import Strategy
from polytrain.step.values import Scored, StepValues
from polytrain.utils import seeding, tree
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
    full = strategy if isinstance(strategy, FullStrategy) else _UserStrategy(strategy, program, backend)  # type: ignore[abstract]
    if program.auto_accumulate is not None and not full.undoes_steps:
        raise PolytrainError(
            f'accumulate="auto" needs a step that can be undone, which {type(strategy).__name__} lacks. Give a number.'
        )
    full.setup(program)
    return full


def require(strategy: FullStrategy, member: str) -> None:
    """Raise `MissingCapability` now, and not when the member is first used."""
    getattr(strategy, member)


class _UserStrategy(FullStrategy):
    """A member is the user's if they have it, and else a default, or an error that names its protocol."""

    def __init__(self, given: Strategy, program: Program, backend: str | None) -> None:
        self._given: Any = given
        self._name, self._program, self._steps = type(given).__name__, program, list[StepValues]()
        self.backend = program.model.backend if isinstance(program.model, NativeModel) else backend or ""
        self.is_sharded, self.can_score = hasattr(given, "weight_shards"), hasattr(given, "score")

    def __getattribute__(self, member: str) -> Any:
        if member.startswith("_") or member in ("setup", "train_step", "eval_step"):
            return super().__getattribute__(member)
        with suppress(AttributeError):
            return getattr(self._given, member)
        if member == "native" and isinstance(self._program.model, NativeModel):
            return self._program.model.root
        if member not in _NEEDED_BY:
            return super().__getattribute__(member)
        capability, user = _NEEDED_BY[member]
        raise MissingCapability(
            f"The strategy {self._name} has no `{member}`, which {user} needs. Add it as "
            f"polytrain.protocols.{capability.__name__} describes, or use another strategy."
        )

    def setup(self, program: Program) -> None:
        self._given.setup(program)
        if (
            isinstance(program.loss, ModelLoss)
            and program.loss.has_function
            and not hasattr(self._given, "built")
        ):
            raise PolytrainError(
                f"The strategy {self._name} cannot call a loss of (model, batch). Give a loss of (outputs, targets), or "
                "derive the strategy from a built-in one."
            )
        has_rank = hasattr(self._given, "rank") and hasattr(self._given, "processes")
        if not has_rank and (processes := len(self.gather(None))) > 1:
            raise PolytrainError(
                f"The strategy {self._name} gathers from {processes} processes. Give it the `rank` and `processes` "
                "that polytrain.protocols.Distributed describes."
            )

    def train_step(self, batch: Batch, rates: Sequence[float], phase: str | None) -> None:
        # The loop has seeded Python and NumPy. Unless the framework follows the step too, dropout does not resume.
        sources = {name: source for name, source in generators.of_frameworks().items() if source.is_storable}
        with generators.preserved(sources):
            generators.seed_all(sources, seeding.model_seed(self._program.seed, batch.step, 0, self.rank))
            values = self._given.train_step(batch, rates, phase)
        if hasattr(self._given, "read_steps"):
            return
        if not isinstance(values, StepValues):
            raise PolytrainError(
                f"{self._name}.train_step gave {values!r}. Return protocols.StepValues(terms, grad_norm), or add "
                "read_steps as polytrain.protocols.DeferredSteps describes."
            )
        terms = {term: float(_on_host(value)) for term, value in values.terms.items()}
        self._steps.append(values._replace(terms=terms, grad_norm=float(_on_host(values.grad_norm))))

    def read_steps(self) -> list[StepValues]:
        steps, self._steps = self._steps, []
        return steps

    def eval_step(self, shards: Sequence[Shard], phase: str | None) -> list[Scored]:
        return tree.map_leaves(_on_host, self._given.eval_step(shards, phase))

    def probe(self, inputs: Tree, phase: str | None) -> Tree:
        if not hasattr(self._given, "predict_step"):
            return None
        with self._program.preserving_buffers():
            return self.predict_step([inputs], phase)[0]

    def broadcast(self, value: T) -> T:
        return self.gather(value)[0]

    def running_statistics(self) -> list[str]:
        return super().running_statistics() if hasattr(self._given, "built") else []

    def describe(self) -> dict[str, object]:
        return {"backend": self.backend, "strategy": self._name}


def _on_host(leaf: Tree) -> Tree:
    """A user's strategy may hand back its framework's tensors."""
    return as_numpy(leaf) if hasattr(leaf, "__array__") else leaf
