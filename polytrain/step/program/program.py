"""The Trainer's arguments, checked."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from polytrain.data.loading import generators
from polytrain.data.loading.batch import Shard
from polytrain.errors import PolytrainError, require_count, require_number
from polytrain.losses.base import Loss, Weights
from polytrain.losses.conventions import Conventions
from polytrain.losses.model_loss import ModelLoss
from polytrain.metrics.base import Metric
from polytrain.native.loss_weights import reachable
from polytrain.native.models import NativeModel, interface_of
from polytrain.native.optimizers import NativeOptimizer
from polytrain.native.weights import WeightEntry
from polytrain.nn.module import Module
from polytrain.ops import Tensor
from polytrain.optim.base import Optimizer, ResolvedGroup
from polytrain.step import weighing
from polytrain.step.options import Device, Precision
from polytrain.step.program.objective import Objective
from polytrain.step.program.parameters import ParameterGroups
from polytrain.step.rollback import Rollback
from polytrain.step.splitting import AutoAccumulate
from polytrain.step.values import Scored
from polytrain.step.whole_batch.plan import WholeBatchPlan
from polytrain.utils.tree import Tree

CUDA_GRAPHS = "cuda-graphs"


@dataclass(frozen=True)
class Program:
    """What a Trainer asks its strategy to run: the arguments that the Trainer was given, checked.

    A strategy honours each field, or raises `PolytrainError` in `setup`. `total_weights`, `loss_terms` and `score` do
    the arithmetic that makes any split of a batch give the same result.
    """

    model: Module | NativeModel
    """A `polytrain.nn` model, or a wrapper whose `root` is the user's torch or Keras model."""
    loss: Loss | None
    """The loss, as sums and weights whatever the user gave."""
    optimizer: Optimizer | NativeOptimizer | None
    """One of `polytrain.optim`, or a `NativeOptimizer`, whose `optimizer` is the framework's own."""
    metrics: Mapping[str, Metric]
    """The metrics by name."""
    seed: int
    """The seed of the weights, the data's order and the model's own randomness."""
    precision: Precision
    """The number format of the forward pass."""
    accumulate: int
    """The number of micro-batches in a step."""
    clip_norm: float | None
    """The largest norm of the whole gradient."""
    device: Device
    """The device that the user asked for."""
    compile: bool | str | None
    """Whether and how the step is compiled."""
    step: Callable[..., Tree] | None = None
    """The user's own step, which takes the place of the loss in training."""
    optimizers: Mapping[str, Optimizer | NativeOptimizer | None] = field(default_factory=dict)
    """The optimizers of `step`, each by the name of the part of the model that it trains."""
    prefix: str = ""
    """`optimizer` trains the parameters whose names start with this."""
    auto_accumulate: AutoAccumulate | None = None
    """Set for `accumulate="auto"`. A step may then have any number of micro-batches, and `accumulate` is 1."""
    whole_batch: WholeBatchPlan = field(default_factory=WholeBatchPlan)
    """Whether the loss must see the whole batch. A strategy that cannot split the model's calls is then given that."""
    conventions: Conventions = field(default_factory=Conventions)
    """What the library behind the model expects of its loss and its data."""

    def __post_init__(self) -> None:
        self._check_model()
        self._check_metrics()
        self._check_options()
        if self.is_built:
            self.groups  # noqa: B018  (a bad pattern is reported before a framework is loaded)

    def _check_metrics(self) -> None:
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

    def _check_options(self) -> None:
        require_count("seed", self.seed, minimum=0)
        if isinstance(self.accumulate, str):
            raise PolytrainError(f'accumulate is {self.accumulate!r}. Give a whole number, or "auto".')
        require_count("accumulate", self.accumulate)
        if self.auto_accumulate is not None and (self.step is not None or self.compile == CUDA_GRAPHS):
            cause = "a captured step" if self.step is None else "a step of your own, which updates as it goes,"
            raise PolytrainError(
                f'accumulate="auto" tries a step again, and {cause} cannot be undone. Give a number.'
            )
        if not isinstance(self.compile, bool) and self.compile not in (None, CUDA_GRAPHS):
            raise PolytrainError(f'compile is {self.compile!r}. Choose from True, False and "{CUDA_GRAPHS}".')
        if self.clip_norm is not None and not require_number("clip_norm", self.clip_norm):
            raise PolytrainError("clip_norm is 0, which would stop all learning. Leave it out for no clipping.")

    def _check_model(self) -> None:
        if self.step is not None and not self.optimizers and not inspect.isgeneratorfunction(self.step):
            raise PolytrainError(
                "step is for several optimizers, and yields a loss for each. For one optimizer, pass the function as "
                "the loss: Trainer(model, loss=lambda model, batch: ..., optimizer=...)."
            )
        if (self.step is None) == bool(self.optimizers):
            raise PolytrainError(
                "A step of your own goes with a dict of optimizers, each named after the model that it trains: "
                'Trainer({"a": ..., "b": ...}, step=..., optimizer={"a": ..., "b": ...}).'
            )
        if self.step is not None and isinstance(self.loss, ModelLoss):
            raise PolytrainError(
                "Beside a step of your own, the loss must take outputs and targets. Change it, or leave it out."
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
        """Whether the model has its weights. A Keras model may make them only when it is first called."""
        return isinstance(self.model, Module) or self.model.is_built

    @property
    def micro_batches(self) -> int:
        """`accumulate`, or 2 where a batch may come to be split."""
        return self.accumulate if self.auto_accumulate is None else 2

    @property
    def dtype(self) -> np.dtype:
        """The type of the weights, to which floating-point data is cast too."""
        return np.dtype(np.float64 if self.precision.name == "fp64" else np.float32)

    @property
    def classes(self) -> list[str] | None:
        """Their names, if a metric has them."""
        found = (getattr(metric, "classes", None) for metric in self.metrics.values())
        return next((classes for classes in found if isinstance(classes, list)), None)

    @cached_property
    def parts(self) -> dict[str, "Program"]:
        """One for each optimizer."""
        return {
            name: replace(self, step=None, optimizers={}, optimizer=optimizer, prefix=f"{name}.")
            for name, optimizer in self.optimizers.items()
        } or {"": self}

    @cached_property
    def parameters(self) -> ParameterGroups:
        """Which parameters each optimizer trains."""
        parts = {name: self.parts[name].parameters for name in self.optimizers}
        return ParameterGroups(interface_of(self.model), self.optimizer, self.prefix, parts)

    @cached_property
    def objective(self) -> Objective:
        """The arithmetic of the loss and the metrics."""
        model, has_step = interface_of(self.model), self.step is not None
        return Objective(model, self.conventions, self.loss, self.metrics, self.whole_batch, has_step)

    @property
    def entries(self) -> dict[str, WeightEntry]:
        """The weights that checkpoints hold, by name."""
        return self.parameters.entries

    @property
    def groups(self) -> list[ResolvedGroup]:
        """The groups of trained parameters. Each has the `parameters`' names, and one LR in `train_step`."""
        return self.parameters.groups

    @property
    def trained(self) -> list[str]:
        """The names of the parameters that are trained, group by group."""
        return self.parameters.trained

    @property
    def frozen(self) -> list[str]:
        """The names of the parameters that are not trained."""
        return self.parameters.frozen

    def constraints(self) -> dict[str, Callable[[Tensor], Tensor]]:
        """By a trained weight's name, what the step must apply to it after each update, as Keras's layers may ask."""
        return self.parameters.constraints()

    def rates_of(self, optimizer: str) -> slice:
        """Where one optimizer's groups stand among all."""
        names = list(self.parts)
        start = sum(len(self.parts[name].groups) for name in names[: names.index(optimizer)])
        return slice(start, start + len(self.parts[optimizer].groups))

    @staticmethod
    def merged_state(states: Mapping[str, Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
        """Joins the `states` of several optimizers into one, whose keys start with each optimizer's name."""
        return {f"{name}|{key}": array for name, state in states.items() for key, array in state.items()}

    @staticmethod
    def state_of(optimizer: str, merged: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Returns the part of a `merged` state that belongs to the named `optimizer`."""
        return {
            key.partition("|")[2]: array for key, array in merged.items() if key.startswith(f"{optimizer}|")
        }

    @property
    def follows_masks(self) -> bool:
        """Whether the loss's weights may depend on masks that the model makes from its inputs."""
        return self.objective.follows_masks

    def loss_weights(self, targets: Tree, masked_outputs: Tree = None) -> Weights:
        """What one shard adds to `total_weights`. A step of the user's own gives means over rows."""
        return self.objective.weights(targets, masked_outputs)

    def loss_sums(self, outputs: Tree, targets: Tree) -> dict[str, Tensor]:
        """The loss's sums for a shard's targets, which may come with sample weights."""
        return self.objective.sums(outputs, targets)

    def total_weights(
        self,
        shards: Sequence[Shard],
        rows: int | None = None,
        all_reduce: weighing.SumOverReplicas | None = None,
    ) -> Weights:
        """What the loss's sums are divided by in one step. Call it before the forward passes, for `loss_terms`.

        Args:
            shards: One replica's micro-batches, with the framework's tensors in place of the arrays.
            rows: The number of samples in the step, if it is exact. A mean over rows then needs no collective.
            all_reduce: With several replicas, a function that sums a list of scalars over them.
        """
        return self.objective.total_weights(shards, rows, all_reduce)

    def loss_terms(self, outputs: Tree, shard: Shard, totals: Weights) -> dict[str, Tensor]:
        """One micro-batch's share of each term of the loss. All shares of a step add up to one big batch's loss."""
        return weighing.normalise(self.objective.sums(outputs, shard.targets), totals, shard.valid)

    def score(self, outputs: Tree, targets: Tree) -> Scored:
        """Compute the loss and reduce each metric for one evaluation batch, on the device."""
        return self.objective.score(outputs, targets)

    @contextmanager
    def preserving_buffers(self, built: object = None) -> Iterator[None]:
        """Surrounds a pass that the user did not ask for, and puts back what that has changed in their objects.

        `built` is what a strategy has made of a portable model.
        """
        with (
            self.rollback(built).restoring(),
            generators.preserved(generators.in_use()),
            interface_of(self.model).preserved(),
        ):
            yield

    def rollback(self, built: object = None) -> Rollback:
        """Takes note of what a call of the loss or the step may change in the user's objects, a frozen teacher too."""
        model = self.model.root if isinstance(self.model, NativeModel) else built
        held = [part.value for part in reachable(self.loss) if not isinstance(part.value, (list, tuple, dict))]
        return Rollback.around(model, [self.step, getattr(self.step, "function", None), *held])
