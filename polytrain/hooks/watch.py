"""Follows one metric from evaluation to evaluation."""

import math
from collections.abc import Mapping

from polytrain.errors import PolytrainError, require_choice, suggest
from polytrain.state import RunState


class Watch:
    def __init__(self, metric: str, mode: str | None) -> None:
        """With no `mode`, lower is better for a key that holds "loss" or "error", and higher for any other."""
        self.metric = metric
        self.mode = mode or ("min" if "loss" in metric or "error" in metric else "max")
        require_choice("mode", self.mode, ("min", "max"))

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
