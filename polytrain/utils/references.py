"""What a function refers to outside its own body."""

import dis
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any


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


def referred_to(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """Its globals and the variables of its closure, as far as they are set."""
    for name in global_names(function.__code__):
        if name in function.__globals__:
            yield name, function.__globals__[name]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            yield name, cell.cell_contents
