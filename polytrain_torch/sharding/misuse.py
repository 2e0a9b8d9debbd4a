"""Notices code that is right for whole weights, and would silently do something else to sharded ones."""

import re
from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode

from polytrain.errors import PolytrainError
from polytrain.utils.tree import Tree

OUTSIDE_ITS_BLOCK = (
    "A sharded weight is used outside the forward pass of its block, where only some of its rows are at hand. Use it "
    "inside, or name other blocks with FSDP(blocks=[...]). For a penalty on all weights, use weight_decay. A hook "
    "may change a whole weight in place, number by number."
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
_TO_PYTHON = (Tensor.item, Tensor.__float__, Tensor.__int__)


class _Replaced(Parameter):
    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Tree], types: object, args: Tree = (), kwargs: Tree = None
    ) -> Tree:
        named = getattr(function, "__self__", None) if function.__name__ == "__get__" else function
        if getattr(named, "__name__", None) in _DESCRIPTIONS:
            return Parameter.__torch_function__(function, types, args, kwargs or {})
        path = next(
            (argument.__dict__["path"] for argument in args if isinstance(argument, _Replaced)), "a weight"
        )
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


class _Guarded(DTensor):
    """A sharded weight, or what was computed from one. torch would let these two uses of it pass."""

    __slots__ = ()

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Tree], types: object, args: Tree = (), kwargs: Tree = None
    ) -> Tree:
        with torch._C.DisableTorchFunctionSubclass():
            first = args[0] if args and isinstance(args[0], DTensor) else None
            if function in _TO_PYTHON and not all(place.is_replicate() for place in args[0].placements):
                raise PolytrainError(
                    "A number is read from a sharded weight or its gradient, where only some of its rows are at hand. "
                    "Read it inside its block, from trainer.weights(), or on all processes with full_tensor().item()."
                )
            version = first._version if isinstance(first, _FalseView) else None
            try:
                result = function(*args, **kwargs or {})
            except RuntimeError as error:
                if re.search("DTensor|sharding strategy|placement", str(error)):
                    raise PolytrainError(OUTSIDE_ITS_BLOCK) from error
                raise
            if version is not None and args[0]._version != version:
                raise PolytrainError(
                    "Some rows of a sharded weight are picked and changed, which changes only a copy of them. Change "
                    'the whole weight in place, number by number, or use strategy="ddp".'
                )
            for part in result if type(result) is tuple else (result,):
                if type(part) is DTensor:
                    part.__class__ = _FalseView if first is not None and _is_false(part, first) else _Guarded
            return result


class _FalseView(_Guarded):
    """It is a view by name, but its rows were gathered into new memory."""

    __slots__ = ()


def _is_false(view: DTensor, source: DTensor) -> bool:
    if view._local_tensor.untyped_storage() is source._local_tensor.untyped_storage():
        return isinstance(source, _FalseView)
    return view._base is not None


class _Gathered(Parameter):
    """A whole weight, while its block runs. torch would not count a change through `data`."""

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if not value.is_set_to(self):
            raise changed_in_pass(self.__dict__["path"])


def count_changes(path: str, gathered: Tensor) -> None:
    """From now on, each change of this weight shows in its `_version`."""
    gathered.__dict__["path"] = path
    gathered.__class__ = _Gathered


def changed_in_pass(path: str) -> PolytrainError:
    return PolytrainError(
        f"The model or its loss changes {path} while it runs. Under FSDP that changes only a gathered copy, and is "
        'lost. Change it in a hook\'s after_step, keep it in a buffer, or use strategy="ddp".'
    )


class Watched:
    """The sharded parameters. To assign to the `data` of one leaves its shard as it was."""

    def __init__(self, sharded: Mapping[str, Tensor]) -> None:
        self._known = [(name, weight, weight.untyped_storage()) for name, weight in sharded.items()]
        for parameter in sharded.values():
            parameter.__class__ = _Guarded

    def require_untouched(self) -> None:
        for name, weight, storage in self._known:
            require_no_gradient_hooks(name, weight)
            if weight.untyped_storage() is not storage:
                raise PolytrainError(
                    f"The data of {name} was assigned to, which does not change its shards. Change it in place, as in "
                    "weight.data.copy_(new)."
                )


class FirstPass(TorchFunctionMode):
    """A gradient of a gradient would crash."""

    def __torch_function__(
        self, func: Callable[..., Tree], types: object, args: Tree = (), kwargs: Tree = None
    ) -> Tree:
        if (kwargs or {}).get("create_graph"):
            raise PolytrainError(
                'A gradient of a gradient needs weights that FSDP has freed by then. Use strategy="ddp".'
            )
        return func(*args, **kwargs or {})
