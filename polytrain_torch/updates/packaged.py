"""Updates by another library's optimizer object, with the decision to skip taken on the host."""

import math
from collections.abc import Collection, Mapping, Sequence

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
from polytrain_torch.updates.base import Rate, TorchUpdate

TorchGroups = list[dict[str, object]]


class PackagedUpdate(TorchUpdate):
    """Such optimizers pack parameters, gradients and state once, and then move all that they packed, with one count
    of steps. So they are given every parameter, and each step's gradients are copied into their buffers. A step that
    they would get wrong is taken by `torch.optim`, on the same tensors.
    """

    keeps_gradients = False

    def __init__(self, program: Program, built: Built, accelerator: accelerators.CPU) -> None:
        super().__init__(program, built, accelerator)
        if not is_fusable(rule := rule_of(program)):
            raise PolytrainError(
                f"{type(rule).__name__} is a rule that neither apex nor an NPU has a kernel for. Use optim.SGD, Adam or "
                "AdamW as they are, or an optimizer of torch.optim for a torch model without apex."
            )
        if not accelerator.channels_last:  # only contiguous tensors can be packed there
            for parameter in self.parameters.values():
                parameter.data = parameter.data.contiguous()
        self.slot_names = rule.slots
        self._groups = {index: group for index, group in enumerate(program.groups) if group.parameters}
        self.optimizer: torch.optim.Optimizer = None
        self._is_packed = False
        self._buffers: dict[str, Tensor | None] = dict.fromkeys(self.parameters)
        """The gradients that the optimizer knows."""
        self._steps = dict.fromkeys(self.parameters, 0)
        self._fused_steps: int | None = None
        """The optimizer's own count, which cannot be set after its first step."""
        self._saved: dict[str, np.ndarray] = {}

    def _param_groups(self, tensors: Mapping[str, Tensor]) -> TorchGroups:
        return [
            {
                "params": [tensors[name] for name in group.parameters if name in tensors],
                "weight_decay": group.weight_decay,
            }
            for group in self._groups.values()
        ]

    def _updated(self) -> dict[str, Tensor]:
        """The tensors that the optimizer changes, which may be master copies."""
        if self.optimizer is None:
            return {}
        names = (name for group in self._groups.values() for name in group.parameters)
        tensors = (tensor for group in self.optimizer.param_groups for tensor in group["params"])
        return dict(zip(names, tensors, strict=True))

    def _hand_over(self) -> None:
        for name, tensor in self._updated().items():
            slots = {slot: torch.zeros_like(tensor) for slot in self.slot_names if slot != "step"}
            arrays.copy_into(
                slots, {slot: self._saved[key] for slot in slots if (key := f"{name}/{slot}") in self._saved}
            )
            self.optimizer.state[tensor] = slots
        self._is_packed = True

    def zero_grad(self) -> None:
        if self._is_packed:
            for name, parameter in self.parameters.items():
                parameter.grad = self._buffers[name]
            self.optimizer.zero_grad()
            self._buffers = {name: parameter.grad for name, parameter in self.parameters.items()}
        # The backward pass then shows which parameters it uses.
        super().zero_grad()

    @torch.no_grad()
    def step(self, rates: Sequence[Rate]) -> Outcome:
        used, rates = self._fill_buffers(), [rates[index] for index in self._groups]
        if self.optimizer is None:
            self.optimizer = self._optimizer_for(self._param_groups(self.parameters))
        scale = self._unscale()
        self._buffers = {name: parameter.grad for name, parameter in self.parameters.items()}
        if not self._is_packed:
            self._hand_over()
        tensors = {name: tensor for name, tensor in self._updated().items() if name in used}
        _, norm = self._unscaled_and_clipped({name: tensor.grad for name, tensor in tensors.items()}, None)
        if applied := self._update_scaler(is_finite=math.isfinite(norm.item())):
            if self._can_fuse(used):
                self._fused_step(rates)
            else:
                self._plain_step(tensors, rates)
            for name in used if "step" in self.slot_names else ():
                self._steps[name] += 1
        logged_scale = None if scale is None else norm.new_full((), scale)
        return Outcome(
            norm if applied else norm + math.inf, norm.new_full((), applied, dtype=torch.bool), logged_scale
        )

    def _fill_buffers(self) -> Collection[str]:
        """Gives every parameter a gradient that the optimizer can pack, and returns the names of those that had one."""
        gradients, buffers = self._gradients(), []
        for name, parameter in self.parameters.items():
            buffer = self._buffers[name]
            parameter.grad = torch.zeros_like(parameter) if buffer is None else buffer
            if name in gradients:
                buffers.append(parameter.grad)
        torch._foreach_copy_(buffers, list(gradients.values()))
        return set(gradients)

    def _can_fuse(self, used: Collection[str]) -> bool:
        counts = {*self._steps.values(), self._fused_steps} - {None}
        return len(used) == len(self.parameters) and len(counts) == 1

    def _fused_step(self, rates: Sequence[Rate]) -> None:
        count = next(iter(self._steps.values()))
        for group, lr in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = lr
            if "step" in self.slot_names and self._fused_steps is None:
                # Some count steps for each group, and some for each parameter.
                for holder in (group, *(self.optimizer.state[tensor] for tensor in group["params"])):
                    holder["step"] = count
        self.optimizer.step()
        self._fused_steps = count + 1 if "step" in self.slot_names else None

    def _plain_step(self, tensors: Mapping[str, Tensor], rates: Sequence[Rate]) -> None:
        spec = self.program.optimizer
        groups = [group | {"lr": lr} for group, lr in zip(self._param_groups(tensors), rates, strict=True)]
        plain = getattr(torch.optim, kind_of(spec))(groups, **optimizer_options(spec))
        for name, tensor in tensors.items():
            count = torch.tensor(float(self._steps[name]), device="cpu")
            plain.state[tensor] = self.optimizer.state[tensor] | {"step": count}
        plain.step()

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
        if self._is_packed:
            self._drop_optimizer()
        self._saved = dict(saved)
        self._steps = {name: int(saved.get(f"{name}/step", 0)) for name in self.parameters}
        if self.program.precision.is_dynamic and "loss_scale" in saved:
            self._set_scaler_state(float(saved["loss_scale"]), int(saved["good_steps"]))

    def _drop_optimizer(self) -> None:
        self.optimizer, self._is_packed, self._fused_steps = None, False, None
        self._buffers = dict.fromkeys(self.parameters)

    def finish(self, is_complete: bool = True) -> None:
        # The optimizer owns their memory, and the model may outlive it.
        super().zero_grad()

    def _optimizer_for(self, groups: TorchGroups) -> torch.optim.Optimizer:
        raise NotImplementedError

    def _unscale(self) -> float | None:
        """Returns the scale."""
        raise NotImplementedError

    def _update_scaler(self, is_finite: bool) -> bool:
        """Returns whether the update is to be made."""
        raise NotImplementedError

    def _scaler_state(self) -> tuple[float, int]:
        raise NotImplementedError

    def _set_scaler_state(self, scale: float, good_steps: int) -> None:
        raise NotImplementedError


def optimizer_options(spec: object) -> dict[str, object]:
    """The keywords that torch's optimizers and their imitations share. The LR is set at each step."""
    if isinstance(spec, optim.Adam):
        return {"lr": 1.0, "betas": spec.betas, "eps": spec.eps}
    assert isinstance(spec, optim.SGD)
    return {"lr": 1.0, "momentum": spec.momentum, "nesterov": spec.nesterov}


def kind_of(spec: object) -> str:
    return "SGD" if not isinstance(spec, optim.Adam) else "AdamW" if spec.decoupled else "Adam"
