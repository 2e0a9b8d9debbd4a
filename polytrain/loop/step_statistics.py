"""Reads the values of past steps from the device, and averages them for the log."""

import math
from collections.abc import Iterator, Mapping, Sequence

from polytrain.errors import warn
from polytrain.evaluation.tally import RowMeans, flat_values
from polytrain.losses.base import loss_values
from polytrain.losses.conventions import AttachedLoss
from polytrain.state import Report, RunState
from polytrain.step.options import LOWEST_SCALE
from polytrain.step.program import Program
from polytrain.step.strategies.capabilities import FullStrategy
from polytrain.step.values import ScoredStep
from polytrain.utils.tree import Tree

_MOST_SKIPS = 1000


class _EpochMeans:
    """A compiled model's loss and metrics over the training batches of the epoch so far, as Keras's `fit` logs them."""

    def __init__(self, program: Program) -> None:
        self._loss, self._metric = program.loss, program.objective.training_metric
        self._start()

    def _start(self) -> None:
        self._terms, self._is_over = RowMeans(), False
        self._state = None if self._metric is None else self._metric.empty()

    def add(self, parts: Sequence[ScoredStep], terms: Mapping[str, float], starts_epoch: bool) -> None:
        """One step, as each process saw it. A step whose loss is not finite comes without terms."""
        if self._is_over or starts_epoch:
            self._start()
        for term, value in terms.items():
            self._terms.add(term, value, sum(part.rows for part in parts))
        if self._metric is not None:
            for reduced in (reduced for part in parts for reduced in part.reduced):
                self._state = self._metric.update(self._state, reduced)
        self._is_over = parts[0].ends_epoch

    def values(self) -> dict[str, Tree]:
        values = self._terms.values(self._loss) if isinstance(self._loss, AttachedLoss) else {}
        return values if self._metric is None else values | flat_values("", self._metric.compute(self._state))

    def state_dict(self) -> dict[str, Tree]:
        return {"totals": self._terms.totals, "metrics": self._state, "is_over": self._is_over}

    def load_state_dict(self, saved: Mapping[str, Tree] | None) -> None:
        self._start()
        if saved and not saved["is_over"]:
            self._terms.totals = saved["totals"]
            if (
                self._metric is not None
                and saved["metrics"] is not None
                and self._metric.fits(saved["metrics"])
            ):
                self._state = saved["metrics"]


class StepStatistics:
    def __init__(self, strategy: FullStrategy, program: Program) -> None:
        self._strategy = strategy
        self._epoch = _EpochMeans(program) if program.objective.logs_epoch_means else None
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
        steps = self._strategy.read_steps()
        if not steps:
            return
        state.non_finite_streak, is_dynamic = 0, state.trainer.program.precision.is_dynamic
        scores = self._read_scores(len(steps))
        for step, parts in enumerate(zip(*self._strategy.gather(steps), strict=True), state.step - len(steps)):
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

    def _read_scores(self, steps: int) -> Iterator[Sequence[ScoredStep]]:
        scores = self._strategy.read_scores() if self._epoch is not None else []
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

    def state_dict(self) -> dict[str, Tree]:
        skips = {"streak": self._streak, "skipped": self.skipped, "counted_from": self.counted_from}
        return {"totals": self._totals, **skips} | ({"epoch": self._epoch.state_dict()} if self._epoch else {})

    def load_state_dict(self, saved: Mapping[str, Tree]) -> None:
        self._totals, self._streak = saved["totals"], saved["streak"]
        self.skipped, self.counted_from = saved["skipped"], saved["counted_from"]
        if self._epoch is not None:
            self._epoch.load_state_dict(saved.get("epoch"))
