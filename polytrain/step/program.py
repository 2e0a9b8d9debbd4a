"""All that a strategy needs to know to build a model and take its steps."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from polytrain.data.loading import generators
from polytrain.data.loading.batch import Shard
from polytrain.data.loading.sample_weights import split
from polytrain.errors import PolytrainError, listing, require_count, require_number
from polytrain.losses import reductions
from polytrain.losses.base import Loss, Weights, sums_of, times, weight_of
from polytrain.losses.functions import by_rows
from polytrain.losses.model_loss import Computed, ModelLoss
from polytrain.metrics.base import Metric, reduced_by
from polytrain.native.loss_weights import reachable
from polytrain.native.models import Entry, NativeModel, entries_of
from polytrain.native.optimizers import NativeOptimizer
from polytrain.nn import sizes
from polytrain.nn.module import Module
from polytrain.ops import Tensor
from polytrain.optim.base import Optimizer, ResolvedGroup
from polytrain.step import weighing
from polytrain.step.options import Device, Precision
from polytrain.step.rollback import Rollback, weights_of
from polytrain.step.splitting import AutoAccumulate
from polytrain.step.values import Scored
from polytrain.step.whole_batch.plan import Plan
from polytrain.utils.tree import Tree
from polytrain_keras.compiled_loss import CompiledLoss
from polytrain_keras.metrics import CompiledMetrics
from polytrain_keras.models import KerasModel, is_a

CUDA_GRAPHS = "cuda-graphs"


class Structure(NamedTuple):
    """What a strategy's step was built for. The user may change a native model between two calls of its Trainer."""

    identities: dict[str, int]
    trained: list[list[str]]

    def carried(self, state: Mapping[str, np.ndarray], earlier: "Structure") -> dict[str, np.ndarray]:
        """An optimizer's state, without that of the parameters that were replaced since `earlier`."""
        replaced = {name for name, own in earlier.identities.items() if self.identities.get(name) != own}
        return {
            key: array
            for key, array in state.items()
            if key.rpartition("|")[2].rpartition("/")[0] not in replaced
        }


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
    step: Callable[[Any, Tree, Tree], Any] | None = None
    """The user's own step, which takes the place of the loss in training."""
    optimizers: Mapping[str, Any] = field(default_factory=dict)
    """The optimizers of `step`, each by the name of the part of the model that it trains."""
    prefix: str = ""
    """`optimizer` trains the parameters whose names start with this."""
    auto_accumulate: AutoAccumulate | None = None
    """Set for `accumulate="auto"`. A step may then have any number of micro-batches, and `accumulate` is 1."""
    whole_batch: Plan = field(default_factory=Plan)
    """Whether the loss must see the whole batch. A strategy that cannot split the model's calls is then given that."""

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
        if self.is_built:
            self.groups  # noqa: B018  (a bad pattern is reported before a framework is loaded)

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
        """The groups of trained parameters. Each has the `parameters`' names, and one LR in `train_step`."""
        if self.step is not None:
            return [group for part in self.parts.values() for group in part.groups]
        if self.optimizer is None:
            return []
        own, is_native = self._candidates(), isinstance(self.model, NativeModel)
        frozen = {name for name in own if not self.entries[name].trainable}
        rule = self.optimizer if isinstance(self.optimizer, Optimizer) else Optimizer()
        groups = rule.resolve([name for name in own if is_native or name not in frozen], frozen)
        if self.prefix and len(frozen) == len(own):
            parts = {name.partition(".")[0]: None for name, entry in self.entries.items() if entry.trainable}
            raise PolytrainError(
                f"The optimizer {self.prefix[:-1]!r} has no parameter to train. Name it after a part of the model: "
                f"{listing(parts)}."
            )
        return groups

    def _candidates(self) -> list[str]:
        """The parameters that are the optimizer's, frozen or not. A shared one comes once."""
        held = None
        if isinstance(self.model, NativeModel) and isinstance(self.optimizer, NativeOptimizer):
            held = self.model.held_by(self.optimizer.optimizer)
        own: dict[str, None] = {}
        for name, entry in self.entries.items():
            # Keras does not tell a frozen weight from a buffer.
            is_parameter = not entry.is_buffer or isinstance(self.model, KerasModel)
            is_in_part = any(each.startswith(self.prefix) for each in (name, *entry.aliases))
            if (
                is_parameter
                and (is_in_part if held is None else name in held)
                and own.keys().isdisjoint(entry.aliases)
            ):
                own[name] = None
        return list(own)

    @property
    def trained(self) -> list[str]:
        """The names of the parameters that are trained, group by group."""
        return [name for group in self.groups for name in group.parameters]

    @property
    def frozen(self) -> list[str]:
        """The names of the parameters that are not trained."""
        trained, model = set(self.trained), self.model
        # Keras does not tell a frozen weight from a buffer.
        buffers = model.changing_buffers() if isinstance(model, KerasModel) else None
        return [
            name
            for name, entry in self.entries.items()
            if not (entry.is_buffer if buffers is None else name in buffers)
            and trained.isdisjoint((name, *entry.aliases))
        ]

    def refresh(self) -> None:
        """Look at a native model again, as the user may have frozen, unfrozen or replaced parts of it."""
        for program in (self, *self.parts.values()):
            for known in ("entries", "groups"):
                vars(program).pop(known, None)

    def structure(self) -> Structure:
        """Returns which weights the model has and which are trained, to notice when the user has changed that."""
        identities = self.model.identities() if isinstance(self.model, NativeModel) else {}
        return Structure(identities, [group.parameters for group in self.groups])

    def constraints(self) -> dict[str, Callable[[Any], Any]]:
        """A Keras model's constraints on trained weights, but for those that a Keras optimizer applies itself."""
        every = self.model.constraints() if isinstance(self.model, NativeModel) else {}
        parts = [
            own
            for own in self.parts.values()
            if not is_a(getattr(own.optimizer, "optimizer", None), "Optimizer")
        ]
        return {name: every[name] for part in parts for name in part.trained if name in every}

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

    @contextmanager
    def preserving_buffers(self, built: Any = None) -> Iterator[None]:
        """Surrounds a pass that the user did not ask for, and puts back what that has changed in their objects.

        `built` is what a strategy has made of a portable model.
        """
        with (
            self.rollback(built).restoring(),
            generators.preserved(generators.in_use()),
            self.model.preserved() if isinstance(self.model, NativeModel) else nullcontext(),
        ):
            yield

    def rollback(self, built: Any = None) -> Rollback:
        """Takes note of what a call of the loss or the step may change in the user's objects, a frozen teacher too."""
        model = self.model.root if isinstance(self.model, NativeModel) else built
        held = [part.value for part in reachable(self.loss) if not isinstance(part.value, (list, tuple, dict))]
        frozen = [weight for weight in getattr(model, "parameters", list)() if not weight.requires_grad]
        roots = [model, self.step, getattr(self.step, "function", None), *held, *frozen]
        return Rollback(roots, weights_of(model) - set(map(id, frozen)))

    @property
    def has_buffers(self) -> bool:
        """Such a model may mix rows in training by design, as batch norm and a codebook do."""
        return any(entry.is_buffer for entry in self.entries.values())

    @property
    def has_opaque_loss(self) -> bool:
        """Whether the loss may couple rows, or divide by something unknown."""
        return any(
            isinstance(part, Loss) and part._is_opaque
            for _, part, is_referred in reachable(self.loss)
            if not is_referred
        )

    @property
    def follows_masks(self) -> bool:
        """Whether the loss's weights may depend on masks that the model makes from its inputs."""
        is_own = self.step is not None or isinstance(self.loss, ModelLoss)
        return not is_own and isinstance(self.model, NativeModel) and self.model.gives_masks

    def loss_weights(self, targets: Tree, masked_outputs: Tree = None) -> Weights:
        """In training, where a step of the user's own gives means over rows."""
        loss = self.loss if self.loss is not None and self.step is None else Loss()
        return _weights(loss, masked_outputs, targets)

    def loss_sums(self, outputs: Tree, targets: Tree) -> dict[str, Tensor]:
        """The loss's sums for a shard's targets, which may come with sample weights."""
        return sums_of(self.loss, outputs, *split(targets))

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
        model: Any = self.model
        weights = [
            self.loss_weights(targets, model.outputs_for_masks(inputs) if self.follows_masks else None)
            for inputs, targets, _ in shards
        ]
        return weighing.total(weights, [shard.valid for shard in shards], rows, all_reduce)

    def loss_terms(self, outputs: Tree, shard: Shard, totals: Weights) -> dict[str, Tensor]:
        """One micro-batch's share of each term of the loss. All shares of a step add up to one big batch's loss."""
        return weighing.normalise(self.loss_sums(outputs, shard.targets), totals, shard.valid)

    @cached_property
    def training_metric(self) -> CompiledMetrics | None:
        """A compiled Keras model's metrics, which see the training batches too."""
        return own if isinstance(own := self.metrics.get(""), CompiledMetrics) else None

    @cached_property
    def logs_as_keras(self) -> bool:
        return self.training_metric is not None or isinstance(self.loss, CompiledLoss)

    def training_scores(self, outputs: Tree, targets: Tree) -> Tree:
        """What `training_metric` makes of one micro-batch, on the device."""
        return self.training_metric and self.training_metric.reduce(outputs, *split(targets))

    def score(self, outputs: Tree, targets: Tree) -> Scored:
        """Compute the loss and reduce each metric for one evaluation batch, on the device."""
        loss: Any = self.loss
        is_computed, is_trial = isinstance(outputs, Computed), self.whole_batch.is_trial
        sums: dict[str, Tensor] = {}
        weights: Weights = 0
        if loss is not None and (not is_computed or outputs.terms):
            is_counted = self.whole_batch.evaluates_whole and not is_trial
            sums, weights = (self._counted_sums if is_counted else self._weighed_sums)(outputs, targets)

        def reduced(metric: Metric) -> Tree:
            if is_computed and not isinstance(loss, ModelLoss):
                return reduced_by(metric, outputs.outputs, *split(targets))
            if is_computed:
                scores, labels = loss.for_metrics(outputs, targets, metric)
                return reduced_by(metric, scores, labels, None)
            return reduced_by(metric, outputs, *split(targets))

        metrics = {} if is_trial else self.metrics
        return Scored(sums, weights, {name: reduced(metric) for name, metric in metrics.items()})

    def _weighed_sums(self, outputs: Tree, targets: Tree) -> tuple[dict[str, Tensor], Weights]:
        assert self.loss is not None
        sums = self.loss_sums(outputs, targets)
        return sums, _weights(self.loss, outputs if self.follows_masks else None, targets) if sums else 0

    def _counted_sums(self, outputs: Tree, targets: Tree) -> tuple[dict[str, Tensor], Weights]:
        """A term of unknown inside weighs as much as it was seen to be a mean over, or else as the batch's rows."""
        if isinstance(outputs, Computed):
            means, rows = outputs.terms, sizes.rows(targets)
            counts = {term: rows if count is None else count for term, count in (outputs.counts or {}).items()}
            sums, weights = ({}, {}) if counts else self._weighed_sums(outputs, targets)
        else:
            with (
                by_rows(self.loss) as results,
                reductions.watching(not isinstance(self.model, KerasModel)) as seen,
            ):
                sums, weights = self._weighed_sums(outputs, targets)
            # A loss that is known has weighed itself.
            users = {id(seen.of(value)) for value in results if seen.count_of(value) is not None}
            counts = {term: seen.count_of(total) for term, total in sums.items() if id(seen.of(total)) in users}
            means = weighing.normalise({term: sums[term] for term in counts}, weights)
        weights = {term: weight_of(term, weights) for term in sums} | counts
        return sums | {term: times(means[term], count) for term, count in counts.items()}, weights


def _weights(loss: Loss, masked_outputs: Tree, targets: Tree) -> Weights:
    targets, sample_weight = split(targets)
    if masked_outputs is None and sample_weight is None:
        return loss.weights(targets)
    return loss._masked_weights(masked_outputs, targets, sample_weight)
