"""All that the commands print: names stay text, on any terminal."""

import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

from polytrain.errors import PolytrainError, PolytrainWarning, printable
from polytrain.utils.streams import surviving_closed_output


def say(*lines: str) -> None:
    """Print to stdout. A newline inside one of `lines` is part of a name."""
    before = getattr(sys.stdout, "last_failure", None)
    _write(sys.stdout, lines)
    if (failure := getattr(sys.stdout, "last_failure", None)) is not before:
        raise PolytrainError(f"Cannot write the output: {failure}. Send it elsewhere.")


def table(rows: Iterable[Sequence[str]], numbers: bool = False) -> list[str]:
    """The lines of aligned columns. With `numbers`, all but the first are aligned right."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    grid = Table.grid(padding=(0, 2))
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    for column in grid.columns[1:] if numbers else ():
        column.justify = "right"
    # A line is never wrapped, so that it can be searched for.
    lines = Console(width=10**5).render_lines(grid, pad=False)
    return ["".join(segment.text for segment in line).rstrip() for line in lines]


def complain(kind: str, message: object) -> None:
    """Print an error or a warning, whose names are already escaped."""
    _write(sys.stderr, f"{kind}: {message}".split("\n"))


def _write(stream: TextIO | None, lines: Sequence[str]) -> None:
    if stream is None:
        return
    encoding = getattr(stream, "encoding", None) or "utf-8"
    text = "".join(f"{printable(line)}\n" for line in lines)
    stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
    stream.flush()


@contextmanager
def plain_warnings(shown: bool = True) -> Iterator[None]:
    """Shows polytrain's warnings as one line each, and lets each replica outlive a closed pipe."""
    usual = warnings.showwarning

    def show(message: Any, category: type[Warning], *origin: Any, **named: Any) -> None:
        if not issubclass(category, PolytrainWarning):
            usual(message, category, *origin, **named)
        elif shown:
            complain("warning", message)

    with surviving_closed_output(), warnings.catch_warnings():
        warnings.showwarning = show
        yield
