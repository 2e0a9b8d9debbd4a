"""The learning rates and the phase of each step."""

import math
from collections.abc import Callable, Mapping
from functools import partial

from polytrain import schedules
from polytrain.errors import PolytrainError
from polytrain.optim.base import Optimizer
from polytrain.step.program import Program
from polytrain.step.strategies.capabilities import FullStrategy
from polytrain.utils import durations
from polytrain.utils.durations import Duration


def batch_factor(optimizer: Optimizer, batch_size: int | None, call: str) -> float:
    """What `base_batch_size` multiplies the LR by, in the Trainer's `call`."""
    if optimizer.base_batch_size is None:
        return 1.0
    if batch_size is None:
        raise PolytrainError(f"base_batch_size needs the size of a step's batch. Pass batch_size to {call}.")
    return batch_size / optimizer.base_batch_size


class _Scheduled:
    """The rates of one of polytrain's optimizers."""

    def __init__(self, program: Program, steps_per_epoch: int | None, batch_size: int | None) -> None:
        assert isinstance(program.optimizer, Optimizer)
        self._lr = schedules.in_steps(schedules.as_schedule(program.optimizer.lr), steps_per_epoch)
        self._scales = [schedules.in_steps(group.lr_scale, steps_per_epoch) for group in program.groups]
        self._keys = [group.log_key for group in program.groups]
        self._batch_factor = batch_factor(program.optimizer, batch_size, "fit")

    def rates(self, step: int) -> list[float]:
        lr = float(self._lr(step)) * self._batch_factor
        rates = [lr * float(scale(step)) for scale in self._scales]
        for rate in rates:
            if not 0 <= rate < math.inf:
                raise PolytrainError(f"The schedule gave the LR {rate} at step {step}. It must be 0 or more.")
        return rates

    def logged(self, step: int) -> dict[str, float]:
        by_group = dict(zip(self._keys, self.rates(step), strict=True))
        return {"lr": float(self._lr(step)) * self._batch_factor} | by_group


class _Observed:
    """Those of a native optimizer, which sets its own."""

    def __init__(self, read: Callable[[], list[float]]) -> None:
        self._read = read

    def rates(self, step: int) -> list[float]:
        return [0.0]

    def logged(self, step: int) -> dict[str, float]:
        return {f"lr/{number}" if number else "lr": rate for number, rate in enumerate(self._read())}


class StepSchedule:
    """The rates of all optimizers, and the phase."""

    def __init__(
        self,
        program: Program,
        strategy: FullStrategy,
        phases: Mapping[str, Duration],
        steps_per_epoch: int | None,
        batch_size: int | None,
    ) -> None:
        self._parts = {
            name: _Scheduled(part, steps_per_epoch, batch_size)
            if isinstance(part.optimizer, Optimizer)
            else _Observed(partial(strategy.native_rates, name))
            for name, part in program.parts.items()
        }
        starts = {
            name: durations.to_steps(at, steps_per_epoch, f"The phase {name!r}") for name, at in phases.items()
        }
        if starts and min(starts.values()):
            raise PolytrainError(f"No phase starts at step 0: phases is {dict(phases)}. Start the first at 0.")
        self._phases = sorted(starts.items(), key=lambda phase: phase[1])[::-1]

    def lr(self, step: int) -> float:
        return next(iter(self._parts.values())).logged(step).get("lr", math.nan)

    def rates(self, step: int) -> list[float]:
        return [rate for part in self._parts.values() for rate in part.rates(step)]

    def logged_rates(self, step: int) -> dict[str, float]:
        return ({} if math.isnan(lr := self.lr(step)) else {"lr": lr}) | {
            key.replace("lr", f"lr/{name}", 1) if name else key: rate
            for name, part in self._parts.items()
            for key, rate in part.logged(step).items()
        }

    def phase(self, step: int) -> str | None:
        for name, start in self._phases:
            if step >= start:
                return name
        return None
