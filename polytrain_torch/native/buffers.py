"""Undoes what a forward pass did to a `torch.nn.Module`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from polytrain_torch import arrays
from polytrain_torch.copies import Backup

# A forward pass seldom writes to a parameter, and a large model may have no room for a copy of them all.
_MOST_PARAMETER_BYTES = 2**28


@contextmanager
def preserved(root: Module, attributes: bool = True) -> Iterator[None]:
    """Puts back the buffers, and with them the plain attributes, which may describe a buffer that is a cache."""
    modules = [own for own in root.modules() if not isinstance(own, torch.jit.ScriptModule)]
    held = [(own, dict(vars(own)), dict(own._buffers)) for own in modules]
    parameters = [own for own in root.parameters() if not is_lazy(own) and not arrays.is_sharded(own)]
    is_small = sum(own.numel() * own.element_size() for own in parameters) <= _MOST_PARAMETER_BYTES
    buffers = [own for own in root.buffers() if not is_lazy(own)]
    memory = [(own, own.data) for own in (*buffers, *parameters) if arrays.is_dense(own)]
    copies = [
        (data, data.clone()) for own, data in memory if is_small or not isinstance(own, torch.nn.Parameter)
    ]
    try:
        yield
    finally:
        for module, own_attributes, own_buffers in held:
            if attributes:
                modes = {key: value for key, value in vars(module).items() if key in ("training", "phase")}
                vars(module).clear()
                vars(module).update(own_attributes | modes)
            module._buffers.clear()
            module._buffers.update(own_buffers)
        for tensor, data in memory:
            tensor.data = data
        for data, copy in copies:
            arrays.fill(data, copy)


class _Slot(NamedTuple):
    module: Module
    key: str
    names: list[str]
    """Where it stands among the saved tensors, if it is saved."""

    @property
    def buffer(self) -> Any:
        return self.module._buffers[self.key]


class BufferBackup(Backup):
    """Also undoes what a skipped step did to a model's own buffers, such as a queue or a codebook.

    The first step shows which of them change, so that constant tables are not copied at every step.
    """

    def __init__(self, root: Module, tensors: dict[str, Tensor], statistics: Iterable[Tensor]) -> None:
        known, self._tensors = set(map(id, statistics)), tensors
        slots = [
            _Slot(module, key, [name for name, tensor in tensors.items() if tensor is buffer])
            for module in root.modules()
            for key, buffer in module._buffers.items()
            if buffer is not None and arrays.is_dense(buffer)
        ]
        self._statistics = [slot for slot in slots if id(slot.buffer) in known]
        self._slots = [slot for slot in slots if id(slot.buffer) not in known]
        self._grouped: list[Tensor] = []
        self._unchanged: list[Tensor | bool] | None = None
        super().__init__(())

    def take(self) -> None:
        # Moving a model gives it new buffers.
        statistics = [slot.buffer for slot in self._statistics]
        if not self._grouped or not all(map(is_, statistics, self._grouped)):
            self._grouped = statistics
            self._group({id(buffer): buffer for buffer in statistics if buffer is not None}.values())
        super().take()
        self._before = [slot.buffer for slot in self._slots]
        self.saved += [None if buffer is None else buffer.detach().clone() for buffer in self._before]

    @torch.no_grad()
    def restore(self, unless: Tensor | None = None) -> None:
        super().restore(unless)
        states = list(zip(self._slots, self._before, self.saved[len(self._groups) :], strict=True))
        if is_first := self._unchanged is None:
            self._unchanged = [
                slot.buffer is before and _are_equal(before, saved) for slot, before, saved in states
            ]
        for slot, before, saved in states:
            now = slot.buffer
            if now is None or saved is None or (now.shape, now.dtype) != (saved.shape, saved.dtype):
                continue
            chosen = saved if unless is None else torch.where(unless.to(now.device), now, saved.to(now.device))
            if now is before:
                # Through `data`, as a graph that the user keeps may have saved a buffer that is constant.
                arrays.fill(now.data, chosen)
            else:
                slot.module._buffers[slot.key] = chosen
                self._tensors.update(dict.fromkeys(slot.names, chosen))
        if is_first and unless is not None and unless.is_cpu:
            self.narrow()

    def narrow(self) -> None:
        if self._unchanged:
            flags, self._unchanged = arrays.all_to_host(self._unchanged), []
            self._slots = [
                slot for slot, is_constant in zip(self._slots, flags, strict=True) if not is_constant
            ]


def _are_equal(now: Tensor | None, saved: Tensor | None) -> Tensor | bool:
    if now is None or saved is None or (now.shape, now.device) != (saved.shape, saved.device):
        return now is saved
    now, saved = arrays.for_numpy(now), arrays.for_numpy(saved)
    return ((now == saved) | ((now != now) & (saved != saved))).all()
