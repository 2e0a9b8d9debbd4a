"""Reads the values of past steps from the device, and averages them for the log."""

import math
from typing import Any

from polytrain.hardware import LOWEST_SCALE
from polytrain.losses.base import loss_values
from polytrain.protocols import Strategy
from polytrain.state import Report, RunState


class Ledger:
    def __init__(self, strategy: Strategy) -> None:
        self._strategy = strategy
        self.report = Report()
        self._totals: dict[str, list[float]] = {}
        self._streak = 0

    def read(self, state: RunState, lr: float) -> None:
        """Wait for the device. All processes call this at the same steps."""
        own = self._strategy.read_steps()
        if not own:
            return
        state.non_finite_streak, is_dynamic = 0, state.trainer.program.precision.is_dynamic
        for parts in zip(*self._strategy.gather(own), strict=True):
            terms = {term: sum([part.terms[term] for part in parts]) for term in parts[0].terms}
            values = loss_values(terms) | {"grad_norm": parts[0].grad_norm}
            skipped = not math.isfinite(values["grad_norm"])
            finite = not skipped and math.isfinite(values["loss"])
            state.skipped_steps += skipped
            scale = parts[0].loss_scale
            # A dynamic scale finds its level by overflowing, which is no sign of divergence.
            is_searching = is_dynamic and math.isfinite(values["loss"]) and (scale or 0) > LOWEST_SCALE
            self._streak = 0 if finite else self._streak + (not is_searching)
            state.non_finite_streak = max(state.non_finite_streak, self._streak)
            for key, value in values.items():
                total = self._totals.setdefault(key, [0.0, 0])
                if finite:
                    total[0] += value
                    total[1] += 1
        self.report = Report(state.step, values["loss"], terms, values["grad_norm"], lr, skipped, scale)

    def take_means(self) -> dict[str, float]:
        """The means over the finite steps since the last call."""
        totals, self._totals = self._totals, {}
        return {f"train/{key}": total / steps if steps else math.nan for key, (total, steps) in totals.items()}

    def state_dict(self) -> dict[str, Any]:
        return {"totals": self._totals, "streak": self._streak}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._totals, self._streak = saved["totals"], saved["streak"]
