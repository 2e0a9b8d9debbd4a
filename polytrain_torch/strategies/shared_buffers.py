"""Gives every replica the chief's buffers before a step, as torch's DDP does."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors
from torch.nn import Module
from torch.nn.modules.batchnorm import _NormBase

from polytrain.errors import PolytrainError, listing
from polytrain_torch import arrays

# Up to this size, sending a buffer costs less than finding out whether it has changed.
_SMALL_BYTES = 2**18


class _Slot(NamedTuple):
    module: Module
    key: str

    @property
    def buffer(self) -> Tensor:
        return self.module._buffers[self.key]


_Form = tuple[tuple[int, ...], str, str]
"""A buffer's shape, type and kind of device."""


class SharedBuffers:
    """The buffers of a torch model and its loss. A large one is sent only when some replica has changed it.

    `gather` exchanges values between the hosts, and `broadcast` overwrites a row of bytes with the chief's. With
    `sends_all`, no buffer counts as constant: a replayed graph leaves no sign on the host of what it writes.
    """

    def __init__(
        self,
        roots: Mapping[str, Module],
        gather: Callable[[Any], list[Any]],
        broadcast: Callable[[Tensor], None],
        *,
        is_chief: bool,
        sends_all: bool,
    ) -> None:
        self._modules: dict[str, Module] = {}
        self._ignored: set[str] = set()
        for prefix, root in roots.items():
            self._modules |= dict(root.named_modules(set(self._modules.values()), prefix))
            ignored = getattr(root, "_ddp_params_and_buffers_to_ignore", ())
            self._ignored |= {f"{prefix}.{name}".lstrip(".") for name in ignored}
        self._gather, self._broadcast, self._is_chief, self._sends_all = gather, broadcast, is_chief, sends_all
        self._steps, self._is_fixed = 0, False
        self._slots: dict[str, _Slot] = {}
        self._marks: dict[str, tuple[int, int]] = {}
        self._checksums: dict[str, Tensor] = {}
        """Of the large buffers that have been constant so far."""
        self._changing: set[str] = set()
        self._missed: dict[str, int] = {}

    def before_step(self) -> None:
        self.share()
        self._steps += 1

    @torch.no_grad()
    def share(self) -> None:
        if self._is_fixed:
            return self._send([slot.buffer for slot in self._slots.values()])
        self._slots = dict(self._find())
        # The first step shows which change. On an accelerator, the host does not wait for that again.
        self._look(waits=self._steps == 1)
        due = self._agree()
        for name in due:
            # A tensor that the model has assigned may be a view of its data.
            slot = self._slots[name]
            if not self._is_chief and self._marks.get(name, _mark(slot.buffer))[0] != slot.buffer.data_ptr():
                slot.buffer.data = slot.buffer.data.clone()
        self._send([self._slots[name].buffer for name in due])
        for name in due:
            buffer = self._slots[name].buffer
            self._marks[name] = _mark(buffer)
            if not self._is_always_due(name):
                self._checksums[name] = _checksum(buffer)

    def check(self) -> None:
        """The host has just waited for the device, so it can look for changes that went through `.data`."""
        if self._steps > 1:
            self._missed |= self._look(waits=True)

    def _find(self) -> Iterator[tuple[str, _Slot]]:
        for path, module in self._modules.items():
            for key, buffer in module._buffers.items():
                name = f"{path}.{key}".lstrip(".")
                if buffer is not None and arrays.is_dense(buffer) and name not in self._ignored:
                    yield name, _Slot(module, key)

    def _is_always_due(self, name: str) -> bool:
        return self._sends_all or name in self._changing or self._slots[name].buffer.nbytes <= _SMALL_BYTES

    def _is_touched(self, name: str) -> bool:
        return self._marks.get(name) != _mark(self._slots[name].buffer)

    def _look(self, waits: bool) -> dict[str, int]:
        """torch counts no change through `.data`. Returns the checksums of those on an accelerator that had one."""
        pairs = {
            name: (before, _checksum(slot.buffer))
            for name, before in self._checksums.items()
            if (slot := self._slots.get(name)) and slot.buffer is not None and (waits or slot.buffer.is_cpu)
        }
        changed = {name: int(now) for name, (before, now) in arrays.all_to_host(pairs).items() if now != before}
        for name in changed:
            self._changing.add(name)
            del self._checksums[name]
        return {
            name: checksum
            for name, checksum in changed.items()
            if not self._is_touched(name) and not self._slots[name].buffer.is_cpu
        }

    def _agree(self) -> list[str]:
        """The names to send, which all replicas now hold in one form."""
        forms = {name: _form(slot.buffer) for name, slot in self._slots.items()}
        due = [name for name in forms if self._is_always_due(name) or self._is_touched(name)]
        has_only_norms = all(
            isinstance(slot.module, _NormBase) and self._is_always_due(name)
            for name, slot in self._slots.items()
        )
        report = forms, due, self._missed, has_only_norms
        all_forms, all_due, missed, only_norms = zip(*self._gather(report), strict=True)
        self._missed = {}
        if any(checksums != missed[0] for checksums in missed):
            raise PolytrainError(
                f"The replicas' copies of {listing(sorted(set().union(*missed)))} came apart: a large buffer that had "
                "been constant was changed through .data, which torch does not count. Change it under "
                "torch.no_grad() instead."
            )
        wanted = set().union(*all_due)
        for name in sorted(set().union(*all_forms)):
            if any(theirs.get(name) != all_forms[0].get(name) for theirs in all_forms):
                (wanted.add if self._follow_chief(name, all_forms[0].get(name)) else wanted.discard)(name)
        # A norm's statistics keep their shapes, so once a step has run there is nothing to agree on.
        self._is_fixed = self._steps > 0 and all(only_norms)
        return [name for name in all_forms[0] if name in wanted]

    def _follow_chief(self, name: str, form: _Form | None) -> bool:
        """Make room for a buffer that has grown. One that is not saved is a cache, which fits this replica's rows."""
        path, _, key = name.rpartition(".")
        module = self._modules[path]
        if any(self._gather(key in module._non_persistent_buffers_set)):
            return False
        if form is None:
            module._buffers[key] = None
            self._slots.pop(name, None)
            return False
        if not self._is_chief:
            shape, dtype, device = form
            module._buffers[key] = torch.empty(shape, dtype=getattr(torch, dtype), device=device)
            self._slots[name] = _Slot(module, key)
        return True

    def _send(self, buffers: list[Tensor]) -> None:
        send(buffers, self._broadcast, self._is_chief)


