"""What the user has said about how files are to be read. It reaches every reader that is opened meanwhile."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Choices:
    keeps_repeats: bool = False
    """Whether each mention of a file is a sample, and the first layout that is found wins, as in version 0.1.0."""
    format: str | None = None
    labels: Sequence[Path] = ()
    """The only files and folders that labels are read from."""
    columns: Mapping[str, str | Sequence[str]] = field(default_factory=dict)
    test_validates: bool = False
    """Whether the test split stands in for a missing validation split, as it did for runs before version 0.3.0."""

    def allowed(self, label_files: Iterable[Path]) -> list[Path]:
        return [
            path
            for path in label_files
            if not self.labels or any(map(path.absolute().is_relative_to, self.labels))
        ]


_current = ContextVar("choices", default=Choices())  # noqa: B039
current = _current.get


@contextmanager
def using(choices: Choices) -> Iterator[None]:
    token = _current.set(choices)
    try:
        yield
    finally:
        _current.reset(token)
