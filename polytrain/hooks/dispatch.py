"""Calls the hooks of a run, in order."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from polytrain.durations import Interval
from polytrain.errors import PolytrainError
from polytrain.protocols import Hook, Tracker
from polytrain.state import Report, RunState


def sort_hooks(given: Iterable[Hook | Tracker]) -> tuple[list[Hook], list[Tracker]]:
    items = [given] if isinstance(given, (Hook, Tracker)) else list(given)
    for item in items:
        if not isinstance(item, (Hook, Tracker)):
            raise PolytrainError(f"hooks holds {item!r}. Give instances of polytrain.Hook or trackers.Tracker.")
    return [item for item in items if isinstance(item, Hook)], [
        item for item in items if isinstance(item, Tracker)
    ]


class Hooks:
    def __init__(self, hooks: Sequence[Hook], steps_per_epoch: int | None) -> None:
        self._by_key: dict[str, Hook] = {}
        seen: Counter[str] = Counter()
        for hook in hooks:
            name = type(hook).__name__
            seen[name] += 1
            self._by_key[name if seen[name] == 1 else f"{name}-{seen[name]}"] = hook
        self._stepping = [
            (hook, Interval(hook.every, steps_per_epoch, f"{type(hook).__name__}'s every"))
            for hook in hooks
            if type(hook).after_step is not Hook.after_step
        ]
        self._report = Report()

    def after_step(self, state: RunState, read_device: Callable[[], Report]) -> bool:
        """Run the hooks that are due, and tell whether one of them made the host wait for the device."""
        was_read = False
        for hook, interval in self._stepping:
            if interval.is_due(state.step, state.epoch, state.position):
                if hook.waits and not was_read:
                    self._report, was_read = read_device(), True
                hook.after_step(state, self._report)
        return was_read

    def on_start(self, state: RunState) -> None:
        self._call("on_start", state)

    def before_eval(self, state: RunState) -> None:
        self._call("before_eval", state)

    def after_eval(self, state: RunState, metrics: Mapping[str, float]) -> None:
        self._call("after_eval", state, metrics)

    def after_score(self, state: RunState, step: int, metrics: Mapping[str, float]) -> None:
        self._call("after_score", state, step, metrics)

    def before_log(self, state: RunState) -> None:
        self._call("before_log", state)

    def after_sync(self, state: RunState) -> None:
        self._call("after_sync", state)

    def on_end(self, state: RunState) -> None:
        self._call("on_end", state)

    def _call(self, event: str, *arguments: Any) -> None:
        for hook in self._by_key.values():
            getattr(hook, event)(*arguments)

    def close(self) -> None:
        with ExitStack() as stack:
            for hook in self._by_key.values():
                stack.callback(hook.close)

    def state_dict(self) -> dict[str, dict[str, Any]]:
        return {key: state for key, hook in self._by_key.items() if (state := hook.state_dict())}

    def load_state_dict(self, saved: Mapping[str, dict[str, Any]]) -> None:
        for key, hook in self._by_key.items():
            if key in saved:
                hook.load_state_dict(saved[key])

    def replace_offered(self, weights: Mapping[str, Any]) -> None:
        for hook in self._by_key.values():
            if offered := (state := hook.state_dict()).get("offered_weights"):
                hook.load_state_dict(
                    state | {"offered_weights": {name: weights.get(name, old) for name, old in offered.items()}}
                )

    def offered_weights(self) -> dict[str, Any]:
        return offered_weights(self.state_dict())


def offered_weights(states: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """The weights that hooks offer in place of the trained ones."""
    return {
        name: array for state in states.values() for name, array in state.get("offered_weights", {}).items()
    }
