"""torch's SGD, Adam and AdamW objects, run by polytrain's rules with the settings that they have at each step."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import tensorflow as tf

from polytrain import optim, schedules
from polytrain.errors import PolytrainError
from polytrain.native.models import type_name
from polytrain.optim.base import STEP, ResolvedGroup
from polytrain.step.program import Program
from polytrain_tf.translation.model import Translated
from polytrain_tf.updates.rule import FusedUpdate, KernelSettings

_RULES = {
    "torch.optim.sgd.SGD": optim.SGD,
    "torch.optim.adam.Adam": optim.Adam,
    "torch.optim.adamw.AdamW": optim.AdamW,
}
_LACKING = ("amsgrad", "maximize", "dampening")
_NUMBERS = 5


@dataclass(frozen=True, kw_only=True)
class _Grouped:
    names: Sequence[list[str]]

    def resolve(self, parameters: Sequence[str], frozen: Collection[str] = ()) -> list[ResolvedGroup]:
        return [ResolvedGroup("lr", names, schedules.Constant(1.0), 0.0) for names in self.names]


@dataclass(frozen=True, kw_only=True)
class _SGD(_Grouped, optim.SGD): ...


@dataclass(frozen=True, kw_only=True)
class _Adam(_Grouped, optim.Adam): ...


class TranslatedUpdate(FusedUpdate):
    """Its state is in the user's optimizer between two calls of `fit`, and in checkpoints as torch's backend has it."""

    def __init__(self, program: Program, built: Translated) -> None:
        self._optimizer: Any = getattr(program.optimizer, "optimizer")  # noqa: B009
        self._host, groups = built.host, self._optimizer.param_groups
        if type_name(self._optimizer) not in _RULES or any(
            group.get(key) for group in groups for key in _LACKING
        ):
            raise PolytrainError(
                f"On TensorFlow, torch's optimizers are SGD, Adam and AdamW without {', '.join(_LACKING)}, and this "
                f"{type(self._optimizer).__name__} is none of them. Give one of polytrain.optim, or a rule of your own."
            )
        held = [built.source.held_by(SimpleNamespace(param_groups=[group])) or () for group in groups]
        names = [[name for name in program.trained if name in group_names] for group_names in held]
        self.form = self.current_form()
        is_sgd = "momentum" in groups[0]
        rule = (
            _SGD(names=names, momentum=0.5 * any(group["momentum"] for group in groups))
            if is_sgd
            else _Adam(names=names)
        )
        super().__init__(replace(program, optimizer=rule), built)
        self._last_rates = [float(group["lr"]) for group in groups]
        self.start()

    @property
    def last_rates(self) -> list[float]:
        return self._last_rates

    def is_outdated(self) -> bool:
        return self.form != self.current_form()

    def current_form(self) -> Hashable:
        """The settings that decide which operators a step has."""
        keys = "momentum", "nesterov", "weight_decay", "decoupled_weight_decay", *_LACKING
        return tuple(
            (len(group["params"]), *(bool(group.get(key)) for key in keys))
            for group in self._optimizer.param_groups
        )

    def numbers(self) -> list[float]:  # UNTIL strategies: inputs, and is_outdated for form
        return self.inputs(())

    def inputs(self, rates: Sequence[float]) -> list[float]:
        """Each group's settings, in place of its rate."""
        groups = self._optimizer.param_groups
        self._last_rates = [float(group["lr"]) for group in groups]
        # A scheduler warns if it steps first.
        self._optimizer._opt_called = True
        return [
            float(number)
            for group in groups
            for number in (
                group["lr"],
                group["weight_decay"],
                *group.get("betas", (group.get("momentum"), 0)),
                group.get("eps", 0),
            )
        ]

    def _settings(self, rates: Sequence[tf.Tensor]) -> list[KernelSettings]:
        found = []
        for number, group in enumerate(self._optimizer.param_groups):
            lr, decay, first, second, eps = rates[_NUMBERS * number : _NUMBERS * (number + 1)]
            is_decoupled = type(self._optimizer).__name__ == "AdamW" or bool(
                group.get("decoupled_weight_decay")
            )
            first = first if group.get("momentum", True) else None
            decay = decay if group["weight_decay"] else None
            found.append(
                KernelSettings(lr, decay, is_decoupled, first, second, eps, bool(group.get("nesterov")))
            )
        return found

    def start(self) -> None:
        super().set_state(self._host.optimizer_state())

    def finish(self, is_complete: bool = True) -> None:
        self._host.set_optimizer_state(self.state())

    def state(self) -> dict[str, np.ndarray]:
        slots = super().state()
        counts = {key: array.astype(np.float32) for key, array in slots.items() if key.endswith(f"/{STEP}")}
        return self._host.optimizer_state() | slots | counts

    def set_state(self, saved: Mapping[str, np.ndarray]) -> None:
        self._host.set_optimizer_state(saved)
        super().set_state(saved)
