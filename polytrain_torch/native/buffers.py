"""Undoes what a forward pass did to a `torch.nn.Module`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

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


class BufferBackup(Backup):
    """Also undoes what a skipped step did to a model's own buffers, such as a queue or a codebook.

    The first step shows which of them change, so that constant tables are not copied at every step.
    """

    def __init__(self, root: Module, tensors: dict[str, Tensor], statistics: Iterable[Tensor]) -> None:
        statistics = list(statistics)
        super().__init__(statistics)
        known, self._tensors = set(map(id, statistics)), tensors
        self._slots = [
            _Slot(module, key, [name for name, tensor in tensors.items() if tensor is buffer])
            for module in root.modules()
            for key, buffer in module._buffers.items()
            if buffer is not None and arrays.is_dense(buffer) and id(buffer) not in known
        ]
        self._is_first = True

    def take(self) -> None:
        super().take()
        self._before = [slot.module._buffers[slot.key] for slot in self._slots]
        self.saved += [None if buffer is None else buffer.detach().clone() for buffer in self._before]

    @torch.no_grad()
    def restore(self, unless: Tensor | None = None) -> None:
        super().restore(unless)
        changed = []
        for slot, before, saved in zip(self._slots, self._before, self.saved[len(self._groups) :], strict=True):
            now = slot.module._buffers[slot.key]
            if self._is_first and now is before and _is_unchanged(now, saved):
                continue
            changed.append(slot)
            self.replaces_buffers |= now is not before
            if now is None or saved is None or (now.shape, now.dtype) != (saved.shape, saved.dtype):
                continue
            chosen = saved if unless is None else torch.where(unless, now, saved)
            if now is before:
                now.copy_(chosen)
            else:
                slot.module._buffers[slot.key] = chosen
                self._tensors.update(dict.fromkeys(slot.names, chosen))
        self._slots, self._is_first = changed, False


def _is_unchanged(now: Tensor, saved: Tensor) -> bool:
    now, saved = arrays.for_numpy(now), arrays.for_numpy(saved)
    return now.shape == saved.shape and bool(((now == saved) | ((now != now) & (saved != saved))).all())
