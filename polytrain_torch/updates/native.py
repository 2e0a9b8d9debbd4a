"""An optimizer of torch or Keras. Unless the device can skip its update, the host waits to learn whether to make it."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from polytrain.errors import PolytrainError
from polytrain.nn.twins import Built
from polytrain.step.program import Program
from polytrain.step.update import Gradients, NativeUpdate
from polytrain.utils.tree import Tree
from polytrain_keras import is_a, optimizers
from polytrain_torch import accelerators, arrays
from polytrain_torch.native.base import ModelOnTorch
from polytrain_torch.step import placement
from polytrain_torch.updates import optimizer_state, skipping
from polytrain_torch.updates.base import Rate, TorchUpdate

_TRAINING_WEIGHTS, _COUNTERS = "training weights", "counters"


class TorchOptimUpdate(TorchUpdate, NativeUpdate):
    takes_sparse = True

    def __init__(self, program: Program, built: Built, accelerator: accelerators.CPU) -> None:
        super().__init__(program, built, accelerator)
        self._device = accelerator.device
        self._named()
        self._attributes_at_start = optimizer_state.attributes(self.optimizer)
        self._last_rates = self._rates()
        # An optimizer that has stepped before holds its state where the model was.
        if getattr(self.optimizer, "state", None):
            self.optimizer.load_state_dict(self.optimizer.state_dict())
        closure = inspect.signature(self.optimizer.step).parameters.get("closure")
        self._requires_closure = closure is not None and closure.default is closure.empty
        self._may_ask_for_closure = closure is not None
        self._takes_closure = False
        if self._requires_closure:
            self._require_reevaluation()
        has_sparse = isinstance(built, ModelOnTorch) and bool(built.sparse_parameters())
        self._skipping = (
            None if self._requires_closure else skipping.for_optimizer(self.optimizer, accelerator, has_sparse)
        )
        self._has_modes = all(callable(getattr(self.optimizer, name, None)) for name in ("train", "eval"))
        self._is_training: bool | None = None
        self._training_weights: dict[str, Tensor] = {}

    def _held(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def _named(self) -> optimizer_state.NamedParameters:
        names, held = {id(tensor): name for name, tensor in reversed([*self.tensors.items()])}, self._held()
        if strangers := [parameter for parameter in held if id(parameter) not in names]:
            raise PolytrainError(
                f"{len(strangers)} of the optimizer's {len(held)} parameters are not the model's or the loss's, so they "
                "would not be saved. Make the optimizer from this model's parameters, after any change to its layers."
            )
        return [(names[id(parameter)], parameter) for parameter in held]

    def _require_reevaluation(self) -> None:
        if self.program.prefix or self.program.precision.is_dynamic:
            way_out = "a loss in place of a step of your own" if self.program.prefix else 'precision="bf16"'
            raise PolytrainError(
                f"{type(self.optimizer).__name__} computes the loss several times in one update, which cannot be done "
                f"here. Use {way_out}, or another optimizer."
            )

    @property
    def last_rates(self) -> list[float]:
        return [0.0 if lr is None else float(lr) for lr in self._last_rates]

    def _rates(self) -> list[Rate | None]:
        """A scheduler fills a rate that is a tensor in place."""
        rates = (group.get("lr") for group in self.optimizer.param_groups)
        return [lr.clone() if isinstance(lr, Tensor) else lr for lr in rates]

    def start(self) -> None:
        self._is_training = None
        # The optimizer would go on applying the last gradient of a parameter that is frozen now.
        for parameter in self._held():
            parameter.grad = None

    def finish(self, is_complete: bool = True) -> None:
        self.set_training(False)
        self._is_training, self._training_weights = None, {}
        if self._skipping is not None:
            self._skipping.release()

    @torch.no_grad()
    def set_training(self, training: bool) -> None:
        """A schedule-free optimizer moves the weights as it switches. A copy keeps rounding out of the way back."""
        if not self._has_modes or training == self._is_training:
            return
        if training:
            self.optimizer.train()
            for name, weight in self._training_weights.items():
                self.parameters[name].copy_(weight)
            self._training_weights = {}
        else:
            if self._is_training:
                self._training_weights = {
                    name: parameter.detach().clone() for name, parameter in self.parameters.items()
                }
            self.optimizer.eval()
        self._is_training = training

    def forget(self, names: Collection[str]) -> None:
        self._training_weights = {
            name: weight for name, weight in self._training_weights.items() if name not in names
        }

    def _apply(self, gradients: Gradients, rates: Sequence[Rate], finite: Tensor) -> None:
        self._last_rates = self._rates()
        if self._skipping is not None:
            return self._skipping.step(finite)
        if not finite:
            return
        if not self._requires_closure and not self._takes_closure:
            try:
                self.optimizer.step()
                self._may_ask_for_closure = False
                return
            except Exception as error:
                # Sharpness-aware optimizers declare the closure optional, and then insist on it.
                if not self._may_ask_for_closure or "closure" not in str(error).lower():
                    raise
                self._require_reevaluation()
                self._takes_closure = True
        self.optimizer.step(self._closure())

    def _closure(self) -> Callable[[], Tensor]:
        """An optimizer that always needs one starts by asking for what this step has already computed."""
        is_current = self._requires_closure

        def closure() -> Tensor:
            nonlocal is_current
            assert self.loss_of_step is not None
            with torch.enable_grad():
                loss = self.loss_of_step(not is_current)
            if not is_current:
                with torch.no_grad():
                    self._unscaled_and_clipped(self._gradients(), self._scale)
            is_current = False
            return loss

        return closure

    def state(self) -> dict[str, Tree]:
        state = optimizer_state.read(self.optimizer, self._named(), self._device)
        exact = (
            {_TRAINING_WEIGHTS: arrays.copy_to_host(self._training_weights)} if self._training_weights else {}
        )
        # One that training never changed is an option, which a resume may change.
        now = optimizer_state.attributes(self.optimizer).items()
        counters = {name: value for name, value in now if value != self._attributes_at_start.get(name)}
        return self.carried_state() | state | exact | ({_COUNTERS: counters} if counters else {})

    def set_state(self, saved: Mapping[str, Tree]) -> None:
        self.set_carried_state(saved)
        optimizer_state.write(self.optimizer, self._named(), saved, self._device)
        vars(self.optimizer).update(self._attributes_at_start | saved.get(_COUNTERS, {}))
        exact = arrays.nested_from_host(saved.get(_TRAINING_WEIGHTS, {}))
        self._training_weights = {name: weight for name, weight in exact.items() if name in self.parameters}


class TorchKerasUpdate(TorchUpdate, optimizers.KerasUpdate):
    def __init__(self, program: Program, built: Any, accelerator: accelerators.CPU) -> None:
        super().__init__(program, built, accelerator)
        if not is_a(built.root, "Layer"):
            raise PolytrainError(
                "A Keras optimizer needs a Keras model. Give one of torch's, or of polytrain.optim."
            )
        self._variables, self._on_device = built.variables(), built.on_device
        with self._on_device():
            self._build(self._variables)
        # Keras made its rate and its count on the default device.
        placement.move([slot.value for slot in self._slots().values()], accelerator.device)

    def _apply(self, gradients: Gradients, rates: Sequence[Rate], finite: Tensor) -> None:
        if finite:
            with self._on_device():
                self._run_optimizer(gradients, self._variables)
