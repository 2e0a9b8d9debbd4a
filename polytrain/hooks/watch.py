"""Follows one metric from evaluation to evaluation."""

import math
from collections.abc import Mapping
from difflib import get_close_matches

from polytrain.errors import PolytrainError, require_choice, suggest
from polytrain.metrics.direction import is_higher_better
from polytrain.state import RunState


class Watch:
    def __init__(self, metric: str, mode: str | None) -> None:
        self.metric, self.mode, self._is_given = metric, mode or None, bool(mode)
        if mode:
            require_choice("mode", mode, ("min", "max"))

    def start(self, state: RunState) -> None:
        """Find which way is better, from the run's metric or else from its name."""
        if self._is_given:
            return
        splits = [name for name in (*state.validation_names, "train") if self.metric.startswith(f"{name}/")]
        key = self.metric.removeprefix(f"{max(splits, key=len)}/") if splits else self.metric
        is_higher = is_higher_better(key, state.trainer.program.metrics)
        if is_higher is None:
            known = ["loss", *state.trainer.program.metrics]
            close = [] if key in known else get_close_matches(key, known, n=1)
            raise PolytrainError(
                f"Nothing tells whether a higher or a lower {self.metric} is better. Give the hook that watches it "
                'mode="min" or mode="max", or give the metric higher_is_better.'
                + "".join(f" Or did you mean {self.metric.removesuffix(key) + name!r}?" for name in close)
            )
        self.mode = "max" if is_higher else "min"

    def logged(self, state: RunState) -> dict[int, float]:
        """The metric's values so far, by step."""
        return {int(line["step"]): line[self.metric] for line in state.history if self.metric in line}

    def require_evaluations(self, state: RunState) -> None:
        if not state.evaluates:
            raise PolytrainError(
                f"A hook watches {self.metric} at each evaluation, and there are none. Pass val to fit."
            )

    def value(self, metrics: Mapping[str, float]) -> float:
        if self.metric not in metrics:
            raise PolytrainError(f"The run logs no metric {self.metric!r}. {suggest(self.metric, metrics)}")
        return metrics[self.metric]

    def merit(self, value: float) -> float:
        """Higher is better, and NaN is the worst."""
        return -math.inf if math.isnan(value) else value if self.mode == "max" else -value
