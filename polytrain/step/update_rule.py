"""Keeps the slots of an optimizer of `polytrain.optim`, and runs its rule on any backend."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from polytrain import ops
from polytrain.errors import PolytrainError, listing, suggest
from polytrain.native.models import interface_of
from polytrain.nn.twins import Built
from polytrain.ops import Tensor
from polytrain.optim.base import STEP, Context, Optimizer, ResolvedGroup, Slots
from polytrain.optim.layouts import WeightLayout
from polytrain.optim.rules import SGD, ignores_layout, is_fusable
from polytrain.step.program import Program
from polytrain.step.update import Gradients, Kernels, Update, VariableUpdate
from polytrain.utils import tree


def rule_of(program: Program) -> Optimizer:
    """A Trainer without an optimizer trains no parameter, so any rule will do."""
    return program.optimizer if isinstance(program.optimizer, Optimizer) else SGD()


class _GivenSlots(dict[str, Tensor]):
    """A copy for a rule, which explains a slot that is missing."""

    def __init__(self, rule_name: str, slots: Slots) -> None:
        super().__init__(slots)
        self._rule_name = rule_name

    def __missing__(self, slot: str) -> Tensor:
        advice = suggest(slot, self) if self else "Name it in `slots`."
        raise PolytrainError(
            f"{self._rule_name}.update reads the slot {slot!r}, which it does not have. "
            f"{'The count of updates is context.step.' if slot == STEP else advice}"
        )


class RuleUpdate(Update):
    """State is stored as `PARAMETER/SLOT`. An adapter's fused kernels replace `_apply`, and keep the rest."""

    _step_type: type = np.int64

    def __init__(self, program: Program, built: Built, kernels: Kernels) -> None:
        super().__init__(program, built, kernels)
        (self.rule, self._groups), self._rule_name = self._resolve(), type(program.optimizer).__name__
        self.parameters = {name: self.tensors[name] for group in self._groups for name in group.parameters}
        self._layouts = {} if ignores_layout(self.rule) else self._find_layouts()
        self._slots = {name: self._new_slots(name) for name in self.parameters}
        # One vector, so that all counts advance together. Fused SGD alone keeps none.
        self._counts_steps = STEP in self.rule.slots or not is_fusable(self.rule)
        # TensorFlow's workers crash on a variable without values.
        self._steps = kernels.variable(np.zeros(len(self.parameters) or 1, self._step_type))
        self._parked: dict[str, np.ndarray] = {}

    def _resolve(self) -> tuple[Optimizer, list[ResolvedGroup]]:
        return rule_of(self.program), self.program.groups

    def _find_layouts(self) -> dict[str, WeightLayout]:
        """For the weights that are not stored as torch stores them."""
        return interface_of(self.program.model).layouts()

    def _shape(self, name: str) -> tuple[int, ...]:
        return self._layouts[name].shape if name in self._layouts else self.program.entries[name].shape

    def _new_slots(self, name: str) -> dict[str, Tensor]:
        """One in the parameter's shape is laid out in memory as that is."""
        like, shape = None if name in self._layouts else self.parameters[name], self._shape(name)
        first = self._first_slots(name).items()
        return {
            slot: self._kernels.variable(value, like if value.shape == shape else None) for slot, value in first
        }

    def _first_slots(self, name: str) -> dict[str, np.ndarray]:
        slots = self.rule.init(name, self._shape(name)) if isinstance(self.rule.slots, (tuple, list)) else None
        if (
            not isinstance(slots, Mapping)
            or STEP in slots
            or not all(str(slot).isidentifier() for slot in slots)
        ):
            raise PolytrainError(
                f'{self._rule_name}.slots must be a tuple of names such as ("mean",), and init must return a dict of '
                f"arrays by such names. None is {STEP!r}: the count of updates is kept for you, in context.step."
            )
        return {slot: np.asarray(value, self.program.dtype) for slot, value in slots.items()}

    def _advance_steps(self, gradients: Gradients) -> Tensor:
        """The counts of updates, with this one for the parameters that have a gradient."""
        return self._steps + ops.asarray([int(name in gradients) for name in self.parameters], like=self._steps)

    def _apply(self, gradients: Gradients, rates: Sequence[Tensor], finite: Tensor) -> None:
        self._kernels.assign_if(finite, self._assignments(gradients, rates))

    def _assignments(self, gradients: Gradients, rates: Sequence[Tensor]) -> Iterator[VariableUpdate]:
        """One for each parameter, so that only one parameter's new values are held at a time."""
        steps = self._advance_steps(gradients)
        counts, places = ops.astype(steps, self.program.dtype), {n: i for i, n in enumerate(self.parameters)}
        for group, lr in zip(self._groups, rates, strict=True):
            for name in filter(gradients.__contains__, group.parameters):
                variables = [self.parameters[name], *self._slots[name].values()]
                context = Context(name, lr, group.weight_decay, counts[places[name]])
                values = list(map(ops.stop_gradient, variables))
                yield variables, self._run_rule(gradients[name], values, context)
        yield [self._steps], [steps]

    def _run_rule(self, gradient: Tensor, values: Sequence[Tensor], context: Context) -> list[Tensor]:
        """Takes the values of a parameter and then of its slots, as they are stored, to their next ones."""
        weight, layout = values[0], self._layouts.get(context.name)
        slots = dict(zip(self._slots[context.name], values[1:], strict=True))
        # A graph may not know the shape of a gradient that was sparse.
        gradient = ops.reshape(gradient, weight.shape)
        if layout:
            weight, gradient = layout.to_torch(weight), layout.to_torch(gradient)
        given = _GivenSlots(self._rule_name, slots)
        match self.rule.update(*self.rule.decay(weight, gradient, context), given, context):
            case tuple((new_weight, Mapping() as new_slots)) if new_slots.keys() == slots.keys():
                after = [new_weight, *(new_slots[slot] for slot in slots)]
            case _:
                raise PolytrainError(
                    f"{self._rule_name}.update must return the new weight and a dict of just the slots {list(slots)} "
                    f"of {context.name}. Name each one in `slots`, and return all of them."
                )
        names = ["weight", *(f"slot {slot!r}" for slot in slots)]
        for what, old, new in zip(names, [weight, *slots.values()], after, strict=True):
            if not isinstance(new, type(weight)) or (new.shape, new.dtype) != (old.shape, old.dtype):
                raise PolytrainError(
                    f"{self._rule_name}.update gave {tree.describe(new)} for the {what} of {context.name}, which is "
                    f"{tree.describe(old)}. Return a tensor of that shape and type. A slot has its parameter's "
                    "shape, unless init gives it another."
                )
        return [layout.from_torch(after[0], values[0].shape) if layout else after[0], *after[1:]]

    def _samples(self) -> Iterator[tuple[list[Tensor], Context]]:
        """The variables of one parameter of each kind, on which an adapter tries the rule before training starts."""
        kinds = {
            (len(self.parameters[name].shape), *self._slots[name]): (name, group.weight_decay)
            for group in self._groups
            for name in group.parameters
        }
        for name, decay in kinds.values():
            lr, step = (ops.asarray(value, like=self.parameters[name]) for value in (1e-3, 1.0))
            yield [self.parameters[name], *self._slots[name].values()], Context(name, lr, decay, step)

    def state(self) -> dict[str, np.ndarray]:
        slots = {
            f"{name}/{slot}": variable
            for name, slots in self._slots.items()
            for slot, variable in slots.items()
        }
        counts = self._kernels.read({STEP: self._steps})[STEP] if self._counts_steps else ()
        steps = {
            f"{name}/{STEP}": np.array(n, np.int64) for name, n in zip(self.parameters, counts, strict=False)
        }
        return self._parked | super().state() | self._kernels.read(slots) | steps

    def set_state(self, saved: Mapping[str, np.ndarray]) -> None:
        """A parameter that has no saved state was frozen until now, and starts afresh."""
        by_name: dict[str, dict[str, np.ndarray]] = {}
        for key, array in saved.items():
            name, _, slot = key.rpartition("/")
            by_name.setdefault(name, {})[slot] = array
        for name, variables in self._slots.items():
            first, stored = self._first_slots(name), by_name.get(name, {})
            # Fused SGD may gain or lose its momentum, as a buffer of zeros is a true start.
            if stored and self._counts_steps:
                self._require_same_slots(name, first, stored)
            self._kernels.write(variables, {slot: stored.get(slot, value) for slot, value in first.items()})
        steps = [saved.get(f"{name}/{STEP}", 0) for name in self.parameters] or [0]
        self._kernels.write({STEP: self._steps}, {STEP: np.array(steps, self._step_type)})
        # The state of weights that are frozen now is kept for when they are trained again.
        idle = self.tensors.keys() - self.parameters.keys()
        self._parked = {key: array for key, array in saved.items() if key.rpartition("/")[0] in idle}
        super().set_state(saved)

    def _require_same_slots(self, name: str, expected: Mapping[str, np.ndarray], saved: Slots) -> None:
        now, then = (
            sorted(f"{slot} {list(array.shape)}" for slot, array in slots.items() if slot != STEP)
            for slots in (expected, saved)
        )
        if now != then:
            raise PolytrainError(
                f"The checkpoint's optimizer kept {listing(then) or 'no slots'} for {name}, and this {self._rule_name} "
                f"keeps {listing(now) or 'none'}. Restore its settings, or start a new run from these weights with "
                "trainer.load (weights=RUN in a recipe)."
            )
