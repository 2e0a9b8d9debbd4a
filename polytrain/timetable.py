"""The learning rates and the phase of each step."""

from collections.abc import Mapping

from polytrain import durations, schedules
from polytrain.durations import Duration
from polytrain.errors import PolytrainError
from polytrain.program import Program

_INFINITY = float("inf")


class Timetable:
    def __init__(
        self,
        program: Program,
        phases: Mapping[str, Duration],
        steps_per_epoch: int | None,
        batch_size: int | None,
    ) -> None:
        assert program.optimizer is not None
        self._lr = schedules.in_steps(schedules.as_schedule(program.optimizer.lr), steps_per_epoch)
        self._scales = [schedules.in_steps(group.lr_scale, steps_per_epoch) for group in program.groups]
        self._keys = [group.log_key for group in program.groups]
        self._batch_factor = 1.0
        if program.optimizer.base_batch_size is not None:
            if batch_size is None:
                raise PolytrainError(
                    "base_batch_size needs the size of a step's batch. Pass batch_size to fit."
                )
            self._batch_factor = batch_size / program.optimizer.base_batch_size
        starts = {
            name: durations.to_steps(at, steps_per_epoch, f"The phase {name!r}") for name, at in phases.items()
        }
        if starts and min(starts.values()):
            raise PolytrainError(f"No phase starts at step 0: phases is {dict(phases)}. Start the first at 0.")
        self._phases = sorted(starts.items(), key=lambda item: item[1])[::-1]

    def lr(self, step: int) -> float:
        return float(self._lr(step)) * self._batch_factor

    def rates(self, step: int) -> list[float]:
        lr = self.lr(step)
        rates = [lr * float(scale(step)) for scale in self._scales]
        for rate in rates:
            if not 0 <= rate < _INFINITY:
                raise PolytrainError(f"The schedule gave the LR {rate} at step {step}. It must be 0 or more.")
        return rates

    def logged_rates(self, step: int) -> dict[str, float]:
        return {"lr": self.lr(step)} | dict(zip(self._keys, self.rates(step), strict=True))

    def phase(self, step: int) -> str | None:
        for name, start in self._phases:
            if step >= start:
                return name
        return None
