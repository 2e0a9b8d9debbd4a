"""torch-npu's fused optimizers and its scaler, which knows the chips that have no inf or NaN."""

from collections.abc import Sequence

import torch
from torch import Tensor

from polytrain.nn.twins import Built
from polytrain.step.program import Program
from polytrain.step.update import Outcome
from polytrain_torch import accelerators
from polytrain_torch.updates.base import Rate
from polytrain_torch.updates.packaged import PackagedUpdate, TorchGroups, kind_of, optimizer_options


class NPUUpdate(PackagedUpdate):
    def __init__(self, program: Program, built: Built, accelerator: accelerators.CPU) -> None:
        super().__init__(program, built, accelerator)
        precision = program.precision
        self._packs: object = None
        self._scaler = torch.npu.amp.GradScaler(
            init_scale=float(precision.first_scale or 1.0),
            growth_interval=precision.growth_interval,
            dynamic=precision.is_dynamic,
            enabled=precision.first_scale is not None,
        )

    def backward(self, loss: Tensor, is_last: bool) -> None:
        self._scaler.scale(loss).backward()

    def _optimizer_for(self, groups: TorchGroups) -> torch.optim.Optimizer:
        kind = getattr(accelerators.import_torch_npu().optim, f"NpuFused{kind_of(self.program.optimizer)}")
        return kind(groups, **optimizer_options(self.program.optimizer))

    def step(self, rates: Sequence[Rate]) -> Outcome:
        outcome = super().step(rates)
        # A packed parameter points into memory that it does not own, and the model may outlive the optimizer.
        packs = getattr(self.optimizer, "params_all_group_combined", ())
        if packs is not self._packs and any(pack is not None for pack in packs):
            self._packs = packs
            for parameter in self.parameters.values():
                parameter.untyped_storage().packs = packs
        return outcome

    def _unscale(self) -> float | None:
        self._scaler.unscale_(self.optimizer)
        return None if self.program.precision.first_scale is None else self._scaler.get_scale()

    def _update_scaler(self, is_finite: bool) -> bool:
        before = self._scaler.get_scale()
        self._scaler.update()
        return is_finite and self._scaler.get_scale() >= before

    def _scaler_state(self) -> tuple[float, int]:
        state = self._scaler.state_dict()
        return state["scale"], state["_growth_tracker"]

    def _set_scaler_state(self, scale: float, good_steps: int) -> None:
        self._scaler.load_state_dict(
            self._scaler.state_dict() | {"scale": scale, "_growth_tracker": good_steps}
        )
