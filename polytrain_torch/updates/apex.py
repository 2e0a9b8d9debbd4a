"""apex's fused optimizers and its AMP levels, in NVIDIA's apex or Ascend's."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from importlib import import_module
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from polytrain.errors import PolytrainError
from polytrain.nn.twins import Built
from polytrain.step.options import HIGHEST_SCALE, LOWEST_SCALE
from polytrain.step.program import Program
from polytrain_torch import accelerators, arrays
from polytrain_torch.updates.base import Rate
from polytrain_torch.updates.packaged import PackagedUpdate, TorchGroups, kind_of, optimizer_options

ENGINES = ("apex", "apex-O1", "apex-O2")


def import_apex(part: str) -> ModuleType:
    try:
        return import_module(f"apex.{part}")
    except ImportError:
        raise PolytrainError(
            "apex.amp is not installed: NVIDIA's apex has it up to tag 25.05, and Ascend's still does. Build one of "
            'those, or use precision="fp16", which needs neither.'
            if part == "amp"
            else "apex is not installed. Build it from NVIDIA's or Ascend's source: PyPI's `apex` is another project."
        ) from None


class ApexUpdate(PackagedUpdate):
    """The engine "apex" takes the fused optimizers alone. "apex-O1" and "apex-O2" take its half precision too."""

    def __init__(self, program: Program, built: Built, accelerator: accelerators.CPU) -> None:
        super().__init__(program, built, accelerator)
        precision = program.precision
        self._optimizers, self._level = import_apex("optimizers"), (precision.engine or "").partition("-")[2]
        if precision.name not in (("fp16",) if self._level else ("fp32", "bf16")) or (
            precision.loss_scale and not self._level
        ):
            raise PolytrainError(
                f"{precision.name}:{precision.engine} is not offered. Choose from fp16:apex-O1 and fp16:apex-O2, or "
                "for the optimizers alone, without a loss scale, fp32:apex and bf16:apex."
            )
        if not self._level and hasattr(self._optimizers, "NpuFusedSGD"):
            raise PolytrainError(
                f"Ascend's apex runs its optimizers only under its AMP, which {precision.name}:apex lacks. Choose "
                f'fp16:apex-O1 or fp16:apex-O2, or precision="{precision.name}", which takes the same ones from torch-npu.'
            )
        self._scaling = ExitStack()
        # O2 makes its float32 masters from the halved model, and only at the first backward pass.
        self._exact = super().weights(list(self.parameters)) if self._level == "O2" else {}
        if self._level:
            self._amp, self.casts_model = import_apex("amp"), True
            self.optimizer = self._optimizer_for(self._param_groups(self.parameters))
            self._initialise_amp()

    def _initialise_amp(self) -> None:
        precision = self.program.precision
        options: dict[str, object] = {"min_loss_scale": LOWEST_SCALE, "max_loss_scale": HIGHEST_SCALE}
        if "combine_grad" in inspect.signature(self._amp.initialize).parameters:
            options |= {"combine_grad": True, "scale_window": precision.growth_interval}
        elif precision.is_dynamic and precision.growth_interval != 2000:
            raise PolytrainError("NVIDIA's apex has a fixed growth_interval of 2000. Leave it out.")
        self.model, self.optimizer = self._amp.initialize(
            self.model,
            self.optimizer,
            opt_level=self._level,
            loss_scale=precision.loss_scale or "dynamic",
            verbosity=0,
            **options,
        )
        # O1 caches its casts of the weights until the next backward pass. They would outlive a load, and its check of
        # a weight that is used twice raises in a current torch. `initialize` has no option for the cache.
        with suppress(AttributeError):  # O2 has none
            self._amp._amp_state.handle._enable_caching = False
        # Left to the end of the first backward pass, this would drop gradients, and miss what DDP has frozen.
        with suppress(AttributeError):
            self.optimizer._amp_lazy_init()
        if precision.is_dynamic:
            self._set_scaler_state(precision.initial_scale, 0)

    def _optimizer_for(self, groups: TorchGroups) -> torch.optim.Optimizer:
        kind, options = kind_of(self.program.optimizer), optimizer_options(self.program.optimizer)
        if hasattr(self._optimizers, f"NpuFused{kind}"):
            return getattr(self._optimizers, f"NpuFused{kind}")(groups, **options)
        if kind == "SGD":
            return self._optimizers.FusedSGD(groups, **options)
        return self._optimizers.FusedAdam(groups, adam_w_mode=kind == "AdamW", **options)

    def _drop_optimizer(self) -> None:
        if self._level:
            raise PolytrainError(
                "apex's AMP sets an optimizer up once, so it cannot resume in a Trainer that has trained. Make a new "
                'Trainer, or use precision="fp16".'
            )
        super()._drop_optimizer()

    def backward(self, loss: Tensor, is_last: bool) -> None:
        if not self._level:
            loss.backward()
            return
        self._scale_used = self._scaler_state()[0]
        with ExitStack() as stack:
            stack.enter_context(
                self._amp.scale_loss(loss, self.optimizer, delay_unscale=not is_last)
            ).backward()
            if is_last:
                # Leaving it unscales, which must wait until the replicas have summed all gradients.
                self._scaling = stack.pop_all()

    def _plain_step(self, tensors: Mapping[str, Tensor], rates: Sequence[Rate]) -> None:
        super()._plain_step(tensors, rates)
        for name, master in tensors.items():
            if master is not self.parameters[name]:
                self.parameters[name].copy_(master)

    def _hand_over(self) -> None:
        super()._hand_over()
        arrays.copy_into(self._updated(), self._exact)
        self._exact = {}

    def _unscale(self) -> float | None:
        self._scaling.close()
        return self._scale_used if self._level else None

    def _update_scaler(self, is_finite: bool) -> bool:
        if not self.program.precision.is_dynamic:  # apex then notices no overflow
            return is_finite
        if is_finite and self._scaler_state()[0] >= self._scale_used:
            return True
        # After an overflow, apex has made the next step do nothing, and that step must be spent.
        self.optimizer.step()
        return False

    def _scaler_state(self) -> tuple[float, int]:
        state = self._amp.state_dict()["loss_scaler0"]
        return state["loss_scale"], state["unskipped"]

    def _set_scaler_state(self, scale: float, good_steps: int) -> None:
        self._amp.load_state_dict({"loss_scaler0": {"loss_scale": scale, "unskipped": good_steps}})

    def weights(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        tensors = self.tensors | self._updated()
        return {
            name: self._exact[name].copy() if name in self._exact else arrays.to_host(tensors[name])
            for name in names
        }

    def set_weights(self, values: Mapping[str, np.ndarray]) -> None:
        super().set_weights(values)
        masters = self._updated()
        arrays.copy_into(masters, {name: value for name, value in values.items() if name in masters})
        self._exact |= {
            name: np.array(value, np.float32) for name, value in values.items() if name in self._exact
        }
