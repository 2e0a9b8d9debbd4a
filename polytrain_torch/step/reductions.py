"""Reports torch's operations on scalars to `polytrain.losses.reductions`."""

import sys
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from polytrain.losses.base import UNDIVIDED, Loss
from polytrain.losses.counts import Denominator, label_candidates
from polytrain.losses.reductions import LossCall, Operation, Reduction, Reductions
from polytrain.utils.tree import Tree
from polytrain_torch import losses as torch_losses

_OPTIONS = ("weight", "ignore_index", "reduction")
_OPERATIONS: dict[str, Operation] = {
    **dict.fromkeys(("add", "radd", "iadd", "sub", "rsub", "isub"), "add"),
    **dict.fromkeys(("mul", "rmul", "imul", "neg", "to", "float", "double", "clone", "detach"), "multiply"),
    **dict.fromkeys(("div", "truediv", "itruediv", "true_divide"), "divide"),
}
_SELECTIONS = {"masked_select", "nonzero", "argwhere", "unique", "nanmean"}


class Reporting(TorchFunctionMode):
    def __init__(self, reductions: Reductions) -> None:
        super().__init__()
        self._reductions = reductions

    def __torch_function__(
        self, func: Callable[..., Tree], types: object, args: Tree = (), kwargs: Tree = None
    ) -> Tree:
        result = func(*args, **(kwargs := kwargs or {}))
        name, reductions = getattr(func, "__name__", ""), self._reductions
        if isinstance(result, Tensor) and not result.ndim and args:
            self._report(func, name.strip("_"), args, kwargs, result)
        if name in ("item", "__int__", "__float__"):
            reductions.is_separable &= reductions.of(args[0]) is None
        elif name == "__getitem__":
            reductions.is_separable &= not any(map(_is_mask, args[1] if type(args[1]) is tuple else args[1:]))
        elif name in _SELECTIONS or (name == "where" and len(args) == 1):
            reductions.is_separable = False
        return result

    def _report(self, func: Callable[..., Tree], name: str, args: Tree, kwargs: Tree, result: Tensor) -> None:
        reductions = self._reductions
        if not (isinstance(args[0], Tensor) and args[0].ndim):
            operation = "multiply" if name in ("sum", "mean") else _OPERATIONS.get(name, "other")
            return reductions.derive(operation, args, result)
        if name == "mean":
            return reductions.note(result, Reduction(args[0].numel()))
        if name in ("sum", "count_nonzero"):
            return reductions.note(result, Reduction(total=result))
        if kwargs.get("reduction") == "sum":
            return reductions.note(result, Reduction(UNDIVIDED, result))
        function = partial(func, **{key: kwargs[key] for key in _OPTIONS if key in kwargs})
        if len(args) == 2 and (loss := torch_losses.adopt(function)) is not None:
            reductions.ignores_labels |= "ignore_index" in kwargs
            finder = partial(_denominator, loss, args[1], function.keywords.get("ignore_index"))
            call = LossCall(finder, is_trusted=_caller().startswith("transformers."))
            return reductions.note(result, Reduction(loss.weights(args[1]), call=call))
        reductions.is_separable &= "reduction" in kwargs or not result.is_floating_point()
        return reductions.note(result, Reduction())


def _denominator(loss: Loss, targets: Tensor, ignored: int | None, batch: Tree) -> Denominator | None:
    """None unless the targets of a call of `loss` are a part of the batch. Only labels have an `ignored` one."""
    has_labels, seen = ignored is not None, targets.flatten()
    if has_labels and targets.is_floating_point():
        return None
    candidates = [
        Denominator(loss.weights, part, is_shifted)
        for part, leaf in label_candidates(batch)
        for is_shifted in ([False, True] if has_labels and leaf.ndim > 1 else [False])
    ]
    for candidate in candidates:
        labels = candidate.labels(batch)
        # Transformers shifts the labels, and fills the last position with the ignored label.
        is_filled = candidate.is_shifted and len(seen) == labels.numel() + labels[..., :1].numel()
        if _is_equal(labels.flatten(), seen) or (is_filled and _start_of(labels, seen) == 0):
            return candidate
    # A prompt that is learned puts ignored labels in front.
    for candidate in candidates if has_labels else ():
        labels = candidate.labels(batch)
        if _is_equal(labels[labels != ignored], seen[seen != ignored]):
            return candidate._replace(start=_start_of(labels, seen))
    return None


def _start_of(labels: Tensor, seen: Tensor) -> int | None:
    """Where the labels stand in each row of those that the loss saw."""
    if labels.ndim < 2 or len(seen) % labels[..., :1].numel():
        return None
    rows, length = seen.view(*labels.shape[:-1], -1), labels.shape[-1]
    starts = range(rows.shape[-1] - length + 1)
    return next((start for start in starts if _is_equal(labels, rows[..., start : start + length])), None)


def _is_equal(labels: Tensor, seen: Tensor) -> bool:
    return labels.shape == seen.shape and bool((labels.to(seen) == seen).all())


def _is_mask(index: object) -> bool:
    return isinstance(index, Tensor) and index.dtype == torch.bool


def _caller() -> str:
    """The module whose code has called torch."""
    frame = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(("torch.", "polytrain_torch.")):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__"))
