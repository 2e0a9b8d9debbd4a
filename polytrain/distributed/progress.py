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


own = Progress()


def mark() -> None:
    own.marks += 1


def tick() -> None:
    own.ticks += 1
    own.is_starting = False


@contextmanager
def patience() -> Iterator[None]:
    """Surrounds work that may take any time. It should hold no wait for another process."""
    own.excuses += 1
    try:
        yield
    finally:
        own.excuses -= 1
        own.ticks += 1


def patience_at_first(work: Hashable) -> AbstractContextManager[None]:
    """For work that is compiled when it is first done."""
    if work in own.seen or len(own.seen) >= _MOST_FIRST_TIMES:
        return nullcontext()
    own.seen.add(work)
    return patience()
