"""All that the commands print: names stay text, on any terminal."""

import sys
import warnings
from collections.abc import Iterator, Sequence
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


def complain(kind: str, message: object) -> None:
    """Print an error or a warning, whose own names are already escaped."""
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
