"""Lets a resume honour a native optimizer's new LR, other settings or schedule.

A checkpoint holds the settings as they stood, which a scheduler, a hook or the optimizer itself may have moved. So it
also holds them as the user gave them, and a setting that is now given otherwise wins over the saved one.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from polytrain.native.optimizers import GroupSettings, NativeOptimizer
from polytrain.step.program import Program
from polytrain.utils import durations
from polytrain.utils.tree import Tree


class GivenSettings:
    def __init__(self, program: Program) -> None:
        optimizers = {name: part.optimizer for name, part in program.parts.items()}
        self._natives = {
            name: native for name, native in optimizers.items() if isinstance(native, NativeOptimizer)
        }
        self.given: dict[str, GroupSettings] = {name: [] for name in self._natives}
        self._left: dict[str, GroupSettings] = {name: [] for name in self._natives}

    def _read(self) -> dict[str, GroupSettings]:
        return {name: native.controls.settings() for name, native in self._natives.items()}

    @contextmanager
    def fitting(self) -> Iterator[None]:
        """Whatever has changed since the last `fit` ended is the user's doing."""
        for name, now in self._read().items():
            given = self.given[name]
            for group, changed in zip(given, _changes(self._left[name], now), strict=False):
                group.update(changed)
            given += now[len(given) :]
        try:
            yield
        finally:
            self._left = self._read()

    @contextmanager
    def resuming(
        self, saved: dict[str, Tree], steps_per_epoch: int | None, has_users_hooks: bool
    ) -> Iterator[None]:
        """Surrounds the loading of `saved`. A scheduler's state that no longer fits is taken out of it first."""
        fresh, rescheduled = self._read(), set()
        scheduled = (name for name, native in self._natives.items() if native.scheduler is not None)
        for number, name in enumerate(scheduled, 1):
            key = "Scheduling" if number == 1 else f"Scheduling-{number}"
            if _reschedule(self._natives[name], saved, key, steps_per_epoch):
                rescheduled.add(name)
        wanted = self._read()
        yield
        for name, loaded in self._read().items():
            native, replayed = self._natives[name], wanted[name]
            if name in saved["given"]:
                changes = _changes(saved["given"][name], self.given[name])
            else:  # none are recorded, but where nothing else moves them, a difference is the user's
                is_clear = native.controls.is_standard and not has_users_hooks and native.watch is None
                changes = _changes(loaded if is_clear else replayed, replayed)
            for number, group in enumerate(replayed):
                keys = set(changes[number]) if number < len(changes) else set()
                if name in rescheduled or ("initial_lr" in loaded[number]) > ("initial_lr" in group):
                    keys |= {"lr", *_changes(fresh[name], replayed)[number]}
                native.controls.set_settings(number, {key: group[key] for key in keys & group.keys()})


def _reschedule(native: NativeOptimizer, saved: dict[str, Tree], key: str, steps_per_epoch: int | None) -> bool:
    """Bring the scheduler to the saved step by itself, and tell whether that is another schedule than the saved one."""
    scheduler, then = native.controls.scheduler, saved["hooks"].get(key, {})
    assert scheduler is not None
    if native.watch is not None:
        saved["hooks"][key] = scheduler.with_progress(then)
        return False
    amount, unit = durations.parse(native.interval, "every")
    if unit and amount.is_integer():
        advances = saved["epoch"] // int(amount)
    else:
        advances = saved["step"] // durations.to_steps(native.interval, steps_per_epoch, "every")
    if is_other := scheduler.catch_up(then, advances, saved["step"], saved["epoch"]):
        saved["hooks"].pop(key, None)
    return is_other


def _changes(before: GroupSettings, after: GroupSettings) -> GroupSettings:
    return [
        {key: value for key, value in new.items() if key not in old or old[key] != value}
        for old, new in zip(before, after, strict=False)
    ]
