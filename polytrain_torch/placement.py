"""Puts on the device what the user gave beside the model: the modules and tensors of losses, steps and metrics."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakTensorKeyDictionary

from polytrain.native.loss_weights import parts_of
from polytrain.step.program import Program

_MODULES_OWN = frozenset(vars(Module()))
_MOST_ITEMS = 1000
"""A longer list holds data."""
_WRITING = (Tensor.__setitem__, Tensor.copy_)


class Placement:
    """A module that they hold goes to the device, as the model does.

    Anything else may be meant to stay where it is, as the data is that a function refers to for its length. So a plain
    tensor, or a module that only a function's body refers to, moves when an operation first mixes it with a tensor on
    the device, where torch would raise.
    """

    def __init__(self, program: Program, device: torch.device) -> None:
        self._program, self._device = program, device
        self._waiting = WeakTensorKeyDictionary()
        """For each tensor that is elsewhere, those that move when it meets the device."""

    def apply(self) -> None:
        program, self._waiting = self._program, WeakTensorKeyDictionary()
        reducing = [metric for metric in program.metrics.values() if hasattr(metric, "reduce")]
        for part, is_held in _parts([program.loss, program.step, *reducing]):
            if not (elsewhere := [tensor for tensor in _tensors_of(part) if tensor.device != self._device]):
                continue
            if isinstance(part, Module) and is_held:
                part.to(self._device)
            elif program.compile is True:
                move(elsewhere, self._device)
            else:
                self._waiting.update((tensor, elsewhere) for tensor in elsewhere)

    def on_use(self) -> AbstractContextManager[Any]:
        """Surrounds a pass."""
        return _MovingOnUse(self._waiting, self._device) if self._waiting else nullcontext()


def is_on(module: Module, device: torch.device) -> bool:
    return all(tensor.device == device for tensor in _tensors_of(module))


def move(tensors: list[Tensor], device: torch.device) -> None:
    """In place, so that all who hold them follow."""
    for tensor in tensors:
        tensor.data = tensor.data.to(device)


def _tensors_of(part: Any) -> list[Tensor]:
    if isinstance(part, Module):
        return list(chain(part.parameters(), part.buffers()))
    return [part] if isinstance(part, Tensor) else []


def _parts(roots: list[Any]) -> Iterator[tuple[Any, bool]]:
    """Each with whether attributes alone lead to it. Those come first."""
    held, referred, seen = list(roots), list[Any](), set[int]()
    while held or referred:
        is_held = bool(held)
        if id(part := (held or referred).pop()) in seen:
            continue
        seen.add(id(part))
        yield part, is_held
        if isinstance(part, (list, tuple, dict)) and len(part) > _MOST_ITEMS:
            continue
        if isinstance(part, FunctionType):
            # Helpers in its own file are followed, and a library's are not.
            referred += [
                value
                for _, value in parts_of(part)
                if not isinstance(value, FunctionType) or value.__globals__ is part.__globals__
            ]
        elif isinstance(part, Module):
            (held if is_held else referred).extend(part.children())
            referred += [value for name, value in vars(part).items() if name not in _MODULES_OWN]
            referred.append(vars(type(part)).get("forward"))
        else:
            values = vars(part).values() if hasattr(part, "reduce") and hasattr(part, "merge") else ()
            (held if is_held else referred).extend([*values, *(value for _, value in parts_of(part))])
            referred += [getattr(type(part), name, None) for name in ("__call__", "sums", "weights", "reduce")]


class _MovingOnUse(TorchFunctionMode):
    def __init__(self, waiting: WeakTensorKeyDictionary, device: torch.device) -> None:
        super().__init__()
        self._waiting, self._device = waiting, device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # A tensor on the host may be there to take values from the device.
        operands = tree_leaves((args[1:] if func in _WRITING and args[0].is_cpu else args, kwargs))
        operands = [leaf for leaf in operands if isinstance(leaf, Tensor)]
        sources = [source for operand in operands for source in self._waiting.get(operand, ())]
        if sources and any(operand.device == self._device for operand in operands):
            move(sources, self._device)
            args, kwargs = tree_map_only(Tensor, self._moved, (args, kwargs))
            for tensor in sources:
                self._waiting.pop(tensor, None)
            return func(*args, **kwargs)
        result = func(*args, **kwargs)
        for leaf in tree_leaves(result) if sources else ():
            if isinstance(leaf, Tensor) and leaf.device != self._device:
                self._waiting.setdefault(leaf, sources)
        return result

    def _moved(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device) if tensor in self._waiting else tensor
