"""Reports torch's operations on scalars to `polytrain.losses.reductions`."""

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from polytrain.losses.base import UNDIVIDED
from polytrain.losses.reductions import Call, Operation, Reduction, Reductions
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

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        name, reductions = getattr(func, "__name__", ""), self._reductions
        if isinstance(result, Tensor) and not result.ndim and args:
            self._report(func, name.strip("_"), args, kwargs, result)
        if name in ("item", "__int__", "__float__"):
            reductions.selects |= reductions.of(args[0]) is not None
        elif name == "__getitem__":
            reductions.selects |= any(map(_is_mask, args[1] if type(args[1]) is tuple else args[1:]))
        elif name in _SELECTIONS or (name == "where" and len(args) == 1):
            reductions.selects = True
        return result

    def _report(self, func: Any, name: str, args: Any, kwargs: dict[str, Any], result: Tensor) -> None:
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
            call = Call(function, args[1], _caller().startswith("transformers."))
            return reductions.note(result, Reduction(loss.weights(args[1]), call=call))
        reductions.is_linear &= "reduction" in kwargs or not result.is_floating_point()
        return reductions.note(result, Reduction())


def _is_mask(index: Any) -> bool:
    return isinstance(index, Tensor) and index.dtype == torch.bool


def _caller() -> str:
    """The module whose code has called torch."""
    frame: Any = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(("torch.", "polytrain_torch.")):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__"))
