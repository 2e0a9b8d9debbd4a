"""Makes any optimizer take a step at a given learning rate, and leaves it as it was."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from polytrain import schedules
from polytrain.errors import PolytrainError
from polytrain.native.optimizers import NativeOptimizer
from polytrain.step.program import Program
from polytrain_keras import models as keras
from polytrain_keras.optimizers import innermost

SetRate = Callable[[float], list[float]]
"""Sets the rate of the next step, and returns what `train_step` is to be given."""


def controlled(
    program: Program, step: int, steps_per_epoch: int | None, batch_size: int | None
) -> AbstractContextManager[SetRate]:
    """Groups keep the ratios that their rates have at `step`."""
    optimizer: Any = program.optimizer
    if isinstance(optimizer, NativeOptimizer):
        return (_keras if keras.is_a(optimizer.optimizer, "Optimizer") else _torch)(optimizer.optimizer)
    factor = 1.0
    if optimizer.base_batch_size is not None:
        if batch_size is None:
            raise PolytrainError(
                "base_batch_size needs the size of a step's batch. Pass batch_size to find_lr."
            )
        factor = batch_size / optimizer.base_batch_size
    scales = [float(schedules.in_steps(group.lr_scale, steps_per_epoch)(step)) for group in program.groups]
    return nullcontext(lambda lr: [lr * factor * scale for scale in scales])


def _ratios(rates: list[float]) -> list[float]:
    first = next(filter(None, rates), None)
    return [1.0 if first is None else rate / first for rate in rates]


@contextmanager
def _keras(optimizer: Any) -> Iterator[SetRate]:
    variables = [own._learning_rate for own in innermost(optimizer)]
    if not all(keras.is_a(own, "Variable") for own in variables):
        raise PolytrainError(
            "The Keras optimizer's learning rate is a schedule, which find_lr cannot set. Find the rate with an "
            "optimizer that has a number, and then make the schedule from it."
        )
    given = [float(own.numpy()) for own in variables]

    def assign(rates: list[float]) -> list[float]:
        for variable, rate in zip(variables, rates, strict=True):
            variable.assign(rate)
        return [0.0]

    try:
        yield lambda lr: assign([lr * ratio for ratio in _ratios(given)])
    finally:
        assign(given)


@contextmanager
def _torch(optimizer: Any) -> Iterator[SetRate]:
    # A scheduler may have lowered `lr`, even to 0, and has then noted what the user gave.
    given = [group.get("initial_lr", group.get("lr")) for group in optimizer.param_groups]
    if any(rate is None for rate in given):
        raise PolytrainError(
            f"{type(optimizer).__name__} sets its own learning rate, so there is none to find."
        )
    ratios = _ratios(list(map(float, given)))

    def assign(lr: float) -> list[float]:
        for group, ratio in zip(optimizer.param_groups, ratios, strict=True):
            group["lr"] = group["lr"].new_tensor(lr * ratio) if hasattr(group["lr"], "fill_") else lr * ratio
        return [0.0]

    with _on_copies(optimizer):
        yield assign


@contextmanager
def _on_copies(optimizer: Any) -> Iterator[None]:
    """Meanwhile it works on copies of all its attributes, as its `state_dict` may lack counters and inner optimizers."""
    family = [optimizer]
    for own in family:
        family += [
            part
            for part in vars(own).values()
            if hasattr(part, "param_groups") and all(part is not known for known in family)
        ]
    parameters = (weight for own in family for group in own.param_groups for weight in group["params"])
    shared = {id(own): own for own in (*family, *parameters)}
    with ExitStack() as stack:
        for own in family:
            attributes = dict(vars(own))
            stack.callback(vars(own).update, attributes)
            stack.callback(vars(own).clear)
            vars(own).update({name: _copied(value, shared) for name, value in attributes.items()})
        yield


def _copied(value: Any, shared: dict[int, Any]) -> Any:
    is_model = hasattr(value, "parameters")
    try:
        return value if is_model or callable(value) else copy.deepcopy(value, shared)
    except (TypeError, RuntimeError):  # such as a lock or a process group
        return value
