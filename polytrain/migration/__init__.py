"""Brings what an earlier release stored into today's form. No other package knows of a release.

That is done in memory, when a run or a checkpoint is opened, so opening changes nothing on disk. Each module holds the
steps for one kind of thing, and is imported only by the code that opens such a thing.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

T = TypeVar("T")

Steps = Mapping[str, Sequence[Callable[[T], None]]]
"""For each release, oldest first, the steps that change what it stored into the form of the release after it."""


def migrate(stored: T, version: str, steps: Steps[T]) -> T:
    """Changes `stored`, which polytrain `version` wrote, in place, and returns it."""
    for release, changes in steps.items():
        if is_at_most(version, release):
            for change in changes:
                change(stored)
    return stored


def is_at_most(version: str, release: str) -> bool:
    """A patch release stores what the release before it did."""
    return _major_and_minor(version) <= _major_and_minor(release)


def _major_and_minor(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]
