"""Lets a check of the data, or a run with a recorded split, go on past a bad file, where a new run stops at the first."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import TypeVar

from polytrain.errors import PolytrainError, listing

SAME_CLASSES = "Use data with the same classes, or train a new run on this data without data.classes."

Item = TypeVar("Item")
Result = TypeVar("Result")
_handler: ContextVar[Callable[[PolytrainError], None] | None] = ContextVar("handler", default=None)


class MissingFile(PolytrainError):
    """A list or an annotation names a file that is not there, or one of a pair is not."""


class UnknownClass(PolytrainError):
    """A sample has a class that the run does not."""


@contextmanager
def handling(handler: Callable[[PolytrainError], None]) -> Iterator[None]:
    """Readers leave out each sample whose fault `handler` does not raise."""
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)


def collecting(problems: list[str]) -> AbstractContextManager[None]:
    return handling(lambda error: problems.append(str(error)))


def report(error: PolytrainError) -> None:
    if (handler := _handler.get()) is None:
        raise error
    handler(error)


def report_class(found: object, classes: Sequence[str]) -> None:
    report(UnknownClass(f"{found} is not one of the classes ({listing(classes)}). {SAME_CLASSES}"))


def each(read: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """While faults are handled, an item that has one is left out."""
    results = []
    for item in items:
        try:
            results.append(read(item))
        except PolytrainError as error:
            report(error)
    return results
