"""How far this process has come, by which the watchdog tells a job that is slow from one that hangs."""

from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field

# Data of ever new shapes must not excuse every step.
_MOST_FIRST_TIMES = 32


@dataclass
class Progress:
    marks: int = 0
    """The points passed that all processes pass in the same order: steps, and exchanges of values."""
    ticks: int = 0
    """The pieces of work done between them, of which processes may have unequal shares."""
    excuses: int = 0
    is_starting: bool = False
    """From the start of a call of the Trainer until its loop, while data is opened and weights are read."""
    seen: set[Hashable] = field(default_factory=set)


current = Progress()


def mark() -> None:
    current.marks += 1


def tick() -> None:
    current.ticks += 1
    current.is_starting = False


@contextmanager
def excused() -> Iterator[None]:
    """Surrounds work that may take any time. It should hold no wait for another process."""
    current.excuses += 1
    try:
        yield
    finally:
        current.excuses -= 1
        current.ticks += 1


def excused_at_first(work: Hashable) -> AbstractContextManager[None]:
    """For work that is compiled when it is first done."""
    if work in current.seen or len(current.seen) >= _MOST_FIRST_TIMES:
        return nullcontext()
    current.seen.add(work)
    return excused()
