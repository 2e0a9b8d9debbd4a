"""Reads and sets a torch optimizer's groups, and runs its scheduler."""

import copy
import inspect
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from types import CellType, FunctionType, SimpleNamespace
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from polytrain.errors import PolytrainError
from polytrain.native.optimizers import (
    GroupSettings,
    OptimizerControls,
    SchedulePreview,
    SchedulerState,
)
from polytrain.storage.values import encode
from polytrain.utils.origins import package_of

# What a scheduler that follows a metric has seen so far. All else in its state is a setting.
_PROGRESS = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch", "_last_lr")


class TorchControls(OptimizerControls):
    def __init__(self, optimizer: Optimizer, scheduler: LRScheduler) -> None:
        self._optimizer, self.is_standard = optimizer, package_of(type(optimizer)) == "torch"
        if getattr(scheduler, "optimizer", None) is optimizer:
            kind = _TimmScheduler if hasattr(scheduler, "step_update") else _TorchScheduler
            self.scheduler = kind(scheduler)

    def settings(self) -> GroupSettings:
        return [
            {key: copy.copy(_as_number(value)) for key, value in group.items() if _is_setting(value)}
            for group in self._optimizer.param_groups
        ]

    def set_settings(self, group: int, values: Mapping[str, object]) -> None:
        settings = self._optimizer.param_groups[group]
        for key, value in values.items():
            if isinstance(settings.get(key), Tensor):
                settings[key].fill_(value)
            else:
                settings[key] = value

    @contextmanager
    def sweeping(self) -> Iterator[list[float]]:
        """It works on copies of all its attributes, as its `state_dict` may lack counters and inner optimizers."""
        # A scheduler may have lowered `lr`, even to 0, and has then noted what the user gave.
        given = [group.get("initial_lr", group.get("lr")) for group in self._optimizer.param_groups]
        if any(rate is None for rate in given):
            raise PolytrainError(
                f"{type(self._optimizer).__name__} sets its own learning rate, so there is none to find."
            )
        family = [self._optimizer]
        for optimizer in family:
            inner = (part for part in vars(optimizer).values() if hasattr(part, "param_groups"))
            family += [part for part in inner if all(part is not known for known in family)]
        groups = (group for optimizer in family for group in optimizer.param_groups)
        shared = {
            id(part): part for part in (*family, *(weight for group in groups for weight in group["params"]))
        }
        with ExitStack() as stack:
            for attributes in (optimizer.__dict__ for optimizer in family):
                stack.callback(attributes.update, before := dict(attributes))
                stack.callback(attributes.clear)
                attributes.update({name: _copied(value, shared) for name, value in before.items()})
            yield list(map(float, given))


def _copied(value: object, shared: dict[int, object]) -> object:
    is_model = hasattr(value, "parameters")
    try:
        return value if is_model or callable(value) else copy.deepcopy(value, shared)
    except (TypeError, RuntimeError):  # such as a lock or a process group
        return value


def _as_number(value: Any) -> Any:
    return value.item() if getattr(value, "ndim", None) == 0 else value


def _is_setting(value: object) -> bool:
    if isinstance(value, (tuple, list)):
        return bool(value) and all(isinstance(number, (int, float)) for number in value)
    return isinstance(value, (int, float, str)) or getattr(value, "ndim", None) == 0


