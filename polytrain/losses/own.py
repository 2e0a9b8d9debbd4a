"""A loss that the model computes itself, or that a function computes from the model and a whole batch."""

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from polytrain import ops
from polytrain.errors import PolytrainError, require_choice
from polytrain.losses import denominators
from polytrain.losses.base import UNDIVIDED, Loss, Weights, weight_of
from polytrain.native.calling import Caller, is_transformer
from polytrain.native.models import NativeModel
from polytrain.nn import sizes
from polytrain.nn.twins import Built
from polytrain.ops import Tensor
from polytrain.utils import tree
from polytrain.utils.tree import Tree

PENALTY = "penalty"


class OwnLoss(Loss):
    """The loss that the model computes itself from a whole batch, or that `function(model, batch)` computes.

    A Trainer without a loss uses `OwnLoss()`, and it wraps a function whose first argument is named `model`. Write it
    out to say what the loss is a mean over. Then micro-batches and replicas give the update of one big batch.

    Args:
        function: Returns the loss, a dict of its terms, or `(loss, outputs)` so that metrics see the outputs. If it has
            an argument named `training`, that tells training from evaluation. Without a function, the model is called
            with the batch: a dict as keywords, and a tuple as arguments.
        mean_over: A function of the batch that counts what the loss is a mean over, such as its labelled tokens. For
            several terms it may return a dict of counts. By default, a loss that is one of torch's over a part of the
            batch is counted as torch counts it, and any other is taken for a mean over rows.
        reduction: "sum" for a loss that is a plain sum over the batch.

    Example:
        >>> from polytrain import losses
        >>> loss = losses.OwnLoss(mean_over=lambda batch: batch["attention_mask"].sum())
    """

    def __init__(
        self,
        function: Callable[..., Any] | None = None,
        *,
        mean_over: Callable[[Tree], Weights] | None = None,
        reduction: str = "mean",
    ) -> None:
        require_choice("reduction", reduction, ["mean", "sum"])
        for name, given in (("function", function), ("mean_over", mean_over)):
            if given is not None and not callable(given):
                raise PolytrainError(f"OwnLoss's {name} is {given!r}. Give a function, or leave it out.")
        if mean_over is not None and reduction == "sum":
            raise PolytrainError('A loss with reduction="sum" is no mean. Leave mean_over out.')
        self.function, self.mean_over, self.reduction = function, mean_over, reduction

    def sums(self, outputs: Tree, targets: Tree) -> dict[str, Tensor]:
        """Refuses, as only the Trainer can run the model on the batch."""
        raise PolytrainError(
            "A loss of the model and the batch cannot be a part of another loss. Give it to the Trainer alone, and "
            "return all terms from it as a dict."
        )


class Computed(NamedTuple):
    """What a pass over a whole batch gives."""

    terms: dict[str, Tensor]
    outputs: Tree
    """For the metrics. None in training."""


