"""Decides which of a run's checkpoints stay. `loop/saving.py` writes and deletes them."""

import math
from collections.abc import Mapping, Sequence
from types import EllipsisType
from typing import Any

from polytrain.errors import require_count
from polytrain.hooks.base import Hook, HookState
from polytrain.hooks.watch import Watch
from polytrain.state import RunState

_DEFAULTS: dict[str, Any] = {"keep": 2, "keep_best": 1, "keep_every": None, "phase": None}

Ranked = list[tuple[int, float]]
"""Steps with their scores, the best first."""


class Checkpoints(Hook):
    """Decides which checkpoints are kept.

    A run with `out` or a checkpoint store always has this hook, so pass one only to change its options. The
    `checkpoint_every` of `fit` says when it saves. It also saves each new best step, and the last step. An
    option that you leave out of a resume, or of a later `fit`, stays as the run had it.

    Args:
        keep: How many of the latest checkpoints to keep. By default it is 2, and None keeps all.
        best: A logged key such as "val/accuracy". The best checkpoints by it are kept too. By default it is the
            metric of the run's `EarlyStopping`, if it has one.
        mode: "min" or "max", for which way is better. By default the metric says.
        keep_best: How many of the best checkpoints to keep. By default it is 1.
        keep_every: With 10, every tenth checkpoint that `checkpoint_every` or a hook asked for is kept for good.
        phase: If given, only an evaluation in this phase can be the best.
        frozen_once: Whether frozen weights are stored once for the run, and not in each checkpoint. By default they
            are for a PEFT model. A store of your own always gets whole checkpoints.

    Examples:
        Keep the last checkpoint and the three most accurate ones:

        >>> hook = Checkpoints(keep=1, best="val/accuracy", keep_best=3)
    """

    def __init__(
        self,
        *,
        keep: int | EllipsisType | None = ...,
        best: str | None = None,
        mode: str | None = None,
        keep_best: int | EllipsisType = ...,
        keep_every: int | EllipsisType | None = ...,
        phase: str | None = None,
        frozen_once: bool | None = None,
    ) -> None:
        self.phase, self.frozen_once = phase, frozen_once
        counts = {"keep": keep, "keep_best": keep_best, "keep_every": keep_every}
        given: dict[str, object] = {
            name: None if value is None and name != "keep_best" else require_count(name, value)
            for name, value in counts.items()
            if value is not ...
        }
        if best is not None or phase is not None:
            given["phase"] = phase
        self.retention = Retention(given, None if best is None else Watch(best, mode))

    @property
    def best_step(self) -> int | None:
        """The step of the best checkpoint so far, or None if there is none."""
        return self.retention.best_step

    def state_dict(self) -> HookState:
        return self.retention.state_dict()

    def load_state_dict(self, saved: HookState) -> None:
        self.retention.load_state_dict(saved)


class Retention:
    """The options that are `given` hold. The others are as the run had them, and else the defaults."""

    def __init__(self, given: Mapping[str, Any], watch: Watch | None) -> None:
        self._given, self.options = dict(given), _DEFAULTS | dict(given)
        self.given_watch = self.watch = watch
        self._best: Ranked = []
        self._ranked_as: str | None = None
        self._stoppers: Sequence[Watch] = ()
        self._stoppers_best: dict[str, Ranked] = {}
        self._permanent: list[int] = []
        self._scheduled = 0
        self._earlier: dict[str, Any] | None = self.options
        """The options of the run's last start, if they are known."""

    @property
    def best_step(self) -> int | None:
        return self._best[0][0] if self._best else None

    def start(self, state: RunState, stored: Sequence[int], stoppers: Sequence[Watch]) -> None:
        """`stoppers` are what early stopping watches. The best checkpoint by each is kept too."""
        self._stoppers, self.watch = stoppers, self.watch or next(iter(stoppers), None)
        if self._earlier is None:
            kept_more = len({*stored} - self.protected()) > _DEFAULTS["keep"] and "keep" not in self._given
        else:
            kept_more = self._earlier["keep"] is None and self.options["keep"] is not None
        if kept_more:
            self._permanent = sorted({*self._permanent, *stored})
        self._earlier = self.options
        if self.watch is not None:
            self.watch.start(state)
        if self.given_watch is not None and not self._best:
            self.given_watch.require_evaluations(state)

    def unranked(self, state: RunState, stored: Sequence[int]) -> dict[int, dict[str, float]]:
        """Once the metric or its direction has changed: the scores of the checkpoints, to be ranked again."""
        if self.watch is None or self._ranked_as == self.watch.mode:
            return {}
        logged = {step: value for step, value in self.watch.logged(state).items() if step in stored}
        scores, self._best, self._ranked_as = dict(self._best) | logged, [], self.watch.mode
        return {step: {self.watch.metric: value} for step, value in scores.items()}

    def rank(self, step: int, metrics: Mapping[str, float], is_eligible: bool) -> None:
        if self.watch is not None and is_eligible:
            self._best = _ranked(self.watch, self._best, step, metrics)[: self.options["keep_best"]]
        for watch in self._stoppers:
            earlier = self._stoppers_best.get(watch.metric, [])
            self._stoppers_best[watch.metric] = _ranked(watch, earlier, step, metrics)[:1]

    def forget_scores(self) -> None:
        """Later scores cannot be compared with these. The best checkpoints so far are not thrown away."""
        self._permanent += self.best_steps()
        self._best, self._stoppers_best = [], {}

    def best_steps(self) -> list[int]:
        return [step for ranked in (self._best, *self._stoppers_best.values()) for step, _ in ranked]

    def count_scheduled(self, step: int) -> None:
        self._scheduled += 1
        if (every := self.options["keep_every"]) is not None and self._scheduled % every == 0:
            self._permanent.append(step)

    def protected(self) -> set[int]:
        return {*self._permanent, *self.best_steps()}

    def state_dict(self) -> HookState:
        return {
            "metric": self.watch.metric if self.watch else None,
            "best": self._best,
            "mode": self._ranked_as,
            "stoppers_best": self._stoppers_best,
            "permanent": self._permanent,
            "scheduled": self._scheduled,
            "options": self.options,
        }

    def load_state_dict(self, saved: HookState) -> None:
        self._permanent, self._scheduled = [*saved["permanent"]], saved["scheduled"]
        self._stoppers_best, self._earlier = dict(saved["stoppers_best"]), saved["options"]
        self.options = _DEFAULTS | (self._earlier or {}) | self._given
        self.watch = self.given_watch or (Watch(saved["metric"], saved["mode"]) if saved["mode"] else None)
        if self.watch is not None and self.watch.metric == saved["metric"]:
            self._best, self._ranked_as = saved["best"], saved["mode"]
        else:
            # The best by a metric that is no longer watched is not thrown away.
            self._permanent += [step for step, _ in saved["best"]]
            self._best, self._ranked_as = [], None


def _ranked(watch: Watch, ranked: Ranked, step: int, metrics: Mapping[str, float]) -> Ranked:
    if math.isnan(value := metrics.get(watch.metric, math.nan)):
        return ranked
    others = [scored for scored in ranked if scored[0] != step]
    return sorted([*others, (step, value)], key=lambda scored: -watch.merit(scored[1]))
