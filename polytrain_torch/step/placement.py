"""Brings to the device what the user gave beside the model: the modules and tensors of losses, steps and metrics."""

import sys
import zlib
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from polytrain.errors import PolytrainError
from polytrain.metrics.base import WrappedMetric
from polytrain.native.loss_weights import reachable
from polytrain.step.program import Program
from polytrain.utils.origins import is_polytrains
from polytrain.utils.tree import Tree
from polytrain_torch import arrays

_MOST_COPIES, _MOST_COPIED_BYTES = 64, 2**28
NO_SCOPE = nullcontext()
_IN_PLACE = ("__iadd__", "__isub__", "__imul__", "__itruediv__", "__ior__", "__iand__", "__setitem__")


class Placement:
    """A module that a loss holds goes to the device with the model.

    Anything else may be meant to stay on the host, and may live anywhere. So nothing is searched for: where an operation
    of the user's fails for mixing host tensors with the device's, they are brought over and it runs again.
    """

    def __init__(self, program: Program, device: torch.device) -> None:
        self._program, self._device = program, device
        self.copies: dict[Hashable, Tensor] = {}
        """Of host tensors, by their content."""
        parts = [
            part
            for _, part, _ in reachable([program.loss, program.step])
            if callable(part) or hasattr(part, "sums")
        ]
        parts += [metric for metric in program.metrics.values() if hasattr(metric, "reduce")]
        self._has_users_code = device.type != "cpu" and any(map(_is_users, parts))

    def apply(self) -> None:
        # A compiled step cannot try an operation again.
        takes_all = self._program.compile is True
        for _, part, is_referred in reachable(self._program.loss):
            if isinstance(part, Module) and (takes_all or not is_referred) and not is_on(part, self._device):
                part.to(self._device)

    def on_use(self) -> AbstractContextManager[object]:
        """Surrounds a call of a loss, a step or a metric."""
        return _Retrying(self._run_again) if self._has_users_code else NO_SCOPE

    def _run_again(
        self, func: Callable[..., Tree], args: Tree, kwargs: dict[str, Tree], error: RuntimeError
    ) -> Tree:
        operands = arrays.tensors_in((args, kwargs))
        on_host = [tensor for tensor in operands if tensor.is_cpu]
        if not on_host or all(tensor.device != self._device for tensor in operands):
            raise error
        if (module := _running_holder(on_host)) is not None:
            move(_tensors_of(module), self._device)
        name = getattr(func, "__name__", "")
        is_in_place = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
        for tensor in arrays.tensors_in((args[0] if is_in_place else None, kwargs.get("out"))):
            if tensor.is_cpu and _shares_memory(tensor):
                raise PolytrainError(
                    f"{name} writes values from {self._device} into a view of a tensor on the host. Put that tensor on "
                    "the device, or make it a buffer of the model or the loss."
                ) from error
            move([tensor], self._device)
        args, kwargs = tree_map_only(Tensor, self._copy, (args, kwargs))
        return func(*args, **kwargs)

    def _copy(self, tensor: Tensor) -> Tensor:
        """The user's tensor stays where it is, with whatever shares its memory."""
        if not tensor.is_cpu or tensor.requires_grad or not arrays.is_dense(tensor):
            return tensor.to(self._device)
        key = tensor.shape, tensor.dtype, zlib.crc32(arrays.for_numpy(tensor).contiguous().numpy(force=True))
        if key not in self.copies:
            while (
                len(self.copies) >= _MOST_COPIES
                or sum(old.nbytes for old in self.copies.values()) > _MOST_COPIED_BYTES
            ):
                del self.copies[next(iter(self.copies))]
            staged = tensor.contiguous().pin_memory() if self._device.type == "cuda" else tensor
            self.copies[key] = staged.to(self._device, non_blocking=staged is not tensor)
        return self.copies[key]


class _Retrying(TorchFunctionMode):
    def __init__(self, run_again: Callable[..., Tree]) -> None:
        super().__init__()
        self._run_again = run_again

    def __torch_function__(
        self, func: Callable[..., Tree], types: object, args: Tree = (), kwargs: Tree = None
    ) -> Tree:
        try:
            return func(*args, **kwargs or {})
        except RuntimeError as error:
            return self._run_again(func, args, kwargs or {}, error)


def is_on(module: Module, device: torch.device) -> bool:
    return all(tensor.device == device for tensor in _tensors_of(module))


def move(tensors: list[Tensor], device: torch.device) -> None:
    """In place, so that all who hold them follow."""
    for tensor in tensors:
        tensor.data = tensor.data.to(device)


def _is_users(part: object) -> bool:
    """A picked metric may hold one of theirs."""
    return not is_polytrains(part) or (isinstance(part, WrappedMetric) and part.picked is not None)


def _tensors_of(module: Module) -> list[Tensor]:
    return list(chain(module.parameters(), module.buffers()))


def _running_holder(tensors: list[Tensor]) -> Module | None:
    """The outermost module that is being called and has one of them, such as a teacher."""
    wanted, holder = set(map(id, tensors)), None
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        module = frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
        if isinstance(module, Module) and not wanted.isdisjoint(map(id, _tensors_of(module))):
            holder = module
    return holder


def _shares_memory(tensor: Tensor) -> bool:
    storage = tensor.untyped_storage()
    # NumPy's memory cannot be resized. The tensor and `storage` itself are two users.
    return not storage.resizable() or torch._C._storage_Use_Count(storage._cdata) > 2