class ModelLoss(Loss):
    """An `OwnLoss` as one Trainer runs it. Its targets are the whole batch."""

    def __init__(self, given: OwnLoss, model: Any, has_metrics: bool, dicts_only: bool = False) -> None:
        self._given, self._has_metrics = given, has_metrics
        self.dicts_only = dicts_only
        """Whether any other batch is inputs and targets, and gives no loss."""
        self.finding: denominators.Finding | None = None
        self.is_watching = False
        self._is_native = isinstance(model, NativeModel)
        root = model.root if self._is_native else model
        self._is_transformer = is_transformer(root)
        self._caller = Caller(root, model.supplied_arguments() if self._is_native else ())
        self._takes_mode = given.function is not None and "training" in _parameters(given.function)
        if given.function and not self._takes_mode and self._is_native and model.supplied_arguments():
            raise PolytrainError(
                "The model takes `training`, and the loss function is not told it. Write it as "
                "loss(model, batch, training), and pass that on."
            )

    @property
    def is_stated(self) -> bool:
        return self._given.mean_over is not None or self._given.reduction == "sum"

    @property
    def has_function(self) -> bool:
        return self._given.function is not None

    def compute(self, built: Built, batch: Tree) -> Computed:
        """Run the model. A strategy calls this in place of the network."""
        is_watching = self.is_watching and self.finding is None
        with denominators.watching(is_watching) as calls:
            terms, outputs = _split(built.run(lambda: self._call(built, batch), not self._has_metrics))
        if is_watching:
            self.finding = denominators.find(terms, calls, batch)
        if not terms and (built.training or self._given.function or not self._has_metrics):
            raise self._no_loss(outputs, batch)
        if isinstance(built, NativeModel) and terms and (penalty := built.penalty()) is not None:
            terms[PENALTY] = penalty
        if built.training or not self._has_metrics:
            return Computed(terms, None)
        return Computed(
            terms, built.network(batch[0] if _is_pair(batch) else batch) if outputs is None else outputs
        )

    def _call(self, built: Built, batch: Tree) -> Any:
        model, function = built.root, self._given.function
        if function is not None:
            # It may pop the labels, which are counted afterwards.
            batch = copy.copy(batch) if isinstance(batch, dict) else batch
            return (
                function(model, batch, training=built.training) if self._takes_mode else function(model, batch)
            )
        if self._is_transformer:
            return model(**self._caller.defaults | _as_keywords(batch, model))
        supplied = built.supplied_arguments() if isinstance(built, NativeModel) else ()
        try:
            return self._caller.spread(model, batch, **dict.fromkeys(supplied, built.training))
        except Exception as error:
            if self._caller.takes_several:
                raise
            raise PolytrainError(
                f"fit needs a loss. Without one the model gets the whole batch, {tree.describe(batch)}, to compute its "
                f"own, and {type(model).__name__} failed on that. Pass a loss to the Trainer."
            ) from error

    def _no_loss(self, result: Tree, batch: Tree) -> PolytrainError:
        if self._given.function is not None:
            return PolytrainError(
                f"The loss function gave {tree.describe(result)}. Return a scalar tensor, a dict of them, or the pair "
                "(loss, outputs)."
            )
        way_out = (
            'Add "labels" to the batch, use a model with a head' if self._is_transformer else "Return a scalar"
        )
        return PolytrainError(
            f"The Trainer has no loss, and the model computed none from the batch {tree.describe(batch)}. {way_out}, "
            "or pass a loss to the Trainer."
        )

    def sums(self, outputs: Tree, targets: Tree) -> dict[str, Tensor]:
        if not isinstance(outputs, Computed):
            return {}
        weights = self.weights(targets)
        return {term: times(value, weight_of(term, weights)) for term, value in outputs.terms.items()}

    def weights(self, targets: Tree) -> Weights:
        # No RowCount, as the plan may not know what a collate function makes of its samples.
        rows, given = sizes.rows(targets), self._given
        if given.mean_over is not None:
            own = given.mean_over(targets)
        else:
            finding = self.finding or denominators.NOTHING
            own = UNDIVIDED if given.reduction == "sum" else denominators.weights_of(finding, targets, rows)
        return {PENALTY: rows} | (dict(own) if isinstance(own, Mapping) else {"": _count(own)})

    def for_metrics(self, computed: Computed, batch: Tree, metric: Any) -> tuple[Tree, Tree]:
        """Unless other parts are picked, a model that gives logits is scored by those, beside their labels."""
        outputs, targets = computed.outputs, batch[1] if _is_pair(batch) else batch
        found = self.finding.by_term.get("") if self.finding else None
        shifted = found if found and (found.is_shifted or found.start is not None) else None
        if hasattr(metric, "picked"):
            if shifted and metric.picked == ("logits", shifted.part) and isinstance(outputs, Mapping):
                return {"logits": shifted.logits(outputs["logits"], batch)}, {
                    shifted.part: shifted.labels(batch)
                }
            return outputs, targets
        logits: Any = outputs.get("logits") if isinstance(outputs, Mapping) else outputs
        labels = targets.get("labels", targets.get("label")) if isinstance(targets, Mapping) else targets
        if not hasattr(logits, "shape") or labels is None:
            return outputs, targets
        if shifted:
            logits, labels = shifted.logits(logits, batch), shifted.labels(batch)
        is_by_token = self._is_transformer and len(logits.shape) == 3 and len(labels.shape) == 2
        return ops.moveaxis(logits, -1, 1) if is_by_token and getattr(
            metric, "classes_second", False
        ) else logits, labels


def times(mean: Tensor, count: Any) -> Tensor:
    """The sum behind a mean. A mean over nothing is NaN, and its sum is zero."""
    if isinstance(count, (int, float)):
        return mean if count == UNDIVIDED else mean * count
    return ops.where(count > 0, mean, 0.0) * ops.astype(count, mean.dtype)


def _count(value: Any) -> Any:
    if len(getattr(value, "shape", () if isinstance(value, (int, float)) else "?")):
        raise PolytrainError(f"mean_over gave {tree.describe(value)}. Return one number, such as mask.sum().")
    return value


def _split(result: Any) -> tuple[dict[str, Tensor], Tree]:
    """The terms of the loss, and the outputs beside them."""
    if _is_scalar(result):
        return {"": result}, None
    if (
        isinstance(result, Mapping)
        and result
        and all(map(_is_scalar, result.values()))
        and "loss" not in result
    ):
        return dict(result), None
    loss = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", None)
    if loss is not None:
        return {"": loss}, result if len(tree.leaves(result)) != 1 else None
    if isinstance(result, tuple):
        found = [
            (at, terms)
            for at, own in enumerate(result)
            for terms, rest in [_split(own)]
            if terms and rest is None
        ]
        if len(found) > 1:
            raise PolytrainError(
                f"{tree.describe(result)} holds several scalars, and does not tell which is the loss. Return a dict with "
                'the key "loss", or pass loss=lambda model, batch: ... to say.'
            )
        for at, terms in found:
            rest = result[:at] + result[at + 1 :]
            return terms, rest[0] if len(rest) == 1 else rest or None
    return {}, result


def _is_scalar(value: Any) -> bool:
    return hasattr(value, "shape") and not len(value.shape)


def _is_pair(batch: Tree) -> bool:
    return isinstance(batch, tuple) and len(batch) == 2


def _as_keywords(batch: Tree, model: Any) -> dict[str, Any]:
    """A batch as Transformers' models take it. Its data sets call the labels "label"."""
    if _is_pair(batch):
        inputs, labels = batch
        batch = {
            **(inputs if isinstance(inputs, Mapping) else {model.main_input_name: inputs}),
            "labels": labels,
        }
    if not isinstance(batch, Mapping):
        raise PolytrainError(
            f"A Transformers model needs a dict of its arguments, or the pair (inputs, labels), and the batch is "
            f"{tree.describe(batch)}. Give it one of those."
        )
    return {"labels" if key == "label" and "labels" not in batch else key: own for key, own in batch.items()}


def _parameters(function: Callable[..., Any]) -> list[str]:
    try:
        return list(inspect.signature(getattr(function, "forward", function)).parameters)
    except (TypeError, ValueError):
        return []


def takes_model(function: Callable[..., Any]) -> bool:
    return _parameters(function)[:1] in (["model"], ["models"], ["net"], ["network"], ["module"])