def send(buffers: list[Tensor], broadcast: Callable[[Tensor], None], is_chief: bool) -> None:
    """The small ones of a type go together."""
    groups: dict[Hashable, list[Tensor]] = {}
    for number, buffer in enumerate(buffers):
        if buffer.numel():
            kind = number if buffer.nbytes > _SMALL_BYTES else (buffer.dtype, buffer.device)
            # Through `data`, as a graph that the user keeps may have saved a buffer that is constant.
            groups.setdefault(kind, []).append(buffer.data)
    for group in groups.values():
        flat = _flatten_dense_tensors(group)
        broadcast(arrays.flat_view(flat).view(torch.uint8))
        if is_chief:
            continue
        values = _unflatten_dense_tensors(flat, group)
        if all(buffer.is_contiguous() for buffer in group):
            torch._foreach_copy_(group, values)
        else:
            for buffer, value in zip(group, values, strict=True):
                arrays.fill(buffer, value)


def _form(buffer: Tensor) -> _Form:
    return tuple(buffer.shape), str(buffer.dtype).removeprefix("torch."), buffer.device.type


def _mark(buffer: Tensor) -> tuple[int, int]:
    return buffer.data_ptr(), 0 if buffer.is_inference() else buffer._version


def _checksum(buffer: Tensor) -> Tensor:
    words = arrays.flat_view(buffer.detach().contiguous()).view(torch.uint8)
    if not (len(words) % 4 or words.storage_offset() % 4):
        words = words.view(torch.int32)
    # A sum in 64 bits copies its input, so groups come first. Their size is odd, or a uniform change could wrap to 0.
    rest = len(words) % 63
    return words[rest:].view(63, -1).sum(0, dtype=torch.int32).sum() + words[:rest].sum()
