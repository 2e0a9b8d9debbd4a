"""torch's SGD, Adam and AdamW objects, run by polytrain's rules with the settings that they have at each step."""

from collections.abc import Hashable, Mapping, Sequence
from types import SimpleNamespace

import numpy as np
import tensorflow as tf

from polytrain import optim, schedules
from polytrain.errors import PolytrainError
from polytrain.native.models import type_name
from polytrain.native.optimizers import NativeOptimizer
from polytrain.optim.base import STEP, ResolvedGroup
from polytrain.step.program import Program
from polytrain_tf.translation.model import TranslatedModel
from polytrain_tf.updates.rule import FusedUpdate, KernelSettings

_KNOWN = ("torch.optim.sgd.SGD", "torch.optim.adam.Adam", "torch.optim.adamw.AdamW")
_LACKING = ("amsgrad", "maximize", "dampening")
_NUMBERS = 5


class TranslatedUpdate(FusedUpdate):
    """Its state is in the user's optimizer between two calls of `fit`, and in checkpoints as torch's backend has it."""

    def __init__(self, program: Program, built: TranslatedModel) -> None:
        assert isinstance(program.optimizer, NativeOptimizer)
        self._optimizer, self._host, self._source = program.optimizer.optimizer, built.host, built.source
        groups = self._optimizer.param_groups
        if type_name(self._optimizer) not in _KNOWN or any(
            group.get(key) for group in groups for key in _LACKING
        ):
            raise PolytrainError(
                f"On TensorFlow, torch's optimizers are SGD, Adam and AdamW without {', '.join(_LACKING)}, and this "
                f"{type(self._optimizer).__name__} is none of them. Give one of polytrain.optim, or a rule of your own."
            )
        self._form, self._last_rates = self._current_form(), [float(group["lr"]) for group in groups]
        super().__init__(program, built)
        self.start()

    def _resolve(self) -> tuple[optim.Optimizer, list[ResolvedGroup]]:
        """The rule only says which slots there are."""
        groups, trained = self._optimizer.param_groups, self.program.trained
        held = (self._source.held_by(SimpleNamespace(param_groups=[group])) or () for group in groups)
        names = ([name for name in trained if name in of_group] for of_group in held)
        has_momentum = any(group.get("momentum") for group in groups)
        rule = optim.SGD(momentum=0.5 * has_momentum) if "momentum" in groups[0] else optim.Adam()
        return rule, [ResolvedGroup("lr", of_group, schedules.Constant(1.0), 0.0) for of_group in names]

    @property
    def last_rates(self) -> list[float]:
        return self._last_rates

    def is_outdated(self) -> bool:
        return self._form != self._current_form()

    def _current_form(self) -> Hashable:
        """The settings that decide which operators a step has."""
        keys = "momentum", "nesterov", "weight_decay", "decoupled_weight_decay", *_LACKING
        groups = self._optimizer.param_groups
        return tuple((len(group["params"]), *(bool(group.get(key)) for key in keys)) for group in groups)

    def inputs(self, rates: Sequence[float]) -> list[float]:
        """Each group's settings, in place of its rate."""
        numbers: list[float] = []
        for group in self._optimizer.param_groups:
            betas = group.get("betas", (group.get("momentum"), 0))
            numbers += map(float, (group["lr"], group["weight_decay"], *betas, group.get("eps", 0)))
        self._last_rates = numbers[::_NUMBERS]
        # A scheduler warns if it steps first.
        self._optimizer._opt_called = True
        return numbers

    def _settings(self, rates: Sequence[tf.Tensor]) -> list[KernelSettings]:
        found, is_adamw = [], type(self._optimizer).__name__ == "AdamW"
        for number, group in enumerate(self._optimizer.param_groups):
            lr, decay, first, second, eps = rates[_NUMBERS * number : _NUMBERS * (number + 1)]
            is_decoupled = is_adamw or bool(group.get("decoupled_weight_decay"))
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
