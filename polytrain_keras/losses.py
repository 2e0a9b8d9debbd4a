"""Keras's losses, with its order of arguments, its masks and its reductions."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import keras

from polytrain import ops
from polytrain.data.loading.sample_weights import aligned_weights, weighed
from polytrain.errors import PolytrainError
from polytrain.losses.base import UNDIVIDED, Count, Loss, Weights, row_count
from polytrain.losses.broadcasting import aligned
from polytrain.nn import sizes
from polytrain.ops import Tensor
from polytrain.utils import tree
from polytrain.utils.tree import Tree
from polytrain_keras import mask_of

# Keras's own losses whose targets do not have the shape of the outputs.
_OVER_LABELS = ("sparse", "ctc", "circle")
_COUPLING = ("dice", "tversky", "circle")


def adopt(function: object) -> Loss | None:
    return KerasLoss(function) if isinstance(function, keras.Loss) or _built_in(function) else None


def _built_in(function: Any) -> Any:
    """The function of Keras's own that computes this loss, if one does."""
    if isinstance(function, partial):
        function = function.func
    elif isinstance(function, keras.Loss) and type(function).call.__module__.startswith("keras."):
        function = getattr(function, "fn", None)
    return function if (getattr(function, "__module__", None) or "").startswith("keras.") else None


class KerasLoss(Loss):
    """The loss's own reduction is passed by, as that knows nothing of micro-batches and divides by the replicas.

    Without a reduction, Keras's `fit` follows the gradient of the sum, and so does this.
    """

    def __init__(self, function: Any, may_couple: bool = True) -> None:
        self.function = function
        name = getattr(_built_in(function), "__name__", None)
        self._couples_rows = may_couple and (name is None or name in _COUPLING)
        self._kind = name or ""
        self._elementwise = None if name is None or name.startswith(_OVER_LABELS) else name
        self._values: Callable[..., Tree] = function
        self._name = getattr(function, "__name__", type(function).__name__)
        if not isinstance(function, keras.Loss):
            self._values = partial(_with_equal_ranks, function)
        elif type(function).__call__ is keras.Loss.__call__:
            self._values = function.call

    @property
    def is_opaque(self) -> bool:
        return self._couples_rows

    @property
    def single_score_is_logit(self) -> bool | None:
        is_binary = self._kind in ("binary_crossentropy", "binary_focal_crossentropy")
        return self._options.get("from_logits", False) if is_binary else None

    @property
    def _options(self) -> Mapping[str, Any]:
        return getattr(self.function, "_fn_kwargs", None) or getattr(self.function, "keywords", {})

    @property
    def _is_summed(self) -> bool:
        return getattr(self.function, "reduction", "mean") in ("sum", "none", None)

    def _divides_by(self, sample_weight: Tree) -> bool:
        return (
            sample_weight is not None and getattr(self.function, "reduction", "") == "mean_with_sample_weight"
        )

    def sums(self, outputs: Tree, targets: Tree, sample_weight: Tree = None) -> dict[str, Tensor]:
        if sample_weight is not None and self._values is self.function:
            raise PolytrainError(
                f"The loss {self._name} overrides __call__, so polytrain cannot tell how it takes sample weights. "
                "Override call, and return a value for each row."
            )
        terms = self._terms(outputs, targets).items()
        return {term: self._sum(*pair, outputs, targets, sample_weight) for term, pair in terms}

    def _sum(
        self, values: Tensor, mask: Tensor | None, outputs: Tree, targets: Tree, sample_weight: Tree
    ) -> Tensor:
        if hasattr(sample_weight, "shape") and not len(values.shape):
            # Keras gives a value that is reduced already to each row.
            values = values * ops.astype(ops.ones_like(sample_weight), values.dtype)
        weighted = weighed(values, sample_weight, self._name)
        total = ops.sum(weighted if mask is None else ops.where(mask, weighted, 0.0))
        if self._is_summed or self._divides_by(sample_weight) or mask_of(outputs) is not None:
            return total
        return total * sizes.factor(self.weights(targets), total) / self._count(values, mask)

    def _count(self, values: Tensor, mask: Tensor | None, least: int = 1) -> Count:
        if mask is None:
            count = sizes.factor(sizes.count(values), values)
            return max(count, least) if isinstance(count, int) else ops.clip(count, min=least)
        return ops.clip(ops.sum(ops.where(mask, ops.ones_like(values), 0.0)), min=least)

    def _terms(self, outputs: Tree, targets: Tree) -> dict[str, tuple[Tensor, Tensor | None]]:
        """The values before any reduction, each with the mask of those that count."""
        if self._elementwise:
            fitted = aligned(outputs, targets, self._elementwise)
            # Keras evens out a last axis of 1 in its own way, on which a sum depends, and which no mask fits.
            ours, theirs = tuple(outputs.shape), tuple(targets.shape)
            is_evened = ours[:-1] == theirs or theirs[:-1] == ours
            targets = targets if is_evened and mask_of(outputs) is None else fitted
        dtype = next(leaf.dtype for leaf in tree.leaves(outputs) if "float" in str(leaf.dtype))
        found = self._values(tree.map_leaves(lambda leaf: ops.astype(leaf, dtype), targets), outputs)
        terms = found if isinstance(found, Mapping) else {"": found}
        return {term: (values, _joint_mask(outputs, values)) for term, values in terms.items()}

    def weights(self, targets: Tree) -> Weights:
        """Any number in proportion to the values will do, and the targets' size is one."""
        if self._is_summed:
            return UNDIVIDED
        first = tree.leaves(targets)[0]
        if (counted := self._counted(targets)) is not None:
            return ops.sum(counted)
        is_by_row = len(first.shape) == 1 or (self._elementwise is None and not self._kind.startswith("sparse"))
        return row_count(targets) if is_by_row else sizes.count(first)

    def _counted(self, targets: Tree) -> Tensor | None:
        """Where the labels are not of `ignore_class`, if the loss has one."""
        ignored = self._options.get("ignore_class")
        return None if ignored is None else ops.astype(tree.leaves(targets)[0], "int64") != ignored

    def masked_weights(self, outputs: Tree, targets: Tree, sample_weight: Tree) -> Weights:
        if self._divides_by(sample_weight):
            mask = self._counted(targets)
            if mask_of(outputs) is not None:
                [(_, mask)] = self._terms(outputs, targets).values()
            weights = ops.astype(sample_weight, "float64")
            if mask is not None:
                weights = ops.where(mask, aligned_weights(weights, mask, self._name), 0.0)
            return ops.sum(weights)
        if self._is_summed or mask_of(outputs) is None:
            return self.weights(targets)
        terms = self._terms(outputs, targets).items()
        return {term: self._count(*pair, least=0) for term, pair in terms}


