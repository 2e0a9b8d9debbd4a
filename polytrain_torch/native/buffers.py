"""Undoes what a forward pass, a load or a move did to a `torch.nn.Module`."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from operator import is_
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.parameter import is_lazy

from polytrain_torch import arrays
from polytrain_torch.copies import Backup

# A forward pass seldom writes to a parameter, and a large model may have no room for a copy of them all.
_MOST_PARAMETER_BYTES = 2**28
_MODES = ("training", "phase")


def _snapshot(
    tables: list[dict[str, object]], tensors: Iterable[Tensor], copy: Callable[[Tensor], Tensor | None]
) -> Callable[[], None]:
    """Gives a function that puts back what the tables hold, and each tensor's memory, with the values of its `copy`."""
    contents = [dict(table) for table in tables]
    dense = (tensor for tensor in tensors if not is_lazy(tensor) and arrays.is_dense(tensor))
    # A view of its own keeps the shape of a tensor that is resized in place.
    saved = [(tensor, tensor.data, copy(tensor)) for tensor in dense if not arrays.is_sharded(tensor)]

    def restore() -> None:
        for table, content in zip(tables, contents, strict=True):
            table.clear()
            table.update(content)
        for tensor, memory, values in saved:
            tensor.data = memory
            if values is not None:
                arrays.fill(memory, values)

    return restore


def _python_modules(root: Module) -> list[Module]:
    return [module for module in root.modules() if not isinstance(module, torch.jit.ScriptModule)]


@contextmanager
def preserved(root: Module, attributes: bool = True) -> Iterator[None]:
    """Puts back the buffers, and with them the plain attributes, which may describe a buffer that is a cache."""
    modules = _python_modules(root)
    parameters = [
        weight for weight in root.parameters() if not is_lazy(weight) and not arrays.is_sharded(weight)
    ]
    is_small = sum(weight.numel() * weight.element_size() for weight in parameters) <= _MOST_PARAMETER_BYTES
    restore = _snapshot(
        [*(map(vars, modules) if attributes else ()), *(module._buffers for module in modules)],
        [*root.buffers(), *parameters],
        lambda tensor: tensor.data.clone() if is_small or not isinstance(tensor, Parameter) else None,
    )
    try:
        yield
    finally:
        modes = [{key: value for key, value in vars(module).items() if key in _MODES} for module in modules]
        restore()
        for module, mode in zip(modules, modes, strict=True):
            vars(module).update(mode)


@contextmanager
def undone_on_error(root: Module) -> Iterator[None]:
    restore = _snapshot(
        [
            table
            for module in _python_modules(root)
            for table in (vars(module), module._parameters, module._buffers)
        ],
        [*root.parameters(), *root.buffers()],
        lambda tensor: tensor.data.to("cpu", copy=True),
    )
    try:
        yield
    except BaseException:
        restore()
        raise


@contextmanager
def kept_shared(root: Module) -> Iterator[None]:
    """Moving or casting a module gives each holder of a shared buffer a copy of its own."""
    holders: dict[int, list[tuple[Module, str]]] = {}
    for module in root.modules():
        for key, buffer in module._buffers.items():
            if buffer is not None:
                holders.setdefault(id(buffer), []).append((module, key))
    yield
    for (first, first_key), *others in holders.values():
        for module, key in others:
            module._buffers[key] = first._buffers[first_key]


class _Slot(NamedTuple):
    module: Module
    key: str
    names: list[str]
    """Where it stands among the saved tensors, if it is saved."""

    @property
    def buffer(self) -> Tensor:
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
