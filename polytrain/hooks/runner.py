"""Calls the hooks of a run, and keeps their states."""

import copy
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import numpy as np

from polytrain.distributed.cancellation import Cancelled
from polytrain.errors import PolytrainError
from polytrain.hooks.base import AveragedWeights, Hook, HookState
from polytrain.state import Report, RunState, Trainer
from polytrain.utils.durations import Interval
from polytrain.utils.origins import is_polytrains

H = TypeVar("H", bound=Hook)
HookStates = dict[str, HookState]


@dataclass
class _Uses:
    """Of one hook, which several Trainers may share."""

    trainer: weakref.ref[Trainer]
    """The one whose state the hook has now."""
    first: HookState = field(default_factory=dict)
    of_others: weakref.WeakKeyDictionary[Trainer, HookState] = field(default_factory=weakref.WeakKeyDictionary)


# By a hook's id, and not on the hook, which may be pickled or give all its attributes as its state.
_uses: dict[int, _Uses] = {}


class HookRunner:
    """Iterating gives the hooks in their order."""

    def __init__(self, state: RunState, read_device: Callable[[], Report]) -> None:
        self._state, self._read_device, self._report = state, read_device, Report()
        self._by_key: dict[str, Hook] = {}
        self._stepping: list[tuple[Hook, Interval]] = []

    def install(self, hooks: Sequence[Hook]) -> None:
        seen: Counter[str] = Counter()
        for hook in hooks:
            seen[name := type(hook).__name__] += 1
            self._by_key[name if seen[name] == 1 else f"{name}-{seen[name]}"] = hook
            if type(hook).after_step is not Hook.after_step:
                self._stepping.append(
                    (hook, Interval(hook.every, self._state.steps_per_epoch, f"{name}'s every"))
                )

    def __iter__(self) -> Iterator[Hook]:
        return iter(self._by_key.values())

    def after_step(self, epochs_only: bool = False) -> bool:
        """Run the hooks that are due, and tell whether one of them made the host wait for the device."""
        state, was_read = self._state, False
        for hook, interval in self._stepping:
            if interval.is_due(None if epochs_only else state.step, state.epoch, state.position):
                if hook.waits and not was_read:
                    self._report, was_read = self._read_device(), True
                hook.after_step(state, self._report)
        return was_read

    @contextmanager
    def evaluating(self, may_cancel: bool) -> Iterator[None]:
        """Calls `before_eval`, and undoes it if the evaluation is cancelled."""
        state, undoing = self._state, []
        try:
            for hook in self:
                # A user's `before_eval` may swap weights in, which a checkpoint must not take for the trained ones.
                kind = type(hook)
                if may_cancel and not is_polytrains(kind.before_eval) and kind.cancel_eval is Hook.cancel_eval:
                    undoing.append(partial(state.strategy.set_weights, state.strategy.weight_shards()))
                    if saved := copy.deepcopy(hook.state_dict()):
                        undoing.append(partial(hook.load_state_dict, saved))
                undoing.append(partial(hook.cancel_eval, state))
                hook.before_eval(state)
            yield
        except (Cancelled, KeyboardInterrupt):
            for undo in reversed(undoing):
                undo()
            raise

    def close(self) -> None:
        with ExitStack() as stack:
            for hook in self:
                stack.callback(hook.close)

    def state_dict(self) -> HookStates:
        return {key: saved for key, hook in self._by_key.items() if (saved := hook.state_dict())}

    def load_state_dict(self, saved: HookStates) -> None:
        for key, hook in self._by_key.items():
            if key in saved:
                hook.load_state_dict(saved[key])


def find(hooks: Iterable[Hook], kind: type[H]) -> H | None:
    """The hook of a kind that a run has at most one of."""
    found = [hook for hook in hooks if isinstance(hook, kind)]
    if len(found) > 1:
        raise PolytrainError(
            f"hooks holds {len(found)} {kind.__name__} hooks, and a run has one. Keep one of them."
        )
    return found[0] if found else None


def claim(hooks: Iterable[Hook], trainer: Trainer) -> None:
    """Give each hook the state that `trainer` left it in, or else the one that it was first given in."""
    for hook in hooks:
        if (uses := _uses.get(id(hook))) is None:
            weakref.finalize(hook, _uses.pop, id(hook), None)
            uses = _uses[id(hook)] = _Uses(weakref.ref(trainer))
            with suppress(Exception):  # one that makes its state in on_start has none yet, and resets itself
                uses.first = copy.deepcopy(hook.state_dict())
        elif uses.first and (last := uses.trainer()) is not trainer:
            if last is not None:
                uses.of_others[last] = copy.deepcopy(hook.state_dict())
            hook.load_state_dict(copy.deepcopy(uses.of_others.pop(trainer, uses.first)))
            uses.trainer = weakref.ref(trainer)


def averaged_weights(states: HookStates) -> dict[str, np.ndarray]:
    """The weights in the states of hooks that stand in for the trained ones. Later hooks win."""
    averages = (
        value for saved in states.values() for value in saved.values() if isinstance(value, AveragedWeights)
    )
    return {name: array for average in averages for name, array in average.items()}


def replace_averaged(hooks: Iterable[Hook], weights: Mapping[str, np.ndarray]) -> None:
    for hook in hooks:
        saved = hook.state_dict() or {}
        replaced = {
            key: AveragedWeights({name: weights.get(name, old) for name, old in average.items()})
            for key, average in saved.items()
            if isinstance(average, AveragedWeights) and average
        }
        if replaced:
            hook.load_state_dict(saved | replaced)
