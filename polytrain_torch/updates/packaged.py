"""Updates by another library's optimizer object, with the decision to skip taken on the host."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from polytrain import optim
from polytrain.errors import PolytrainError
from polytrain.nn.twins import Built
from polytrain.optim.rules import is_fusable
from polytrain.step.program import Program
from polytrain.step.update import Outcome
from polytrain.step.update_rule import rule_of
from polytrain_torch import accelerators, arrays
from polytrain_torch.updates.base import Update


class PackagedUpdate(Update):
    """Such optimizers pack parameters, gradients and state at their first step. So saved state is handed over just
    before that step, and from then on gradients are zeroed in place.
    """

    keeps_gradients = False

    def __init__(self, program: Program, built: Built, accelerator: accelerators.CPU) -> None:
        super().__init__(program, built, accelerator)
        if not is_fusable(rule := rule_of(program)):
            raise PolytrainError(
                f"{type(rule).__name__} is a rule that neither apex nor an NPU has a kernel for. Use optim.SGD, Adam or "
                "AdamW as they are, or an optimizer of torch.optim for a torch model without apex."
            )
        self.slot_names = rule.slots
        self.optimizer: Any = None
        self._is_packed = False
        self._names: list[tuple[int, list[str]]] = []
        self._steps = dict.fromkeys(self.parameters, 0)
        self._saved: dict[str, np.ndarray] = {}

    def _build(self, names: Sequence[str]) -> None:
        """A packed group has one count of steps, so parameters that joined later get a group of their own."""
        groups: dict[tuple[int, int], list[str]] = {}
        for index, group in enumerate(self.program.groups):
            for name in group.parameters:
                if name in names:
                    groups.setdefault((index, self._steps[name]), []).append(name)
        self._names = [(index, own) for (index, _), own in groups.items()]
        decays = [group.weight_decay for group in self.program.groups]
        self.optimizer = self._optimizer_for(
            [
                {"params": [self.parameters[name] for name in own], "weight_decay": decays[i]}
                for i, own in self._names
            ]
        )

    def _updated(self) -> dict[str, Tensor]:
        """The tensors that the optimizer changes, which may be master copies."""
        groups = zip(self._names, self.optimizer.param_groups if self.optimizer else (), strict=True)
        return {name: p for (_, own), group in groups for name, p in zip(own, group["params"], strict=True)}

    def _hand_over(self) -> None:
        for (_, own), group in zip(self._names, self.optimizer.param_groups, strict=True):
            # Some count steps for each group, and some for each parameter.
            group["step"] = self._steps[own[0]]
        for name, tensor in self._updated().items():
            slots = {slot: torch.zeros_like(tensor) for slot in self.slot_names if slot != "step"}
            arrays.copy_into(
                slots, {slot: self._saved[key] for slot in slots if (key := f"{name}/{slot}") in self._saved}
            )
            self.optimizer.state[tensor] = slots | (
                {"step": self._steps[name]} if "step" in self.slot_names else {}
            )
        self._is_packed = True

    def zero_grad(self) -> None:
        if self._is_packed:
            self.optimizer.zero_grad()
        else:
            super().zero_grad()

    def step(self, rates: Sequence[Any]) -> Outcome:
        if self.optimizer is None:
            self._build([name for name, parameter in self.parameters.items() if parameter.grad is not None])
        if not self._is_packed:
            self._hand_over()
        for (index, _), group in zip(self._names, self.optimizer.param_groups, strict=True):
            group["lr"] = rates[index]
        scale = self._unscale()
        used = {name: tensor.grad for name, tensor in self._updated().items() if tensor.grad is not None}
        _, norm = self._unscaled_and_clipped(used, None)
        applied = self._step_optimizer(is_finite=math.isfinite(norm.item()))
        for name in used:
            self._steps[name] += applied
        logged_scale = None if scale is None else norm.new_full((), scale)
        return Outcome(
            norm if applied else norm + math.inf, norm.new_full((), applied, dtype=torch.bool), logged_scale
        )

    def state(self) -> dict[str, np.ndarray]:
        held = self._updated() if self._is_packed else {}
        state = {}
        for name, parameter in self.parameters.items():
            for slot in self.slot_names:
                key = f"{name}/{slot}"
                if slot == "step":
                    state[key] = np.array(self._steps[name], np.int64)
                elif name in held:
                    state[key] = arrays.to_host(self.optimizer.state[held[name]][slot])
                else:
                    state[key] = self._saved.get(key, np.zeros(parameter.shape, np.float32))
        if self.program.precision.is_dynamic:
            scale, good_steps = self._scaler_state()
            state |= {"loss_scale": np.array(scale, np.float32), "good_steps": np.array(good_steps, np.float32)}
        return state

    def set_state(self, saved: Mapping[str, np.ndarray]) -> None:
        self.enter_phase()
        self._saved = dict(saved)
        self._steps = {name: int(saved.get(f"{name}/step", 0)) for name in self.parameters}
        if self.program.precision.is_dynamic and "loss_scale" in saved:
            self._set_scaler_state(float(saved["loss_scale"]), int(saved["good_steps"]))

    def enter_phase(self) -> None:
        if self._is_packed:
            self._saved = self.state()
            self.optimizer, self._names, self._is_packed = None, [], False

    def _optimizer_for(self, groups: list[dict[str, Any]]) -> Any:
        raise NotImplementedError

    def _unscale(self) -> float | None:
        """Returns the scale."""
        raise NotImplementedError

    def _step_optimizer(self, is_finite: bool) -> bool:
        """Step the optimizer and the scaler, and tell whether the update was made."""
        raise NotImplementedError

    def _scaler_state(self) -> tuple[float, int]:
        raise NotImplementedError

    def _set_scaler_state(self, scale: float, good_steps: int) -> None:
        raise NotImplementedError


def optimizer_options(spec: object) -> dict[str, Any]:
    """The keywords that torch's optimizers and their imitations share. The LR is set at each step."""
    if isinstance(spec, optim.Adam):
        return {"lr": 1.0, "betas": spec.betas, "eps": spec.eps}
    assert isinstance(spec, optim.SGD)
    return {"lr": 1.0, "momentum": spec.momentum, "nesterov": spec.nesterov}


def kind_of(spec: object) -> str:
    return "SGD" if not isinstance(spec, optim.Adam) else "AdamW" if spec.decoupled else "Adam"
