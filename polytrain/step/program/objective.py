"""The arithmetic of the loss and the metrics, which gives the same result for any split of a batch."""

from collections.abc import Mapping, Sequence

from polytrain import ops
from polytrain.data.loading.batch import Shard
from polytrain.data.loading.sample_weights import split
from polytrain.losses import reductions
from polytrain.losses.base import Count, Loss, Weights, sums_of, times, weight_of, weights_of
from polytrain.losses.conventions import AttachedLoss, Conventions
from polytrain.losses.functions import FunctionLoss, UserLoss
from polytrain.losses.model_loss import Computed, ModelLoss
from polytrain.metrics.base import AttachedMetrics, Metric, WrappedMetric, reduced_by
from polytrain.native.loss_weights import reachable
from polytrain.native.models import ModelInterface
from polytrain.nn import sizes
from polytrain.ops import Tensor
from polytrain.step import weighing
from polytrain.step.values import Scored
from polytrain.step.whole_batch.plan import WholeBatchPlan
from polytrain.utils.tree import Tree

_BY_ROWS = Loss()


class Objective:
    """All `targets` here are a shard's, and may come with sample weights."""

    def __init__(
        self,
        model: ModelInterface,
        conventions: Conventions,
        loss: Loss | None,
        metrics: Mapping[str, Metric],
        plan: WholeBatchPlan,
        has_step: bool,
    ) -> None:
        self._conventions, self._metrics, self._plan = conventions, metrics, plan
        self._has_loss, self._loss = loss is not None, _BY_ROWS if loss is None else loss
        # A step of the user's gives means over rows.
        self._training_loss = _BY_ROWS if has_step else self._loss
        self._model, self._sees_outputs = model, not has_step and not isinstance(loss, ModelLoss)
        self.training_metric = metric if isinstance(metric := metrics.get(""), AttachedMetrics) else None
        """It sees the training batches too."""
        self.logs_epoch_means = self.training_metric is not None or isinstance(loss, AttachedLoss)
        """Whether the log has means over the epoch so far, as Keras's has."""

    @property
    def user_losses(self) -> list[UserLoss]:
        """The parts of the loss that are the user's own code."""
        return [held.value for held in reachable(self._loss) if isinstance(held.value, UserLoss)]

    @property
    def is_opaque(self) -> bool:
        """Whether the loss may couple rows, or divide by something unknown."""
        parts = (held.value for held in reachable(self._loss) if not held.is_referred)
        return any(isinstance(part, Loss) and part.is_opaque for part in parts)

    @property
    def follows_masks(self) -> bool:
        """Whether the loss's weights may depend on masks that the model makes from its inputs."""
        return self._sees_outputs and self._model.gives_masks

    def sums(self, outputs: Tree, targets: Tree) -> dict[str, Tensor]:
        return sums_of(self._loss, outputs, *split(targets))

    def weights(self, targets: Tree, masked_outputs: Tree) -> Weights:
        """In training."""
        return weights_of(self._training_loss, masked_outputs, *split(targets))

    def total_weights(
        self, shards: Sequence[Shard], rows: int | None, all_reduce: weighing.SumOverReplicas | None
    ) -> Weights:
        model = self._model if self.follows_masks else None
        weights = [
            self.weights(targets, model and model.outputs_for_masks(inputs)) for inputs, targets, _ in shards
        ]
        return weighing.total(weights, [shard.valid for shard in shards], rows, all_reduce)

    def training_scores(self, outputs: Tree, targets: Tree) -> Tree:
        """What `training_metric` makes of one micro-batch, on the device."""
        return self.training_metric and self.training_metric.reduce(outputs, *split(targets))

    def score(self, outputs: Tree, targets: Tree) -> Scored:
        sums: dict[str, Tensor] = {}
        weights: Weights = 0
        if self._has_loss and (not isinstance(outputs, Computed) or outputs.terms):
            is_counted = self._plan.evaluates_whole and not self._plan.is_trial
            sums, weights = (self._counted_sums if is_counted else self._weighed_sums)(outputs, targets)
        metrics = {} if self._plan.is_trial else self._metrics
        reduced = {name: self._reduced(metric, outputs, targets) for name, metric in metrics.items()}
        return Scored(sums, weights, reduced)

    def _reduced(self, metric: Metric, outputs: Tree, targets: Tree) -> Tree:
        if not isinstance(outputs, Computed):
            return reduced_by(metric, outputs, *split(targets))
        if not isinstance(self._loss, ModelLoss):
            return reduced_by(metric, outputs.outputs, *split(targets))
        wrapper = metric if isinstance(metric, WrappedMetric) else WrappedMetric
        scores, labels = self._loss.for_metric(outputs.outputs, targets, wrapper.picked)
        is_by_token = [len(getattr(part, "shape", ())) for part in (scores, labels)] == [3, 2]
        if is_by_token and wrapper.classes_second and self._conventions.computes_loss:
            scores = ops.moveaxis(scores, -1, 1)
        return reduced_by(metric, scores, labels, None)

    def _weighed_sums(self, outputs: Tree, targets: Tree) -> tuple[dict[str, Tensor], Weights]:
        sums, masked_outputs = self.sums(outputs, targets), outputs if self.follows_masks else None
        return sums, weights_of(self._loss, masked_outputs, *split(targets)) if sums else 0

    def _counted_sums(self, outputs: Tree, targets: Tree) -> tuple[dict[str, Tensor], Weights]:
        """A term of unknown inside weighs as much as it was seen to be a mean over, or else as the batch's rows."""
        if isinstance(outputs, Computed):
            means, rows = outputs.terms, sizes.rows(targets)
            counts = {term: rows if count is None else count for term, count in (outputs.counts or {}).items()}
            sums, weights = ({}, {}) if counts else self._weighed_sums(outputs, targets)
        else:
            sums, weights, counts = self._watched_sums(outputs, targets)
            means = weighing.normalise({term: sums[term] for term in counts}, weights)
        weights = {term: weight_of(term, weights) for term in sums} | counts
        return sums | {term: times(means[term], count) for term, count in counts.items()}, weights

    def _watched_sums(
        self, outputs: Tree, targets: Tree
    ) -> tuple[dict[str, Tensor], Weights, dict[str, Count]]:
        """As in a Trainer that splits nothing, with the count behind each term that an opaque function gave."""
        functions = [part for part in self.user_losses if isinstance(part, FunctionLoss) and part.is_opaque]
        before = [function.counts for function in functions]
        results: list[Tensor] = []
        try:
            for function in functions:
                function.counts, function.results = None, results
            with reductions.watching(not self._conventions.has_penalties) as seen:
                sums, weights = self._weighed_sums(outputs, targets)
        finally:
            for function, counts in zip(functions, before, strict=True):
                function.counts, function.results = counts, None
        means = {id(seen.of(value)) for value in results if seen.count_of(value) is not None}
        counted = {term: seen.count_of(total) for term, total in sums.items() if id(seen.of(total)) in means}
        return sums, weights, counted
