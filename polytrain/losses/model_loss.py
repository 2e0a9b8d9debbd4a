"""A loss that the model computes itself, or that a function computes from the model and a whole batch."""

import copy
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from polytrain.errors import PolytrainError, require_choice
from polytrain.losses import reductions
from polytrain.losses.base import PENALTY, Count, Joined, Loss, Weights, times, weight_of
from polytrain.losses.conventions import Conventions
from polytrain.losses.counts import Confidence
from polytrain.losses.functions import MeanOver, UserLoss, argument_names
from polytrain.native.calling import Caller
from polytrain.native.models import ModelInterface
from polytrain.nn import sizes
from polytrain.nn.twins import Built
from polytrain.ops import Tensor
from polytrain.utils import tree
from polytrain.utils.tree import Tree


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
        function: Callable[..., Tree] | None = None,
        *,
        mean_over: MeanOver | Literal["rows"] | None = None,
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
    counts: dict[str, Count | None] | None = None
    """In evaluation, what each term was seen to be a mean over."""


class ModelLoss(UserLoss):
    """An `OwnLoss` as one Trainer runs it. Its targets are the whole batch."""

    dicts_only = False
    """Whether any batch but a dict is inputs and targets, and gives no loss."""

    def __init__(
        self, given: OwnLoss, model: ModelInterface, conventions: Conventions, has_metrics: bool
    ) -> None:
        self._given, self._conventions, self._has_metrics = given, conventions, has_metrics
        self._mean_over, self.has_function = given.mean_over, given.function is not None
        # A detector's authors train it with one loss for each replica.
        is_detector = model.is_detector and not self.has_function
        self.is_stated = given.mean_over is not None or given.reduction == "sum" or is_detector
        self._supplied = model.supplied_arguments()
        self._caller = Caller(model.root, self._supplied)
        self._takes_mode = given.function is not None and "training" in argument_names(given.function)
        if self.has_function and self._supplied and not self._takes_mode:
            raise PolytrainError(
                "The model takes `training`, and the loss function is not told it. Write it as "
                "loss(model, batch, training), and pass that on."
            )

    @property
    def is_opaque(self) -> bool:
        return not (self.is_stated or (self.counts and self.counts.confidence is Confidence.CERTAIN))

    def compute(self, built: Built, batch: Tree) -> Computed:
        """Run the model. A strategy calls this in place of the network."""
        is_watching = self.is_watching and self.counts is None
        with reductions.watching(is_watching or (self.is_opaque and not built.training)) as seen:
            terms, outputs = _split(built.run(lambda: self._call(built, batch), not self._has_metrics))
        if is_watching:
            self.counts = seen.counts(terms, batch)
        if not terms and (built.training or self.has_function or not self._has_metrics):
            raise self._no_loss(outputs, batch)
        if isinstance(built, ModelInterface) and terms and (penalty := built.penalty()) is not None:
            terms[PENALTY] = penalty
        if built.training:
            return Computed(terms, None)
        if self._has_metrics and outputs is None:
            outputs = built.network(batch[0] if is_pair(batch) else batch)
        counted = {term: seen.count_of(value) for term, value in terms.items()} if self.is_opaque else None
        return Computed(terms, outputs if self._has_metrics else None, counted)

    def _call(self, built: Built, batch: Tree) -> Tree:
        if (function := self._given.function) is not None:
            # It may pop the labels, which are counted afterwards.
            batch = copy.copy(batch) if isinstance(batch, dict) else batch
            return function(built.root, batch, **{"training": built.training} if self._takes_mode else {})
        if self._conventions.computes_loss:
            return built.root(**self._conventions.as_keywords(batch))
        try:
            return self._caller.spread(built.root, batch, **dict.fromkeys(self._supplied, built.training))
        except Exception as error:
            if self._caller.takes_several:
                raise
            raise PolytrainError(
                f"fit needs a loss. Without one the model gets the whole batch, {tree.describe(batch)}, to compute its "
                f"own, and {type(built.root).__name__} failed on that. Pass a loss to the Trainer."
            ) from error

    def _no_loss(self, result: Tree, batch: Tree) -> PolytrainError:
        if self.has_function:
            return PolytrainError(
                f"The loss function gave {tree.describe(result)}. Return a scalar tensor, a dict of them, or the pair "
                "(loss, outputs)."
            )
        with_labels = 'Add "labels" to the batch, use a model with a head'
        return PolytrainError(
            f"The Trainer has no loss, and the model computed none from the batch {tree.describe(batch)}. "
            f"{with_labels if self._conventions.computes_loss else 'Return a scalar'}, or pass a loss to the Trainer."
        )

    def sums(self, outputs: Tree, targets: Tree) -> dict[str, Tensor]:
        if not isinstance(outputs, Computed):
            return {}
        weights = self.weights(targets)
        return {term: times(value, weight_of(term, weights)) for term, value in outputs.terms.items()}

    def weights(self, targets: Tree) -> Weights:
        # No RowCount, as the plan may not know what a collate function makes of its samples.
        rows = sizes.rows(targets)
        if type(targets) is Joined:
            return rows
        weights = self._counted(targets, rows, self._given.reduction == "sum")
        return {PENALTY: rows} | (weights if isinstance(weights, dict) else {"": weights})

    def for_metric(self, outputs: Tree, batch: Tree, picked: tuple[object, object] | None) -> tuple[Tree, Tree]:
        """Unless other parts are `picked`, a model that gives logits is scored by those, beside their labels."""
        targets = batch[1] if is_pair(batch) else batch
        found = self.counts.by_term.get("") if self.counts else None
        shift = found if found and (found.is_shifted or found.start is not None) else None
        if picked is not None:
            if shift and picked == ("logits", shift.part) and isinstance(outputs, Mapping):
                return {"logits": shift.logits(outputs["logits"], batch)}, {shift.part: shift.labels(batch)}
            return outputs, targets
        logits = outputs.get("logits") if isinstance(outputs, Mapping) else outputs
        labels = targets.get("labels", targets.get("label")) if isinstance(targets, Mapping) else targets
        if not hasattr(logits, "shape") or labels is None:
            return outputs, targets
        return (shift.logits(logits, batch), shift.labels(batch)) if shift else (logits, labels)


def _split(result: Tree) -> tuple[dict[str, Tensor], Tree]:
    """The terms of the loss, and the outputs beside them."""
    if _is_scalar(result):
        return {"": result}, None
    is_dict = isinstance(result, Mapping)
    if is_dict and result and "loss" not in result and all(map(_is_scalar, result.values())):
        return dict(result), None
    if (loss := result.get("loss") if is_dict else getattr(result, "loss", None)) is not None:
        return {"": loss}, result if len(tree.leaves(result)) != 1 else None
    parts = map(_split, result) if isinstance(result, tuple) else ()
    found = [(at, terms) for at, (terms, rest) in enumerate(parts) if terms and rest is None]
    if not found:
        return {}, result
    if len(found) > 1:
        raise PolytrainError(
            f"{tree.describe(result)} holds several scalars, and does not tell which is the loss. Return a dict with "
            'the key "loss", or pass loss=lambda model, batch: ... to say.'
        )
    [(at, terms)] = found
    rest = result[:at] + result[at + 1 :]
    return terms, rest[0] if len(rest) == 1 else rest or None


def _is_scalar(value: object) -> bool:
    return hasattr(value, "shape") and not len(value.shape)


def is_pair(batch: Tree) -> bool:
    """Whether a whole batch is inputs and targets."""
    return isinstance(batch, tuple) and len(batch) == 2
