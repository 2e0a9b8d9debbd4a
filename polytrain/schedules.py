"""Learning-rate schedules: pure functions of the step, counted from 0.

Each takes a number or another schedule first, so they compose. Lengths are steps, or epochs as in "2ep".

>>> schedule = Floor(Warmup(Cosine(0.1, length=100), length=10), minimum=0.001)
>>> [round(schedule(step), 4) for step in (0, 5, 50, 100)]
[0.001, 0.0497, 0.05, 0.001]
"""

import copy
import math
from collections.abc import Sequence

from polytrain import durations
from polytrain.durations import Duration
from polytrain.errors import PolytrainError, require_number
from polytrain.protocols import LRSchedule

__all__ = ["Constant", "Cosine", "Floor", "MultiStep", "Polynomial", "Step", "Warmup"]


class Constant:
    def __init__(self, lr: float) -> None:
        self.lr = require_number("lr", lr)

    def __call__(self, step: int) -> float:
        return self.lr

    def __repr__(self) -> str:
        return repr(self.lr)


def as_schedule(lr: float | LRSchedule) -> LRSchedule:
    return lr if callable(lr) else Constant(lr)


def in_steps(schedule: LRSchedule, steps_per_epoch: int | None) -> LRSchedule:
    """A copy of `schedule` whose lengths in epochs have become steps."""
    if not isinstance(schedule, _Derived):
        return schedule
    resolved = copy.copy(schedule)
    resolved.base = in_steps(schedule.base, steps_per_epoch)
    resolved._steps = schedule._resolve(steps_per_epoch)
    return resolved


class _Derived:
    """Changes the value of a base schedule."""

    def __init__(self, base: float | LRSchedule, *lengths: Duration) -> None:
        self.base, self._lengths = as_schedule(base), lengths
        units = [durations.parse(length, f"{type(self).__name__}'s length")[1] for length in lengths]
        self._steps = None if any(units) else self._resolve(None)

    def _resolve(self, steps_per_epoch: int | None) -> list[int]:
        name = f"{type(self).__name__}'s length"
        return [durations.to_steps(length, steps_per_epoch, name) for length in self._lengths]

    def __call__(self, step: int) -> float:
        return self._change(self.base(step), step, self._steps or self._resolve(None))

    def _change(self, lr: float, step: int, lengths: list[int]) -> float:
        raise NotImplementedError

    def __repr__(self) -> str:
        options = [f"{key}={value}" for key, value in vars(self).items() if key != "base" and key[0] != "_"]
        return f"{type(self).__name__}({', '.join([repr(self.base), *map(repr, self._lengths), *options])})"


def _fraction(step: int, length: int) -> float:
    return step / length if step < length else 1.0


class Warmup(_Derived):
    """lr × (start + (1 - start) × step / length), and lr from `length` on."""

    def __init__(self, lr: float | LRSchedule, length: Duration, *, start: float = 0.0) -> None:
        super().__init__(lr, length)
        self.start = require_number("Warmup's start", start)

    def _change(self, lr: float, step: int, lengths: list[int]) -> float:
        return lr * (self.start + (1 - self.start) * _fraction(step, lengths[0]))


class Polynomial(_Derived):
    """end + (lr - end) × (1 - step / length) ** power, and `end` from `length` on."""

    def __init__(
        self, lr: float | LRSchedule, length: Duration, *, power: float = 1.0, end: float = 0.0
    ) -> None:
        super().__init__(lr, length)
        self.power, self.end = (
            require_number("Polynomial's power", power),
            require_number("Polynomial's end", end),
        )

    def _change(self, lr: float, step: int, lengths: list[int]) -> float:
        return self.end + (lr - self.end) * (1 - _fraction(step, lengths[0])) ** self.power


class Cosine(_Derived):
    """end + (lr - end) × (1 + cos(π × step / length)) / 2, and `end` from `length` on."""

    def __init__(self, lr: float | LRSchedule, length: Duration, *, end: float = 0.0) -> None:
        super().__init__(lr, length)
        self.end = require_number("Cosine's end", end)

    def _change(self, lr: float, step: int, lengths: list[int]) -> float:
        return self.end + (lr - self.end) * (1 + math.cos(math.pi * _fraction(step, lengths[0]))) / 2


class Step(_Derived):
    """lr × gamma ** (step // every)."""

    def __init__(self, lr: float | LRSchedule, every: Duration, *, gamma: float = 0.1) -> None:
        super().__init__(lr, every)
        self.gamma = require_number("Step's gamma", gamma)
        if not durations.parse(every, "Step's every")[0]:
            raise PolytrainError("Step's every is 0. Give an interval of one step or more.")

    def _change(self, lr: float, step: int, lengths: list[int]) -> float:
        return lr * self.gamma ** (step // lengths[0])


class MultiStep(_Derived):
    """lr × gamma ** (the number of milestones reached)."""

    def __init__(self, lr: float | LRSchedule, milestones: Sequence[Duration], *, gamma: float = 0.1) -> None:
        super().__init__(lr, *milestones)
        self.gamma = require_number("MultiStep's gamma", gamma)

    def _change(self, lr: float, step: int, lengths: list[int]) -> float:
        return lr * self.gamma ** sum(step >= milestone for milestone in lengths)


class Floor(_Derived):
    """max(lr, minimum)."""

    def __init__(self, lr: float | LRSchedule, minimum: float) -> None:
        super().__init__(lr)
        self.minimum = require_number("Floor's minimum", minimum)

    def _change(self, lr: float, step: int, lengths: list[int]) -> float:
        return max(lr, self.minimum)
