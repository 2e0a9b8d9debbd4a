"""Calls the hooks of a run, in order."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from polytrain.distributed.cancellation import Cancelled
from polytrain.distributed.replicas import own_weights
from polytrain.hooks.base import OLD_AVERAGE_KEY, AveragedWeights, Hook
from polytrain.state import Report, RunState
from polytrain.utils.durations import Interval


class HookRunner:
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

    def after_step(self, state: RunState, read_device: Callable[[], Report], epochs_only: bool = False) -> bool:
        """Run the hooks that are due, and tell whether one of them made the host wait for the device."""
        was_read = False
        for hook, interval in self._stepping:
            if interval.is_due(None if epochs_only else state.step, state.epoch, state.position):
                if hook.waits and not was_read:
                    self._report, was_read = read_device(), True
                hook.after_step(state, self._report)
        return was_read

    def on_start(self, state: RunState) -> None:
        self._call("on_start", state)

    @contextmanager
    def evaluating(self, state: RunState, may_cancel: bool) -> Iterator[None]:
        """Calls `before_eval`, and undoes it if the evaluation is cancelled."""
        strategy, undoing = state.strategy, []
        try:
            for hook in self._by_key.values():
                if may_cancel and _needs_undoing(hook):
                    undoing.append(partial(strategy.set_weights, own_weights(strategy)))
                    if saved := copy.deepcopy(hook.state_dict()):
                        undoing.append(partial(hook.load_state_dict, saved))
                undoing.append(partial(hook.cancel_eval, state))
                hook.before_eval(state)
            yield
        except (Cancelled, KeyboardInterrupt):
            for undo in reversed(undoing):
                undo()
            raise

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

    def replace_averaged(self, weights: Mapping[str, Any]) -> None:
        for hook in self._by_key.values():
            state = hook.state_dict()
            replaced = {
                key: AveragedWeights({name: weights.get(name, old) for name, old in average.items()})
                for key, average in _averages(state or {}).items()
            }
            if replaced:
                hook.load_state_dict(state | replaced)


def _needs_undoing(hook: Hook) -> bool:
    """A user's `before_eval` may swap weights in, which a checkpoint must not take for the trained ones."""
    kind = type(hook)
    return not kind.before_eval.__module__.startswith("polytrain") and kind.cancel_eval is Hook.cancel_eval


def averaged_weights(states: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """The weights in the states of hooks that stand in for the trained ones. Later hooks win."""
    averages = (average for state in states.values() for average in _averages(state).values())
    return {name: array for average in averages for name, array in average.items()}


def _averages(state: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    return {
        key: own
        for key, own in state.items()
        if (isinstance(own, AveragedWeights) or key == OLD_AVERAGE_KEY) and own
    }
