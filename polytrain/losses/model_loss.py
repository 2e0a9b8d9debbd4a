"""A loss that the model computes itself, or that a function computes from the model and a whole batch."""

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from polytrain import ops
from polytrain.errors import PolytrainError, require_choice
from polytrain.losses import counts, reductions
from polytrain.losses.base import UNDIVIDED, Joined, Loss, Weights, times, weight_of
from polytrain.losses.separable import stated_weights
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
    out to say that the loss couples no rows, and what it is a mean over. It is then called on each micro-batch of
    each replica, and not once on the whole batch, which saves time and memory.

    Args:
        function: Returns the loss, a dict of its terms, or `(loss, outputs)` so that metrics see the outputs. If it has
            an argument named `training`, that tells training from evaluation. Without a function, the model is called
            with the batch: a dict as keywords, and a tuple as arguments.
        mean_over: A function of the batch that counts what the loss is a mean over, such as its labelled tokens. For
            several terms it may return a dict of counts. "rows" counts the rows.
        reduction: "sum" for a loss that is a plain sum over the batch.

    Example:
        >>> from polytrain import losses
        >>> loss = losses.OwnLoss(mean_over=lambda batch: batch["attention_mask"].sum())
    """

    def __init__(
        self,
        function: Callable[..., Any] | None = None,
        *,
        mean_over: Callable[[Tree], Weights] | Literal["rows"] | None = None,
        reduction: str = "mean",
    ) -> None:
        count = sizes.rows if mean_over == "rows" else mean_over
        require_choice("reduction", reduction, ["mean", "sum"])
        for name, given in (("function", function), ("mean_over", count)):
            if given is not None and not callable(given):
                raise PolytrainError(f"OwnLoss's {name} is {given!r}. Give a function, or leave it out.")
        if mean_over is not None and reduction == "sum":
            raise PolytrainError('A loss with reduction="sum" is no mean. Leave mean_over out.')
        self.function, self.mean_over, self.reduction = function, count, reduction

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
    counts: dict[str, Any] | None = None
    """In evaluation, what each term was seen to be a mean over."""


class ModelLoss(Loss):
    """An `OwnLoss` as one Trainer runs it. Its targets are the whole batch."""

    def __init__(self, given: OwnLoss, model: Any, has_metrics: bool, dicts_only: bool = False) -> None:
        self._given, self._has_metrics = given, has_metrics
        self.dicts_only = dicts_only
        """Whether any other batch is inputs and targets, and gives no loss."""
        self.counts: counts.Counts | None = None
        self.is_watching = False
        self._is_native = isinstance(model, NativeModel)
        root = model.root if self._is_native else model
        self.is_transformer = is_transformer(root)
        # A detector's authors train it with one loss for each replica.
        is_detector = self._is_native and model.is_detector and given.function is None
        self.is_stated = given.mean_over is not None or given.reduction == "sum" or is_detector
        self._caller = Caller(root, model.supplied_arguments() if self._is_native else ())
        self._takes_mode = given.function is not None and "training" in _parameters(given.function)
        if given.function and not self._takes_mode and self._is_native and model.supplied_arguments():
            raise PolytrainError(
                "The model takes `training`, and the loss function is not told it. Write it as "
                "loss(model, batch, training), and pass that on."
            )

    @property
    def _is_opaque(self) -> bool:  # type: ignore[override]
        return not (self.is_stated or (self.counts or counts.UNKNOWN).is_transformers)

    @property
    def has_function(self) -> bool:
        return self._given.function is not None

    def compute(self, built: Built, batch: Tree) -> Computed:
        """Run the model. A strategy calls this in place of the network."""
        is_watching = self.is_watching and self.counts is None
        with reductions.watching(is_watching or (self._is_opaque and not built.training)) as seen:
            terms, outputs = _split(built.run(lambda: self._call(built, batch), not self._has_metrics))
        if is_watching:
            self.counts = counts.find(terms, seen, batch)
        if not terms and (built.training or self._given.function or not self._has_metrics):
            raise self._no_loss(outputs, batch)
        if isinstance(built, NativeModel) and terms and (penalty := built.penalty()) is not None:
            terms[PENALTY] = penalty
        if built.training:
            return Computed(terms, None)
        if self._has_metrics and outputs is None:
            outputs = built.network(batch[0] if _is_pair(batch) else batch)
        counted = {term: seen.count_of(value) for term, value in terms.items()} if self._is_opaque else None
        return Computed(terms, outputs if self._has_metrics else None, counted)

    def _call(self, built: Built, batch: Tree) -> Any:
        model, function = built.root, self._given.function
        if function is not None:
            # It may pop the labels, which are counted afterwards.
            batch = copy.copy(batch) if isinstance(batch, dict) else batch
            return (
                function(model, batch, training=built.training) if self._takes_mode else function(model, batch)
            )
        if self.is_transformer:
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
            'Add "labels" to the batch, use a model with a head' if self.is_transformer else "Return a scalar"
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
        if type(targets) is Joined:
            return rows
        if given.mean_over is not None:
            weights = stated_weights(given.mean_over(targets))
        elif given.reduction == "sum":
            weights = UNDIVIDED
        else:
            weights = (self.counts or counts.UNKNOWN).weights(targets, rows)
        return {PENALTY: rows} | (weights if isinstance(weights, dict) else {"": weights})

    def for_metrics(self, computed: Computed, batch: Tree, metric: Any) -> tuple[Tree, Tree]:
        """Unless other parts are picked, a model that gives logits is scored by those, beside their labels."""
        outputs, targets = computed.outputs, batch[1] if _is_pair(batch) else batch
        found = self.counts.by_term.get("") if self.counts else None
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
        is_by_token = self.is_transformer and len(logits.shape) == 3 and len(labels.shape) == 2
        return ops.moveaxis(logits, -1, 1) if is_by_token and getattr(
            metric, "classes_second", False
        ) else logits, labels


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
