"""A Keras optimizer: its rates, its state by the names of the model's weights, and its part in an update."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from polytrain.errors import PolytrainError
from polytrain.migration.checkpoints import named_keras_slots
from polytrain.native.optimizers import GroupSettings, OptimizerControls
from polytrain.schedules import LRSchedule
from polytrain.step.update import Gradients, NativeUpdate
from polytrain.utils.origins import package_of
from polytrain_keras import is_a

if TYPE_CHECKING:
    from keras import Optimizer, Variable

_SCHEDULE = "optimizers.schedules.LearningRateSchedule"


def _wrapped_by(optimizer: Optimizer) -> list[Optimizer]:
    inner = getattr(optimizer, "inner_optimizer", None)
    return list(getattr(optimizer, "optimizers", ())) if inner is None else [inner]


def _family(optimizer: Optimizer) -> list[Optimizer]:
    return [optimizer, *(member for inner in _wrapped_by(optimizer) for member in _family(inner))]


def _innermost(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizers that have an LR of their own. Some only wrap others."""
    return [member for member in _family(optimizer) if not _wrapped_by(member)]


class KerasControls(OptimizerControls):
    """Each optimizer that has an LR counts as a group."""

    applies_constraints = True

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer, self.is_standard = optimizer, package_of(type(optimizer)) == "keras"

    def _rates(self) -> list[Variable]:
        return [optimizer._learning_rate for optimizer in _innermost(self._optimizer)]

    def settings(self) -> GroupSettings:
        return [{"lr": float(lr.numpy())} if is_a(lr, "Variable") else {} for lr in self._rates()]

    def set_settings(self, group: int, values: Mapping[str, object]) -> None:
        if "lr" in values:
            self._rates()[group].assign(values["lr"])

    def schedules(self) -> list[LRSchedule]:
        return [lr for lr in self._rates() if is_a(lr, _SCHEDULE)]

    @contextmanager
    def sweeping(self) -> Iterator[list[float]]:
        if not all(given := self.settings()):
            raise PolytrainError(
                "The Keras optimizer's learning rate is a schedule, which find_lr cannot set. Find the rate with an "
                "optimizer that has a number, and then make the schedule from it."
            )
        try:
            yield [float(lr.numpy()) for lr in self._rates()]
        finally:
            for group, values in enumerate(given):
                self.set_settings(group, values)


class KerasUpdate(NativeUpdate):
    """What does not depend on the framework. An adapter decides where and whether the optimizer runs."""

    def _build(self, variables: Mapping[str, Variable]) -> None:
        """`variables` has all of the model's, by name."""
        optimizer, wanted = self.optimizer, [variables[name] for name in self.parameters]
        self._names = {id(variable): name for name, variable in variables.items()}
        if not optimizer.built:
            optimizer.build(wanted)
        elif any(optimizer._var_key(weight) not in optimizer._trainable_variables_indices for weight in wanted):
            self._grow(wanted)

    def _grow(self, wanted: list[Variable]) -> None:
        """Keras builds an optimizer once, for one list of variables. This builds it again, and keeps what it has."""
        known = [weight for weight in self.optimizer._trainable_variables if id(weight) in self._names]
        before = self._slots()
        for member in _family(self.optimizer):
            member._tracker.unlock()
            member.built, member._trainable_variables_indices = False, {}
            for slot in list(member._variables):
                if slot is not member._iterations and slot is not member._learning_rate:
                    member._tracker.untrack(slot)
        self.optimizer.build(list({id(weight): weight for weight in (*known, *wanted)}.values()))
        for key, slot in self._slots().items():
            if key in before and before[key].shape == slot.shape:
                slot.assign(before[key])

    def _slots(self) -> dict[str, Variable]:
        """Keras starts a slot's name with its variable's path, which has numbers that differ between processes."""
        slots: dict[str, Variable] = {}
        for number, member in enumerate(_family(self.optimizer)):
            by_path = defaultdict(list)
            for variable in member._trainable_variables:
                path = re.sub("[/:]", "_", getattr(variable, "path", variable.name))
                by_path[path].append(self._names.get(id(variable), path))
            for slot in member._variables:
                cuts = (match.start() for match in reversed(list(re.finditer("_", slot.name))))
                if cut := next((cut for cut in cuts if slot.name[:cut] in by_path), None):
                    keys = [f"keras/{name}/{slot.name[cut + 1 :]}" for name in by_path[slot.name[:cut]]]
                else:
                    keys = [f"keras/{number}/{slot.name.rstrip('_0123456789')}"]
                key = next((key for key in keys if key not in slots), keys[0])
                while key in slots:
                    key += "'"
                slots[key] = slot
        return slots

    def _run_optimizer(self, gradients: Gradients, variables: Mapping[str, Variable]) -> None:
        # An optimizer that expects a scaled loss divides by its scale.
        scaled = list(map(self.optimizer.scale_loss, gradients.values()))
        self.optimizer.apply(scaled, [variables[name] for name in gradients])

    def finish(self, is_complete: bool = True) -> None:
        """With `use_ema`, the weights become their averages, as at the end of Keras's `fit`."""
        if is_complete:
            self.optimizer.finalize_variable_values(self.optimizer._trainable_variables)

    @property
    def _averages(self) -> bool:
        return any(member.use_ema for member in _family(self.optimizer))

    @property
    def last_rates(self) -> list[float]:
        def last_rate(member: Optimizer) -> float:
            lr = member._learning_rate
            if is_a(lr, _SCHEDULE):
                return float(lr(max(int(member.iterations) - 1, 0)))
            return float(lr() if callable(lr) else lr.numpy())

        return list(map(last_rate, _innermost(self.optimizer)))

    def state(self) -> dict[str, np.ndarray]:
        return super().state() | {key: np.array(slot.numpy()) for key, slot in self._slots().items()}

    def set_state(self, saved: Mapping[str, np.ndarray]) -> None:
        """A slot that was not saved belongs to a weight that was frozen then, and starts afresh."""
        super().set_state(saved)
        slots = self._slots()
        keys = {id(slot): key for key, slot in slots.items()}
        saved = named_keras_slots(
            saved, {keys.get(id(slot), slot.path): tuple(slot.shape) for slot in self.optimizer.variables}
        )
        values = {key: slot.value for key, slot in slots.items()}
        self._kernels.write(values, {key: saved[key] for key in slots if key in saved})
