"""A Keras optimizer: its state by the names of the model's weights, and its growth when more of them are trained."""

import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from polytrain.errors import PolytrainError
from polytrain.native.optimizers import GroupSettings, OptimizerControls
from polytrain.schedules import LRSchedule
from polytrain.utils.origins import package_of
from polytrain_keras import is_a


def innermost(optimizer: Any) -> list[Any]:
    """The optimizers that have an LR of their own. Some only wrap others."""
    return [own for own in _family(optimizer) if not _wrapped_by(own)]


def _wrapped_by(optimizer: Any) -> list[Any]:
    inner = getattr(optimizer, "inner_optimizer", None)
    return list(getattr(optimizer, "optimizers", ())) if inner is None else [inner]


def _family(optimizer: Any) -> list[Any]:
    return [optimizer, *(own for inner in _wrapped_by(optimizer) for own in _family(inner))]


class KerasControls(OptimizerControls):
    """Each optimizer that has an LR counts as a group."""

    applies_constraints = True

    def __init__(self, optimizer: Any) -> None:
        self._optimizer, self.is_standard = optimizer, package_of(type(optimizer)) == "keras"

    def _rates(self) -> list[Any]:
        return [optimizer._learning_rate for optimizer in innermost(self._optimizer)]

    def settings(self) -> GroupSettings:
        return [{"lr": float(lr.numpy())} if is_a(lr, "Variable") else {} for lr in self._rates()]

    def set_settings(self, group: int, values: Mapping[str, object]) -> None:
        if "lr" in values:
            self._rates()[group].assign(values["lr"])

    def schedules(self) -> list[LRSchedule]:
        return [lr for lr in self._rates() if is_a(lr, "optimizers.schedules.LearningRateSchedule")]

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


class KerasOptimizer:
    """`variables` has all of the model's by name, and `trained` names those that it is to update."""

    def __init__(self, optimizer: Any, variables: Mapping[str, Any], trained: Sequence[str]) -> None:
        self.optimizer, self._to_numpy = optimizer, sys.modules["keras"].ops.convert_to_numpy
        self._names = {id(variable): name for name, variable in variables.items()}
        wanted = [variables[name] for name in trained]
        if not optimizer.built:
            optimizer.build(wanted)
        elif any(optimizer._var_key(own) not in optimizer._trainable_variables_indices for own in wanted):
            self._grow(wanted)

    def _grow(self, wanted: list[Any]) -> None:
        """Keras builds an optimizer once, for one list of variables. This builds it again, and keeps what it has."""
        known = [own for own in self.optimizer._trainable_variables if id(own) in self._names]
        before = self._slots()
        for own in _family(self.optimizer):
            own._tracker.unlock()
            own.built, own._trainable_variables_indices = False, {}
            for slot in list(own._variables):
                if slot is not own._iterations and slot is not own._learning_rate:
                    own._tracker.untrack(slot)
        self.optimizer.build(list({id(own): own for own in (*known, *wanted)}.values()))
        for key, slot in self._slots().items():
            if key in before and before[key].shape == slot.shape:
                slot.assign(before[key])

    def _slots(self) -> dict[str, Any]:
        """Keras starts a slot's name with its variable's path, which has numbers that differ between processes."""
        slots: dict[str, Any] = {}
        for number, own in enumerate(_family(self.optimizer)):
            by_path = defaultdict(list)
            for variable in own._trainable_variables:
                path = re.sub("[/:]", "_", getattr(variable, "path", variable.name))
                by_path[path].append(self._names.get(id(variable), path))
            for slot in own._variables:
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

    def variables(self) -> list[Any]:
        return [variable for optimizer in _family(self.optimizer) for variable in optimizer._variables]

    def apply(self, gradients: Sequence[Any], variables: Sequence[Any]) -> None:
        # An optimizer that expects a scaled loss divides by its scale.
        self.optimizer.apply([self.optimizer.scale_loss(gradient) for gradient in gradients], variables)

    @property
    def averages(self) -> bool:
        return any(own.use_ema for own in _family(self.optimizer))

    def finish(self) -> None:
        """With `use_ema`, the weights become their averages, as at the end of Keras's `fit`."""
        self.optimizer.finalize_variable_values(self.optimizer._trainable_variables)

    def last_rates(self) -> list[float]:
        return [float(self._to_numpy(self._last_rate(own))) for own in innermost(self.optimizer)]

    def _last_rate(self, optimizer: Any) -> Any:
        lr = optimizer._learning_rate
        if is_a(lr, "optimizers.schedules.LearningRateSchedule"):
            return lr(max(int(self._to_numpy(optimizer.iterations)) - 1, 0))
        return lr() if callable(lr) else lr

    def state(self) -> dict[str, np.ndarray]:
        return {key: np.array(self._to_numpy(slot)) for key, slot in self._slots().items()}

    def set_state(self, saved: Mapping[str, np.ndarray], assign: Callable[[Any, np.ndarray], None]) -> None:
        """A slot that was not saved belongs to a weight that was frozen then, and starts afresh."""
        slots = self._numbered_slots(saved) if "keras/0" in saved else self._slots()
        for key, slot in slots.items():
            if key in saved:
                assign(slot, saved[key])

    def _numbered_slots(self, saved: Mapping[str, np.ndarray]) -> dict[str, Any]:
        """Version 0.1.0 stored the slots by their places in one list."""
        slots = {f"keras/{number}": slot for number, slot in enumerate(self.optimizer.variables)}
        shapes = {key: array.shape for key, array in saved.items() if key.startswith("keras/")}
        if shapes != {key: tuple(slot.shape) for key, slot in slots.items()}:
            raise PolytrainError(
                "The checkpoint's optimizer had other variables: other layers were frozen, or its LR was of another "
                "kind. Resume it as it was for one step, after which both may change."
            )
        return slots
