"""Notices code that is right for whole weights, and would silently do something else to sharded ones."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode

from polytrain.errors import PolytrainError

OUTSIDE_ITS_BLOCK = (
    "A sharded weight is used outside the forward pass of its block, where only some of its rows are at hand. Use it "
    "inside, or name other blocks with FSDP(blocks=[...]). For a penalty on all weights, use weight_decay."
)
_DESCRIPTIONS = (
    "shape",
    "dtype",
    "device",
    "ndim",
    "requires_grad",
    "grad",
    "numel",
    "size",
    "dim",
    "element_size",
)
_TO_PYTHON = (Tensor.item, Tensor.__float__, Tensor.__int__, Tensor.__bool__)


class _Replaced(Parameter):
    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = function.__self__ if function.__name__ == "__get__" else function
        if getattr(named, "__name__", None) in _DESCRIPTIONS:
            return Parameter.__torch_function__(function, types, args, kwargs or {})
        path = next((own.__dict__["path"] for own in args if isinstance(own, _Replaced)), "a weight")
        raise PolytrainError(
            f"Something uses {path} through a reference from before FSDP replaced it with its shards. Read it from its "
            "module each time."
        )


def retire(former: Mapping[str, Tensor]) -> None:
    """Whoever still holds one of these parameters would read old values, or write to no effect."""
    for path, old in former.items():
        if isinstance(old, Parameter):
            old.__dict__["path"] = path
            old.__class__ = _Replaced


def require_no_gradient_hooks(name: str, parameter: Tensor) -> None:
    if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
        raise PolytrainError(
            f'{name} has a gradient hook, which FSDP would never call. Remove it, or use strategy="ddp".'
        )


class Watched:
    """The sharded parameters. To assign to the `data` of one leaves its shard as it was."""

    def __init__(self, sharded: Mapping[str, Tensor]) -> None:
        self._known = [(name, own, own.untyped_storage()) for name, own in sharded.items()]

    def require_untouched(self) -> None:
        for name, own, storage in self._known:
            require_no_gradient_hooks(name, own)
            if own.untyped_storage() is not storage:
                raise PolytrainError(
                    f"The data of {name} was assigned to, which does not change its shards. Change it in place, as in "
                    "weight.data.copy_(new)."
                )


class FirstPass(TorchFunctionMode):
    """Most uses of a sharded weight outside its block fail by themselves. These give wrong numbers, or crash."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (kwargs or {}).get("create_graph"):
            raise PolytrainError(
                'A gradient of a gradient needs weights that FSDP has freed by then. Use strategy="ddp".'
            )
        if func in _TO_PYTHON and isinstance(args[0], DTensor):
            raise PolytrainError(OUTSIDE_ITS_BLOCK)
        return func(*args, **kwargs or {})
