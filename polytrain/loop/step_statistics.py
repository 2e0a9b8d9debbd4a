"""Reads the values of past steps from the device, and averages them for the log."""

import math
from collections.abc import Iterator
from typing import Any

from polytrain.errors import warn
from polytrain.evaluation.scoring import flat_values
from polytrain.losses.base import loss_values
from polytrain.state import Report, RunState
from polytrain.step.capabilities import FullStrategy
from polytrain.step.options import LOWEST_SCALE
from polytrain.step.program import Program
from polytrain_keras.logs import EpochMeans

_MOST_SKIPS = 1000


class StepStatistics:
    def __init__(self, strategy: FullStrategy, program: Program) -> None:
        self._strategy = strategy
        self._epoch = EpochMeans(program) if program.logs_as_keras else None
        self.report = Report()
        self._totals: dict[str, list[float]] = {}
        self._streak = 0
        self.skipped: list[int] = []
        """The latest steps that were skipped, other than in the search for a loss scale."""
        self.counted_from = 0

    def forget_skips(self, state: RunState) -> None:
        """For a run that goes on with other data, or after its failure."""
        self.skipped, self.counted_from, self._streak, state.non_finite_streak = [], state.step, 0, 0

    def read(self, state: RunState, lr: float) -> None:
        """Wait for the device. All processes call this at the same steps."""
        own = self._strategy.read_steps()
        if not own:
            return
        state.non_finite_streak, is_dynamic = 0, state.trainer.program.precision.is_dynamic
        scores = self._read_scores(len(own))
        for step, parts in enumerate(zip(*self._strategy.gather(own), strict=True), state.step - len(own)):
            terms = {term: sum([part.terms[term] for part in parts]) for term in parts[0].terms}
            values = loss_values(terms) | {"grad_norm": parts[0].grad_norm}
            skipped = not math.isfinite(values["grad_norm"])
            finite = not skipped and math.isfinite(values["loss"])
            state.skipped_steps += skipped
            scale = parts[0].loss_scale
            # A dynamic scale finds its level by overflowing, which is no sign of divergence.
            is_searching = is_dynamic and math.isfinite(values["loss"]) and (scale or 0) > LOWEST_SCALE
            self._streak = 0 if finite else self._streak + (not is_searching)
            if skipped and not is_searching:
                self.skipped = [*self.skipped[-_MOST_SKIPS:], step]
            state.non_finite_streak = max(state.non_finite_streak, self._streak)
            if self._epoch is not None:
                starts_epoch = step == state.step - state.position
                self._epoch.add(next(scores), terms if math.isfinite(values["loss"]) else {}, starts_epoch)
            for key, value in values.items():
                total = self._totals.setdefault(key, [0.0, 0])
                if finite:
                    total[0] += value
                    total[1] += 1
        self.report = Report(state.step, values["loss"], terms, values["grad_norm"], lr, skipped, scale)

    def _read_scores(self, steps: int) -> Iterator[Any]:
        scores: list[Any] = getattr(self._strategy, "read_scores", list)() if self._epoch is not None else []
        if self._epoch is not None and len(scores) != steps:
            warn(
                "This strategy does not score the training batches, so the compiled metrics are only evaluated."
            )
            self._epoch = None
        return iter(()) if self._epoch is None else zip(*self._strategy.gather(scores), strict=True)

    def take_means(self) -> dict[str, float]:
        means, self._totals = self.means(), {}
        return means

    def means(self) -> dict[str, float]:
        """Over the finite steps since they were last taken. What a Keras model compiled is over the epoch so far."""
        totals = self._totals
        means = {f"train/{key}": total / steps if steps else math.nan for key, (total, steps) in totals.items()}
        return means | flat_values("train", self._epoch.values()) if means and self._epoch else means

    def state_dict(self) -> dict[str, Any]:
        skips = {"streak": self._streak, "skipped": self.skipped, "counted_from": self.counted_from}
        return {"totals": self._totals, **skips} | ({"epoch": self._epoch.state_dict()} if self._epoch else {})

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._totals, self._streak = saved["totals"], saved["streak"]
        self.skipped, self.counted_from = saved.get("skipped", []), saved.get("counted_from", 0)
        if self._epoch is not None:
            self._epoch.load_state_dict(saved.get("epoch"))
