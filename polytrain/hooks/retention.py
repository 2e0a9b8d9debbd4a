"""Which of a run's checkpoints stay."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from polytrain.hooks.watch import Watch
from polytrain.state import RunState

DEFAULTS: dict[str, Any] = {"keep": 2, "keep_best": 1, "keep_every": None, "phase": None}

Ranked = list[tuple[int, float]]
"""Steps with their scores, the best first."""


class Retention:
    """The options that are `given` hold. The others are as the run had them, and else the defaults."""

    def __init__(self, given: Mapping[str, Any], watch: Watch | None) -> None:
        self._given, self.given_watch = given, watch
        self.options = DEFAULTS | dict(given)
        self.watch = watch
        self.best: Ranked = []
        self._ranked_as: str | None = None
        self._stoppers: Sequence[Watch] = ()
        self._stoppers_best: dict[str, Ranked] = {}
        self._permanent: list[int] = []
        self._scheduled = 0
        self._earlier: Mapping[str, Any] | None = self.options
        """The options of the run's last start. Releases before 0.3.0 did not record them."""

    def start(self, state: RunState, stored: Sequence[int], stoppers: Sequence[Watch]) -> None:
        """`stoppers` are what early stopping watches. The best checkpoint by each is kept too."""
        self._stoppers, self.watch = stoppers, self.watch or next(iter(stoppers), None)
        if self._earlier is None:
            kept_more = len({*stored} - self.protected()) > DEFAULTS["keep"] and "keep" not in self._given
        else:
            kept_more = self._earlier["keep"] is None and self.options["keep"] is not None
        if kept_more:
            self._permanent = sorted({*self._permanent, *stored})
        self._earlier = self.options
        if self.watch is not None:
            self.watch.start(state)

    def unranked(self, state: RunState, stored: Sequence[int]) -> dict[int, float]:
        """Once the metric or its direction has changed: the scores of the checkpoints, to be ranked again."""
        if self.watch is None or self._ranked_as == self.watch.mode:
            return {}
        logged = {step: value for step, value in self.watch.logged(state).items() if step in stored}
        scores, self.best, self._ranked_as = dict(self.best) | logged, [], self.watch.mode
        return scores

    def rank(self, step: int, metrics: Mapping[str, float], is_eligible: bool) -> None:
        if self.watch is not None and is_eligible:
            self.best = _ranked(self.watch, self.best, step, metrics)[: self.options["keep_best"]]
        for watch in self._stoppers:
            earlier = self._stoppers_best.get(watch.metric, [])
            self._stoppers_best[watch.metric] = _ranked(watch, earlier, step, metrics)[:1]

    def forget_scores(self) -> None:
        """Later scores cannot be compared with these. The best checkpoints so far are not thrown away."""
        self._permanent += self.best_steps()
        self.best, self._stoppers_best = [], {}

    def best_steps(self) -> list[int]:
        return [step for ranked in (self.best, *self._stoppers_best.values()) for step, _ in ranked]

    def count_scheduled(self, step: int) -> None:
        self._scheduled += 1
        if (every := self.options["keep_every"]) is not None and self._scheduled % every == 0:
            self._permanent.append(step)

    def protected(self) -> set[int]:
        return {*self._permanent, *self.best_steps()}

    def state_dict(self) -> dict[str, Any]:
        return {
            "metric": self.watch.metric if self.watch else None,
            "best": self.best,
            "mode": self._ranked_as,
            "stoppers_best": self._stoppers_best,
            "permanent": self._permanent,
            "scheduled": self._scheduled,
            "options": self.options,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._permanent, self._scheduled = [*saved["permanent"]], saved["scheduled"]
        self._stoppers_best, self._earlier = dict(saved.get("stoppers_best", {})), saved.get("options")
        self.options = DEFAULTS | dict(self._earlier or {}) | dict(self._given)
        self.watch = self.given_watch or (Watch(saved["metric"], saved["mode"]) if saved.get("mode") else None)
        if self.watch is not None and self.watch.metric == saved["metric"]:
            self.best, self._ranked_as = saved["best"], saved.get("mode")
        else:
            # The best by a metric that is no longer watched is not thrown away.
            self._permanent += [step for step, _ in saved["best"]]
            self.best, self._ranked_as = [], None


def _ranked(watch: Watch, ranked: Ranked, step: int, metrics: Mapping[str, float]) -> Ranked:
    if math.isnan(value := metrics.get(watch.metric, math.nan)):
        return ranked
    others = [entry for entry in ranked if entry[0] != step]
    return sorted([*others, (step, value)], key=lambda entry: -watch.merit(entry[1]))
