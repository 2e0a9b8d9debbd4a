"""Follows what objects and functions refer to."""

import dis
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from operator import is_
from types import CodeType, FunctionType
from typing import Any

import numpy as np

PLAIN = (type(None), bool, int, float, complex, str, bytes)
"""The types whose values hold nothing, and cannot change."""
_VALUES = (*PLAIN, np.number, np.bool_)
MOST_VISITED = 200_000

Named = tuple[str, Any]
FindParts = Callable[[str, Any], Iterable[Named]]


def walk(
    roots: Iterable[Named], parts: FindParts, skipped: Iterable[int] = (), last_parts: FindParts | None = None
) -> Iterator[Named]:
    """All that `parts` leads to, breadth first. Each object comes once, and a plain value wherever it is held.

    `skipped` holds the ids of what is left out. What `last_parts` gives is followed only when nothing else is left.
    """
    waiting, last = deque(roots), deque[Named]()
    # The objects are held, so that no id is used again.
    seen: dict[int, object] = dict.fromkeys(skipped)
    while waiting or last:
        name, value = (waiting or last).popleft()
        if type(value) in PLAIN:
            yield name, value
        elif id(value) not in seen:
            seen[id(value)] = value
            yield name, value
            waiting += parts(name, value)
            last += last_parts(name, value) if last_parts else ()


def visit_all(roots: Iterable[Named], visit: FindParts, skipped: Iterable[int]) -> list[object]:
    """Calls `visit` on each object, and on those that it returns. Gives them, up to `MOST_VISITED`."""
    objects = (value for _, value in walk(roots, visit, skipped) if type(value) not in PLAIN)
    return list(islice(objects, MOST_VISITED))


def is_same(old: object, new: object) -> bool:
    """Whether they are one object, or equal plain values."""
    return old is new or (type(old) is type(new) and issubclass(type(old), _VALUES) and old == new)


def are_same(old: Sequence[object], new: Sequence[object]) -> bool:
    return len(old) == len(new) and (all(map(is_, old, new)) or all(map(is_same, old, new)))


@lru_cache(4096)
def _operands(code: CodeType, opname: str) -> tuple[str, ...]:
    """With those of the comprehensions and functions inside it."""
    direct = (step.argval for step in dis.get_instructions(code) if step.opname == opname)
    inner = (name for part in code.co_consts if isinstance(part, CodeType) for name in _operands(part, opname))
    return tuple(dict.fromkeys((*direct, *inner)))


def global_names(code: CodeType) -> tuple[str, ...]:
    """`co_names` would take `batch.x` for a use of a global `x`."""
    return _operands(code, "LOAD_GLOBAL")


def imported_names(code: CodeType) -> tuple[str, ...]:
    return _operands(code, "IMPORT_NAME")


def referred_to(function: FunctionType) -> Iterator[Named]:
    """Its globals and the variables of its closure, as far as they are set."""
    for name in global_names(function.__code__):
        if name in function.__globals__:
            yield name, function.__globals__[name]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            yield name, cell.cell_contents
