"""Lets a check of the data go on past a bad file, where training stops at the first."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from polytrain.errors import PolytrainError

Item = TypeVar("Item")
Result = TypeVar("Result")
_collected: ContextVar[list[str] | None] = ContextVar("collected", default=None)


@contextmanager
def collecting(problems: list[str]) -> Iterator[None]:
    token = _collected.set(problems)
    try:
        yield
    finally:
        _collected.reset(token)


def report(error: PolytrainError) -> None:
    if (problems := _collected.get()) is None:
        raise error
    problems.append(str(error))


def each(read: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """While faults are collected, an item that has one is left out."""
    results = []
    for item in items:
        try:
            results.append(read(item))
        except PolytrainError as error:
            report(error)
    return results
