"""Lengths and intervals as users write them: steps (`500`), epochs (`"2ep"`) or time (`"10min"`)."""

import re
from numbers import Integral

from polytrain.errors import PolytrainError

Duration = int | str

_WRITTEN = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(ep|s|min|h|)\s*")
_SECONDS = {"s": 1, "min": 60, "h": 3600}


def parse(duration: Duration, name: str, *, allow_time: bool = False) -> tuple[float, str]:
    """The amount and its unit, which is empty for steps."""
    if isinstance(duration, (Integral, str)) and (match := _WRITTEN.fullmatch(str(duration))):
        amount, unit = float(match[1]), match[2]
        if unit == "ep" or (unit in _SECONDS and allow_time) or (not unit and amount.is_integer()):
            return amount, unit
    forms = 'steps (500), epochs ("2ep") or time ("10min")' if allow_time else 'steps (500) or epochs ("2ep")'
    raise PolytrainError(f"{name} is {duration!r}, which is not a length. Write it in {forms}.")


def to_seconds(duration: Duration, name: str) -> float | None:
    """The seconds in a length of time, and None for steps or epochs."""
    amount, unit = parse(duration, name, allow_time=True)
    return amount * _SECONDS[unit] if unit in _SECONDS else None


def to_steps(duration: Duration, steps_per_epoch: int | None, name: str) -> int:
    amount, unit = parse(duration, name)
    if not unit or not amount:
        return int(amount)
    if steps_per_epoch is None:
        raise PolytrainError(
            f"{name} is {duration!r}, but the length of an epoch is not known. Give a number of steps, "
            "or data that has a length."
        )
    return max(1, round(amount * steps_per_epoch))


class Interval:
    """Tells whether a step ends an interval. Whole epochs need no known length."""

    def __init__(self, every: Duration, steps_per_epoch: int | None, name: str) -> None:
        amount, unit = parse(every, name)
        if not amount:
            raise PolytrainError(f"{name} is {every!r}. Give an interval of one step or more.")
        self._epochs = int(amount) if unit == "ep" and amount.is_integer() else 0
        self._steps = 0 if self._epochs else to_steps(every, steps_per_epoch, name)

    def is_due(self, step: int | None, epoch: int, position: int) -> bool:
        """Without `step`, only an interval of whole epochs can be due."""
        if self._steps:
            return step is not None and step % self._steps == 0
        return position == 0 and epoch % self._epochs == 0
