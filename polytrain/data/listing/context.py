"""What a reader is told beside its own arguments."""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from polytrain.data.io.cache import FileCache
from polytrain.data.io.tables import Headings
from polytrain.data.listing.usage import FileUsage
from polytrain.errors import PolytrainError, listing

SAME_CLASSES = "Use data with the same classes, or train a new run on this data without data.classes."

T = TypeVar("T")
U = TypeVar("U")
FaultHandler = Callable[[PolytrainError], None]


class MissingFile(PolytrainError):
    """A list or an annotation names a file that is not there, or one of a pair is not."""


class UnknownClass(PolytrainError):
    """A sample has a class that the run does not."""


def raise_fault(error: PolytrainError) -> None:
    raise error


def ignore_fault(error: PolytrainError) -> None:
    """For the faults of a split that is not asked for."""


@dataclass(frozen=True)
class DataContext:
    """How a folder is to be read, and where its reader reports. A recipe makes one from its `data` keys."""

    keep_copies: bool = False
    """Whether copies, backups and samples that are named twice all count."""
    format: str | None = None
    labels: Sequence[Path] = ()
    """The only files and folders that labels are read from."""
    columns: Headings = field(default_factory=dict)
    test_validates: bool | None = None
    """Whether the test split stands in for a missing validation split. By default, only if nothing may be held out."""
    trained_on: Collection[str] = ()
    """The files, of samples or of their labels, that a run goes on training on although they are named for the test."""
    report: FaultHandler = raise_fault
    """Is given the fault of each sample. Unless it raises, the sample is left out."""
    usage: FileUsage = field(default_factory=FileUsage)
    cache: FileCache = field(default_factory=FileCache)

    def gives_labels(self, path: Path) -> bool:
        return not self.labels or any(map(path.absolute().is_relative_to, self.labels))

    def lenient(self) -> "DataContext":
        return replace(self, report=ignore_fault)

    def report_missing(self, message: str) -> None:
        self.report(MissingFile(message))

    def report_class(self, found: object, classes: Sequence[str]) -> None:
        self.report(UnknownClass(f"{found} is not one of the classes ({listing(classes)}). {SAME_CLASSES}"))

    def read_all(self, read: Callable[[T], U], sources: Iterable[T]) -> list[U]:
        """What `read` gives for each source, and reports those for which it raises."""
        results = []
        for source in sources:
            try:
                results.append(read(source))
            except PolytrainError as error:
                self.report(error)
        return results

    def call(self, open_reader: Callable[[], T]) -> T:
        """Calls a recipe's `dataset`, whose readers take no context among their arguments, and so get this one."""
        token = _offered.set(self)
        try:
            return open_reader()
        finally:
            _offered.reset(token)


_offered: ContextVar[DataContext | None] = ContextVar("data context", default=None)


def recipe_context() -> DataContext:
    """That of the recipe whose `dataset` is running, or else a plain one. A public reader hands it to all it calls."""
    return _offered.get() or DataContext()