def _with_equal_ranks(function: Callable[..., Tree], targets: Tree, outputs: Tree) -> Tree:
    """As `compile` wraps a function: a last axis of 1 that only one side has is evened out."""
    if hasattr(outputs, "shape") and hasattr(targets, "shape"):
        targets, outputs = _evened(targets, outputs)
        outputs, targets = _evened(outputs, targets)
    return function(targets, outputs)


def _evened(longer: Tensor, shorter: Tensor) -> tuple[Tensor, Tensor]:
    if len(longer.shape) != len(shorter.shape) + 1 or longer.shape[-1] != 1:
        return longer, shorter
    if len(shorter.shape) == 1:
        return longer, ops.expand_dims(shorter, -1)
    return ops.squeeze(longer, -1), shorter


def _joint_mask(outputs: Tree, values: Tensor) -> Tensor | None:
    masks = [ops.astype(mask, "bool") for mask in map(mask_of, (outputs, values)) if mask is not None]
    if not masks:
        return None
    mask = masks[0] if len(masks) == 1 else masks[0] & masks[1]
    for _ in range(len(values.shape) - len(mask.shape)):
        mask = ops.expand_dims(mask, -1)
    if len(mask.shape) == len(values.shape):
        return mask
    # A scalar is taken to have dealt with the mask itself.
    if len(values.shape):
        raise PolytrainError(
            f"The outputs have a mask of shape {tuple(mask.shape)} and the loss gives values of shape "
            f"{tuple(values.shape)}, so padding would not be left out. Return one value for each position, or a "
            "scalar that leaves it out."
        )
    return None
