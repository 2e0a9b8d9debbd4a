"""The terminal, pipe or notebook that a run prints to, whose closing must not end the run."""

import errno
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TextIO

# Windows gives EINVAL for a closed pipe.
_GONE = (errno.EPIPE, errno.EIO, errno.EBADF, errno.ECONNRESET, errno.EINVAL)


def _shell() -> object:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def in_notebook() -> bool:
    return getattr(_shell(), "kernel", None) is not None


def is_interactive() -> bool:
    """Whether the process goes on after an exception, and so must not be ended."""
    return hasattr(sys, "ps1") or _shell() is not None


class _Forgiving:
    """A stream that drops what it cannot deliver."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._forgiven():
            self._stream.write(text)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        with self._forgiven():
            self._stream.flush()

    @contextmanager
    def _forgiven(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in _GONE:
                # For good, so that native code, child processes and Python's last flush do not meet it either.
                with suppress(OSError, ValueError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                    os.dup2(nowhere.fileno(), self._stream.fileno())


@contextmanager
def surviving_closed_output() -> Iterator[None]:
    """Ctrl-C on `train | tee log` ends tee first, and the run has yet to save."""
    with ExitStack() as stack:
        for name in ("stdout", "stderr"):
            if (stream := getattr(sys, name)) is not None:
                setattr(sys, name, forgiving := _Forgiving(stream))
                stack.callback(_put_back, name, forgiving, stream)
        yield


def _put_back(name: str, forgiving: _Forgiving, stream: TextIO) -> None:
    with suppress(ValueError, AttributeError):  # the program has closed it, or it is a stream that only writes
        forgiving.flush()
    if getattr(sys, name) is forgiving:
        setattr(sys, name, stream)
