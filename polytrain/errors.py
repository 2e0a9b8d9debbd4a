"""The errors and warnings that users see, and the checks that many modules share."""

import math
import re
import warnings
from collections.abc import Iterable
from importlib.util import find_spec
from numbers import Integral, Real

# C0, DEL and C1; the marks, overrides and isolates of text direction; line and paragraph separators; surrogates.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# An address's user and password, which may hold a slash. In these stores, a user alone is part of the address.
_CREDENTIALS = re.compile(
    r"(?<=://)(?:[^\s/:@]*:\S*@|(?<!ftp://)(?<!ssh://)(?<!smb://)(?<!fs://)(?<!fss://)(?<!az://)(?<!asbs://)[^\s/]*@)"
)
_QUERY = re.compile(r"(://[^\s?#]*)[?#][^\s=]*=[^\s'\"]*")
TRACEBACK = "\nTraceback (most recent call last):"


class PolytrainError(Exception):
    """An error that you can mend, such as a bad argument or a missing file.

    Its message is one line that names the thing, the cause and the way out.
    """

    shown_elsewhere = False
    """Whether another replica reports the same failure, so that this one need not."""

    def __str__(self) -> str:
        """One line, whatever the names in it hold. Only another process's traceback keeps its lines."""
        message, start, frames = super().__str__().partition(TRACEBACK)
        return printable(message) + start + "\n".join(map(printable, frames.split("\n")))


class DamagedFile(PolytrainError):
    """A sample's file cannot be decoded."""

    def __init__(self, file: object, cause: object) -> None:
        super().__init__(str(file), str(cause))
        self.file = str(file)

    def __str__(self) -> str:
        return printable(
            f"Cannot read {self.file}: {self.args[1]}. Replace it, take it out of the data, or set data.damaged=skip."
        )


class RunFailed(PolytrainError):
    """A run that had started cannot go on."""

    is_loss = False
    """Whether a process was killed or hangs, and so raised no error that a new start would meet again."""


class ReplicaFailed(RunFailed):
    """This replica stops because another has failed, or cannot be reached."""


class TrainingDiverged(RunFailed):
    """The loss, the gradient or the weights are no longer finite."""


class PolytrainWarning(UserWarning):
    """Something went wrong, and the run goes on."""


def printable(text: str) -> str:
    """`text` as one line that a terminal only shows, and that UTF-8 can encode.

    Control characters, newlines too, are written as Python escapes them, and so are the bytes of a file's name
    that are not UTF-8. Addresses lose their credentials. A second pass changes nothing.
    """
    return _UNPRINTABLE.sub(lambda found: _escaped(found[0]), without_credentials(text))


def without_credentials(text: str) -> str:
    """Each address in `text` without its user, its password and its query, which may be a signature."""
    return _QUERY.sub(r"\1", _CREDENTIALS.sub("", text)) if "://" in text else text


def _escaped(character: str) -> str:
    is_stray_byte = "\udc80" <= character <= "\udcff"
    return f"\\x{ord(character) & 0xFF:02x}" if is_stray_byte else ascii(character)[1:-1]


def cause_of(error: Exception) -> str:
    """The system's words for an OSError, without its number and path."""
    return (isinstance(error, OSError) and error.strerror) or str(error)


def warn(message: str) -> None:
    warnings.warn(printable(message), PolytrainWarning, stacklevel=3)


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the closest of `choices`, or lists them."""
    from difflib import get_close_matches

    known = list(choices)
    if close := get_close_matches(str(word), known, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from {listing(known, 12)}."


def listing(names: Iterable[str], limit: int = 4) -> str:
    known = list(names)
    return ", ".join(known[:limit]) + (f" and {len(known) - limit} more" if len(known) > limit else "")


def require_choice(name: str, value: str, choices: Iterable[str]) -> None:
    known = list(choices)
    if value not in known:
        raise PolytrainError(f"Unknown {name} {value!r}. {suggest(value, known)}")


def require_count(name: str, value: object, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise PolytrainError(f"{name} must be a whole number, {minimum} or more, but it is {value!r}.")
    return int(value)


def require_number(name: str, value: object, low: float = 0.0, below: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= float(value) < below:
        upper = "" if below == math.inf else f" and below {below:g}"
        raise PolytrainError(f"{name} must be a finite number, {low:g} or more{upper}, but it is {value!r}.")
    return float(value)


def require_package(module: str, purpose: str, extra: str) -> None:
    """Refuses `purpose` if the package that it imports as `module` is missing, and names the extra that brings it."""
    if find_spec(module) is None:
        raise PolytrainError(
            f'{purpose} needs {module}, which is not installed. Run `pip install ".[{extra}]"` in polytrain\'s folder.'
        ) from ModuleNotFoundError(name=module)
