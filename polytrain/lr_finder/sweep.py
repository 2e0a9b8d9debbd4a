"""Trains at a rising learning rate (Smith, 2015), and puts back all that this changed."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass

import numpy as np

from polytrain import schedules
from polytrain.data.loading import generators
from polytrain.data.loading.source import BatchSource
from polytrain.distributed.replicas import require_same
from polytrain.errors import PolytrainError, require_count, require_number, warn
from polytrain.loop.feeding import preparation
from polytrain.loop.interrupts import CtrlC
from polytrain.loop.stepping import take_step
from polytrain.lr_finder.curve import LRCurve
from polytrain.native.models import interface_of
from polytrain.native.optimizers import NativeOptimizer
from polytrain.scheduling.schedule import batch_factor
from polytrain.state import RunState
from polytrain.step.program import Program
from polytrain.step.strategies.model_scope import ModelScope


@dataclass(frozen=True)
class SweepOptions:
    min_lr: float
    max_lr: float
    steps: int
    batch_size: int | None
    class_weight: Mapping[int, float] | None

    def __post_init__(self) -> None:
        require_count("steps", self.steps, minimum=10)
        if not 0 < require_number("min_lr", self.min_lr) < require_number("max_lr", self.max_lr):
            raise PolytrainError(
                f"find_lr cannot rise from {self.min_lr} to {self.max_lr}. Give 0 < min_lr < max_lr."
            )


def find(
    state: RunState,
    scope: ModelScope,
    open_data: Callable[[], BatchSource],
    options: SweepOptions,
    ctrl_c: CtrlC,
) -> LRCurve:
    strategy, program = state.strategy, state.trainer.program
    if program.step is not None:
        raise PolytrainError(
            "A step of your own has several optimizers and losses, and find_lr follows one. Find each rate with a "
            "Trainer that has one model, one loss and one optimizer."
        )
    if program.loss is None or program.optimizer is None:
        raise PolytrainError("find_lr needs a loss and an optimizer. Pass both to the Trainer.")
    with scope.call():
        train = open_data()
    if not program.groups:
        raise PolytrainError("The model has no parameter to train: it has none, or all are frozen.")
    if train.runs_once:
        state.swept_iterator = train.loader
        warn(
            f"{train.reading.name} is an iterator, so a later fit will not see the batches that find_lr takes."
        )
    if strategy.processes > 1:
        require_same(strategy, {key: str(value) for key, value in vars(options).items()})
    tried = np.geomspace(options.min_lr, options.max_lr, options.steps)
    ctrl_c.hold()
    with (
        generators.left_unchanged(train.loader),
        _setting_rates(program, state.step, train) as set_rate,
        _undone(state, scope),
        scope.call(training=True),
        closing(train.batches(0, 0, 0)) as batches,
    ):
        prepare, losses = preparation(state, train, options.class_weight, state.phase), list[float]()
        for lr in tried:
            take_step(strategy, state.trainer.program, prepare(next(batches)), set_rate(float(lr)), state.phase)
            loss = sum(sum(steps[-1].terms.values()) for steps in strategy.gather(strategy.read_steps()))
            if not math.isfinite(loss) or ctrl_c.presses:
                break
            losses.append(loss)
            if _has_diverged(losses):
                break
    if ctrl_c.presses:
        raise KeyboardInterrupt
    if not losses:
        raise PolytrainError(
            "The loss is not finite before any update. Check the data and the model's weights."
        )
    curve = LRCurve(tried[: len(losses)], np.array(losses))
    _warn_if_unclear(curve, options)
    return curve


@contextmanager
def _setting_rates(program: Program, step: int, train: BatchSource) -> Iterator[Callable[[float], list[float]]]:
    """Gives a function that sets the next step's rate, and returns what `train_step` is to be given.

    Groups keep the ratios that their rates have at `step`, and the optimizer is left as it was.
    """
    train.agree_on_epochs()
    optimizer, steps_per_epoch = program.optimizer, train.steps_per_epoch
    assert optimizer is not None
    if not isinstance(optimizer, NativeOptimizer):
        factor = batch_factor(optimizer, train.batch_size, "find_lr")
        scales = [float(schedules.in_steps(group.lr_scale, steps_per_epoch)(step)) for group in program.groups]
        yield lambda lr: [lr * factor * scale for scale in scales]
        return

    def assign(lr: float) -> list[float]:
        first = next(filter(None, given), None)
        for group, rate in enumerate(given):
            optimizer.controls.set_settings(group, {"lr": lr if first is None else lr * (rate / first)})
        return [0.0]

    with optimizer.controls.sweeping() as given:
        yield assign


@contextmanager
def _undone(state: RunState, scope: ModelScope) -> Iterator[None]:
    """Outside the scope of training, at whose end an optimizer may still move the weights."""
    strategy, program = state.strategy, state.trainer.program
    model = interface_of(program.model)
    with scope.call():
        trained = set(program.trained)
        strategy.initialise()
        weights = strategy.weight_shards(
            [name for name, entry in program.entries.items() if name in trained or entry.is_buffer]
        )
        slots, extra = strategy.optimizer_state(), copy.deepcopy(model.extra_state())
    try:
        with program.preserving_buffers():
            yield
    finally:
        with scope.call():
            strategy.read_steps()
            strategy.read_scores()
            strategy.set_weights(weights)
            strategy.set_optimizer_state(slots)
            if extra:
                model.set_extra_state(extra)


def _has_diverged(losses: list[float]) -> bool:
    """Whether three steps in a row lie far above where the loss began. One alone may be a hard batch."""
    start = float(np.median(losses[:5]))
    return len(losses) > 7 and min(losses[-3:]) > start + 3 * max(abs(start), np.ptp(losses[:5]))


def _warn_if_unclear(curve: LRCurve, options: SweepOptions) -> None:
    if curve.suggestion is None:
        has_diverged = len(curve.rates) < options.steps
        warn(
            f"The loss did not clearly fall at any rate from {options.min_lr:g} to {curve.rates[-1]:.2g}, so none is "
            f"suggested. Try more steps, a larger batch or {'a lower min_lr' if has_diverged else 'a higher max_lr'}."
        )
