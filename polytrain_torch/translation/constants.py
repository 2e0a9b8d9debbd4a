"""The plain values that a model's code may read, and that a graph holds as constants."""

import dis
import inspect
import zlib
from collections.abc import Hashable, Iterable, Iterator
from types import CellType, CodeType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from polytrain_torch import arrays

_PLAIN = (bool, int, float, str, np.generic, type(None))
_OF_EVERY_MODULE = vars(torch.nn.Module()).keys() - {"training"}
# They are read at every step. What is larger or deeper is data.
_MOST_ITEMS, _MOST_VALUES, _DEEPEST = 256, 4096, 2


class CapturedConstants:
    """Among the attributes of `roots`, what those hold, and the variables that their functions name."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._slots: list[tuple[Any, Any, str]] = []
        self._seen: set[int] = set()
        for root in roots:
            self._search(root, "self" if isinstance(root, torch.nn.Module) else "", _DEEPEST)

    def _search(self, value: Any, path: str, depth: int) -> None:
        if id(value) in self._seen:
            return
        self._seen.add(id(value))
        for holder, key, name in _slots_of(value):
            if isinstance(referent := _read(holder, key), (torch.nn.Module, type, ModuleType)):
                continue
            self._slots.append((holder, key, f"{path}.{name}".lstrip(".")))
            if depth and not isinstance(referent, (*_PLAIN, Tensor, np.ndarray)):
                self._search(referent, f"{path}.{name}", depth - 1)
        forward = getattr(type(value), "forward", None)
        if inspect.isfunction(forward) and not forward.__module__.startswith("torch."):
            self._search(forward, "", 1)

    def read(self) -> tuple[Hashable, ...]:
        return tuple([_summary(_read(holder, key)) for holder, key, _ in self._slots])

    def changed(self, before: tuple[Hashable, ...], numbers_only: bool) -> list[str]:
        pairs = zip(self._slots, before, self.read(), strict=True)
        return [slot[2] for slot, old, new in pairs if old != new and not (numbers_only and type(new) is tuple)]


def _slots_of(value: Any) -> Iterator[tuple[Any, Any, str]]:
    if inspect.isfunction(value):
        if not (value.__module__ or "").startswith(("torch.", "polytrain")):
            names = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            yield from ((cell, None, name) for name, cell in names)
            yield from (
                (value.__globals__, name, name)
                for name in _globals_of(value.__code__)
                if name in value.__globals__
            )
    elif isinstance(value, torch.nn.Module):
        yield from ((vars(value), key, key) for key in vars(value) if key not in _OF_EVERY_MODULE)
        yield from ((value._buffers, key, key) for key in value._non_persistent_buffers_set)
    elif not type(value).__module__.startswith(("polytrain", "logging")):
        holder = value if isinstance(value, (dict, list, tuple)) else getattr(value, "__dict__", {})
        keys = list(holder) if isinstance(holder, dict) else range(len(holder))
        yield from ((holder, key, str(key)) for key in keys if len(keys) <= _MOST_ITEMS)


def _globals_of(code: CodeType) -> list[str]:
    inner = [
        name for constant in code.co_consts if isinstance(constant, CodeType) for name in _globals_of(constant)
    ]
    return sorted(
        {
            instruction.argval
            for instruction in dis.get_instructions(code)
            if instruction.opname == "LOAD_GLOBAL"
        }
        | set(inner)
    )


def _read(holder: Any, key: Any) -> Any:
    try:
        return holder.cell_contents if type(holder) is CellType else holder[key]
    except (LookupError, ValueError):
        return None


def _is_small(value: Any) -> bool:
    if isinstance(value, Tensor):
        return not value.requires_grad and arrays.is_dense(value) and value.numel() <= _MOST_VALUES
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.size <= _MOST_VALUES


def _summary(value: Any) -> Hashable:
    if isinstance(value, _PLAIN):
        return value if value == value else "nan"
    return (zlib.crc32(arrays.to_host(value).tobytes()) if _is_small(value) else id(value),)
