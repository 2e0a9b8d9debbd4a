"""Learning-rate schedules, which are pure functions of the step, counted from 0.

Each but `Constant` takes a number or another schedule as its first argument, so they compose. A length is a
number of steps, or of epochs as in `"2ep"`. A schedule with lengths in epochs can be called only by a Trainer,
which knows how long an epoch is.

Examples:
    >>> decay = schedules.Cosine(0.1, length=100)
    >>> schedule = schedules.Floor(schedules.Warmup(decay, length=10), minimum=0.001)
    >>> [round(schedule(step), 4) for step in (0, 5, 50, 100)]
    [0.001, 0.0497, 0.05, 0.001]
"""

import copy
import math
from collections.abc import Sequence
from typing import Protocol

from polytrain.errors import PolytrainError, require_number
from polytrain.utils import durations
from polytrain.utils.durations import Duration

__all__ = ["Constant", "Cosine", "Floor", "MultiStep", "Polynomial", "Step", "Warmup"]


class LRSchedule(Protocol):
    """Any function that gives the learning rate for a step. It must keep no state, as none is saved."""

    def __call__(self, step: int, /) -> float:
        """Returns the learning rate for `step`, which counts from 0."""


class Constant:
    """Gives the same learning rate at every step.

    Args:
        lr: The learning rate.
    """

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


def counts_epochs(schedule: LRSchedule) -> bool:
    """Whether any of its lengths is written in epochs."""
    return isinstance(schedule, _Derived) and (schedule._steps is None or counts_epochs(schedule.base))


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
    """Raises the learning rate in a straight line at the start of a run.

    The rate is `lr × (start + (1 - start) × step / length)`, and `lr` from `length` on. A schedule given as
    `lr` is multiplied by this factor, and not delayed.

    Args:
        lr: The learning rate, or the schedule, to warm up to.
        length: The length of the warm-up, in steps or epochs.
        start: The share of `lr` at step 0.

    Examples:
        >>> [schedules.Warmup(1.0, length=4)(step) for step in range(6)]
        [0.0, 0.25, 0.5, 0.75, 1.0, 1.0]
    """

    def __init__(self, lr: float | LRSchedule, length: Duration, *, start: float = 0.0) -> None:
        super().__init__(lr, length)
        self.start = require_number("Warmup's start", start)

    def _change(self, lr: float, step: int, lengths: list[int]) -> float:
        return lr * (self.start + (1 - self.start) * _fraction(step, lengths[0]))


class Polynomial(_Derived):
    """Lowers the learning rate along a polynomial.

    The rate is `end + (lr - end) × (1 - step / length) ** power`, and `end` from `length` on.

    Args:
        lr: The learning rate at step 0, or a schedule.
        length: The length of the decay, in steps or epochs.
        power: The exponent. With 1, the rate falls in a straight line.
        end: The final learning rate.

    Examples:
        >>> [schedules.Polynomial(1.0, length=4, power=2)(step) for step in range(5)]
        [1.0, 0.5625, 0.25, 0.0625, 0.0]
    """

    def __init__(
        self, lr: float | LRSchedule, length: Duration, *, power: float = 1.0, end: float = 0.0
    ) -> None:
        super().__init__(lr, length)
        self.power = require_number("Polynomial's power", power)
        self.end = require_number("Polynomial's end", end)

    def _change(self, lr: float, step: int, lengths: list[int]) -> float:
        return self.end + (lr - self.end) * (1 - _fraction(step, lengths[0])) ** self.power


class Cosine(_Derived):
    """Lowers the learning rate along half a cosine wave.

    The rate is `end + (lr - end) × (1 + cos(π × step / length)) / 2`, and `end` from `length` on.

    Args:
        lr: The learning rate at step 0, or a schedule.
        length: The length of the decay, in steps or epochs.
        end: The final learning rate.

    Examples:
        >>> [round(schedules.Cosine(1.0, length=4)(step), 2) for step in range(5)]
        [1.0, 0.85, 0.5, 0.15, 0.0]
    """

    def __init__(self, lr: float | LRSchedule, length: Duration, *, end: float = 0.0) -> None:
        super().__init__(lr, length)
        self.end = require_number("Cosine's end", end)

    def _change(self, lr: float, step: int, lengths: list[int]) -> float:
        return self.end + (lr - self.end) * (1 + math.cos(math.pi * _fraction(step, lengths[0]))) / 2


class Step(_Derived):
    """Multiplies the learning rate by `gamma` at regular intervals: `lr × gamma ** (step // every)`.

    Args:
        lr: The learning rate at step 0, or a schedule.
        every: The interval, in steps or epochs.
        gamma: The factor that is applied after each interval.

    Examples:
        >>> [schedules.Step(1.0, every=2, gamma=0.5)(step) for step in range(5)]
        [1.0, 1.0, 0.5, 0.5, 0.25]
    """

    def __init__(self, lr: float | LRSchedule, every: Duration, *, gamma: float = 0.1) -> None:
        super().__init__(lr, every)
        self.gamma = require_number("Step's gamma", gamma)
        if not durations.parse(every, "Step's every")[0]:
            raise PolytrainError("Step's every is 0. Give an interval of one step or more.")

    def _change(self, lr: float, step: int, lengths: list[int]) -> float:
        return lr * self.gamma ** (step // lengths[0])


class MultiStep(_Derived):
    """Multiplies the learning rate by `gamma` at each of the given milestones.

    Args:
        lr: The learning rate at step 0, or a schedule.
        milestones: The steps or epochs from which each factor applies.
        gamma: The factor that is applied at each milestone.

    Examples:
        >>> [schedules.MultiStep(1.0, [1, 4], gamma=0.5)(step) for step in range(5)]
        [1.0, 0.5, 0.5, 0.5, 0.25]
    """

    def __init__(self, lr: float | LRSchedule, milestones: Sequence[Duration], *, gamma: float = 0.1) -> None:
        super().__init__(lr, *milestones)
        self.gamma = require_number("MultiStep's gamma", gamma)

    def _change(self, lr: float, step: int, lengths: list[int]) -> float:
        return lr * self.gamma ** sum(step >= milestone for milestone in lengths)


class Floor(_Derived):
    """Keeps a schedule from falling below a minimum: `max(lr, minimum)`.

    Args:
        lr: The schedule, or a number.
        minimum: The lowest learning rate.
    """

    def __init__(self, lr: float | LRSchedule, minimum: float) -> None:
        super().__init__(lr)
        self.minimum = require_number("Floor's minimum", minimum)

    def _change(self, lr: float, step: int, lengths: list[int]) -> float:
        return max(lr, self.minimum)