class _TorchScheduler:
    def __init__(self, scheduler: LRScheduler) -> None:
        self._scheduler, self.needs_metric = scheduler, hasattr(scheduler, "patience")

    def advance(self, step: int, epoch: int) -> None:
        self._scheduler.step()

    def observe(self, value: float, step: int, epoch: int) -> None:
        self._scheduler.step(value)

    def state_dict(self) -> SchedulerState:
        return self._scheduler.state_dict()

    def load_state_dict(self, saved: SchedulerState) -> None:
        self._scheduler.load_state_dict(saved)

    def with_progress(self, saved: SchedulerState) -> SchedulerState:
        return self.state_dict() | {
            name: saved[name] for name in _PROGRESS if name in saved and "best" in saved
        }

    def catch_up(self, saved: SchedulerState, advances: int, step: int, epoch: int) -> bool:
        if "best" not in saved:
            advances = saved.get("last_epoch", advances)
        if getattr(self._scheduler, "last_epoch", 0) > advances:  # it cannot go back, and the saved state can
            return False
        self._replay(advances, step, epoch)
        return _comparable(self.state_dict()) != _comparable(saved)

    def _replay(self, advances: int, step: int, epoch: int) -> None:
        scheduler = self._scheduler
        # A chain has no count of its own.
        counter = (
            scheduler if hasattr(scheduler, "last_epoch") else getattr(scheduler, "_schedulers", [None])[0]
        )
        # torch warns of a scheduler that steps before its optimizer.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            try:
                for _ in range(advances - getattr(counter, "last_epoch", 0)):
                    scheduler.step()
            except ValueError as error:
                raise PolytrainError(
                    f"The scheduler does not reach step {step}, where the run goes on: {error}. Give it a longer schedule."
                ) from None

    def preview(self) -> SchedulePreview | None:
        optimizer = self._scheduler.optimizer
        groups = [{key: _as_number(value) for key, value in group.items()} for group in optimizer.param_groups]
        stand_in = SimpleNamespace(
            param_groups=groups, defaults=getattr(optimizer, "defaults", {}), step=lambda: None
        )

        def rates() -> Iterator[float]:
            while True:
                yield max(float(group["lr"]) for group in groups)
                twin.step()

        with suppress(TypeError, ValueError, RecursionError):
            twin = _detached(self._scheduler, optimizer, stand_in)
            # These mark CyclicLR, and the cosine without restarts.
            kinds = hasattr(twin, "step_ratio"), hasattr(twin, "T_max")
            return SchedulePreview(type(twin).__name__, len(groups), rates(), *kinds)
        return None


class _TimmScheduler(_TorchScheduler):
    """It is a function of the time, and uses whichever unit it counts."""

    def advance(self, step: int, epoch: int) -> None:
        self._scheduler.step_update(step)
        self._scheduler.step(epoch)

    def observe(self, value: float, step: int, epoch: int) -> None:
        self._scheduler.step_update(step, value)
        self._scheduler.step(epoch, value)

    def _replay(self, advances: int, step: int, epoch: int) -> None:
        self.advance(step, epoch)

    def preview(self) -> None: ...


def _comparable(state: SchedulerState) -> object:
    """The last LR may have been a hook's. Of a schedule that is a function, it is all that the state shows."""

    def without_last_lr(value: object) -> object:
        if isinstance(value, dict):
            return {key: without_last_lr(part) for key, part in value.items() if key != "_last_lr"}
        return list(map(without_last_lr, value)) if isinstance(value, list) else value

    return encode(dict(state) if "lr_lambdas" in repr(state) else without_last_lr(dict(state)), "scheduler", {})


def _detached(value: Any, optimizer: Optimizer, stand_in: object) -> Any:
    """A copy of a scheduler, and of those inside it, that moves `stand_in`. A deep copy might take the model along."""
    if value is optimizer:
        return stand_in
    if type(value) in (list, tuple):
        return type(value)(_detached(part, optimizer, stand_in) for part in value)
    if type(value) is dict:
        return {key: _detached(part, optimizer, stand_in) for key, part in value.items()}
    if getattr(value, "optimizer", None) is optimizer:
        twin = copy.copy(value)
        twin.__dict__ = _detached(vars(value), optimizer, stand_in)
        return twin
    if isinstance(value, FunctionType):
        return _with_copied_variables(value)
    if callable(value) and not inspect.isroutine(value):  # LambdaLR takes objects that have a state
        return copy.copy(value)
    return _as_number(value)


def _with_copied_variables(function: FunctionType) -> FunctionType:
    """A function may count its calls, or take its values from an iterator."""

    def copied(value: object) -> object:
        return copy.copy(value) if isinstance(value, (Iterator, list, dict, set)) else value

    code, names = function.__code__, function.__globals__
    names = names | {name: copied(names[name]) for name in code.co_names if name in names}
    cells = tuple(CellType(copied(cell.cell_contents)) for cell in function.__closure__ or ())
    twin = FunctionType(code, names, None, tuple(map(copied, function.__defaults__ or ())), cells)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin
