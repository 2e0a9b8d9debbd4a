"""torch's own losses, whose means have known denominators."""

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from polytrain import ops
from polytrain.data.loading.sample_weights import weighed
from polytrain.losses.base import UNDIVIDED, Loss, Weights
from polytrain.losses.broadcasting import aligned
from polytrain.losses.functions import options_of
from polytrain.utils.labels import check_labels
from polytrain.utils.tree import Tree

# Each class of torch.nn, with its function in torch.nn.functional.
_OVER_LABELS = {"CrossEntropyLoss": "cross_entropy", "NLLLoss": "nll_loss"}
_OVER_ELEMENTS = {
    "BCELoss": "binary_cross_entropy",
    "BCEWithLogitsLoss": "binary_cross_entropy_with_logits",
    "HingeEmbeddingLoss": "hinge_embedding_loss",
    "HuberLoss": "huber_loss",
    "KLDivLoss": "kl_div",
    "L1Loss": "l1_loss",
    "MSELoss": "mse_loss",
    "PoissonNLLLoss": "poisson_nll_loss",
    "SmoothL1Loss": "smooth_l1_loss",
    "SoftMarginLoss": "soft_margin_loss",
}


def adopt(function: object) -> Loss | None:
    """For a module, a subclass that keeps its `forward`, the function behind it, or a `partial` of that."""
    if {"size_average", "reduce"} & options_of(function).keys():
        return None
    plain = function.func if isinstance(function, partial) else function
    forward = getattr(type(function), "forward", None)
    for kind, name in (_OVER_LABELS | _OVER_ELEMENTS).items():
        if plain is getattr(nn.functional, name) or forward is getattr(nn, kind).forward:
            return _OverLabels(function, kind) if kind in _OVER_LABELS else _OverElements(function, kind)
    return None


def _beside(weight: Tensor, other: Tensor) -> Tensor:
    """A function's class weights stay on the host, and are sent to the device once."""
    if weight.is_cpu and not other.is_cpu and not weight.requires_grad:
        return ops.asarray(weight, like=other, dtype=weight.dtype)
    return weight.to(other.device)


class _TorchLoss(Loss):
    def __init__(self, function: Any, name: str) -> None:
        self.function, self._name = function, name

    @property
    def _reduction(self) -> str:
        return options_of(self.function).get("reduction", "mean")


class _OverLabels(_TorchLoss):
    """The mean leaves ignored labels out, and counts each other label by its class's weight."""

    def _options(self) -> dict[str, Any]:
        options = options_of(self.function)
        known = {key: options[key] for key in ("ignore_index", "label_smoothing") if key in options}
        return known | {"weight": getattr(self.function, "weight", options.get("weight"))}

    def sums(self, outputs: Tree, targets: Tree, sample_weight: Tree = None) -> dict[str, Tensor]:
        options = self._options()
        if options["weight"] is not None:
            options["weight"] = _beside(options["weight"], outputs).to(outputs.dtype)
        function = getattr(nn.functional, _OVER_LABELS[self._name])
        labels = targets if targets.is_floating_point() else targets.long()
        if sample_weight is not None:
            errors = function(outputs, labels, reduction="none", **options)
            return {"": ops.sum(weighed(errors, sample_weight, self._name))}
        reduction = "none" if self._reduction == "none" else "sum"
        return {"": function(outputs, labels, reduction=reduction, **options)}

    def weights(self, targets: Tree) -> Weights:
        if self._reduction == "sum":
            return UNDIVIDED
        if targets.is_floating_point():
            return targets.shape[0] * math.prod(targets.shape[2:])
        options = self._options()
        counted = targets.long() != options.get("ignore_index", -100)
        if options["weight"] is None:
            return ops.sum(counted)
        weights = _beside(options["weight"], targets)[targets.long() * counted] * counted
        return ops.sum(ops.astype(weights, "float64"))

    def check(self, outputs: Tree, targets: Tree) -> None:
        if hasattr(outputs, "shape") and hasattr(targets, "shape") and targets.dtype.kind != "f":
            ignored = options_of(self.function).get("ignore_index", -100)
            check_labels(targets, outputs.shape[1] if outputs.ndim > 1 else 1, ignored, self._name)


class _OverElements(_TorchLoss):
    """The mean is over all elements, so a batch of longer rows counts for more."""

    @property
    def single_score_is_logit(self) -> bool | None:
        return {"BCELoss": False, "BCEWithLogitsLoss": True}.get(self._name)

    def sums(self, outputs: Tree, targets: Tree, sample_weight: Tree = None) -> dict[str, Tensor]:
        fitted = aligned(outputs, targets, self._name)
        fitted = fitted if fitted.is_complex() else fitted.to(outputs.dtype)
        if sample_weight is not None:
            return {"": ops.sum(weighed(self._unreduced()(outputs, fitted), sample_weight, self._name))}
        value = self.function(outputs, fitted)
        return {"": value if self._reduction == "sum" else value * self.weights(targets)}

    def _unreduced(self) -> Callable[..., Tensor]:
        if not hasattr(self.function, "reduction"):
            return partial(self.function, reduction="none")
        module = copy.copy(self.function)
        module.reduction = "none"
        return module

    def weights(self, targets: Tree) -> Weights:
        if self._reduction == "sum":
            return UNDIVIDED
        if self._reduction == "batchmean" or len(getattr(targets, "shape", ())) < 2:
            return super().weights(targets)
        return math.prod(targets.shape)
