"""An optimizer of torch or Keras. The host reads whether to skip its update, so each step waits for the device."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from polytrain.errors import PolytrainError
from polytrain.native.keras import KerasModel, KerasOptimizer
from polytrain.native.optimizers import NativeOptimizer
from polytrain.nn.twins import Built
from polytrain.program import Program
from polytrain_torch import accelerators, arrays
from polytrain_torch.updates.scaled import ScaledUpdate

_NUMBER = ":number"


class TorchUpdate(ScaledUpdate):
    def __init__(self, program: Program, built: Built, accelerator: accelerators.CPU) -> None:
        super().__init__(program, built, accelerator)
        assert isinstance(program.optimizer, NativeOptimizer)
        self._optimizer = program.optimizer.optimizer
        names = {id(tensor): name for name, tensor in reversed(self.tensors.items())}
        held = [parameter for group in self._optimizer.param_groups for parameter in group["params"]]
        if strangers := [parameter for parameter in held if id(parameter) not in names]:
            raise PolytrainError(
                f"{len(strangers)} of the optimizer's {len(held)} parameters are not the model's, so they would not be "
                "saved. Make the optimizer from this model's parameters, and put a loss's own in the model."
            )
        self._names = [names[id(parameter)] for parameter in held]
        self.last_rates = self._rates()
        # An optimizer that has stepped before holds its state where the model was.
        if self._optimizer.state:
            self._optimizer.load_state_dict(self._optimizer.state_dict())

    def _rates(self) -> list[float]:
        return [float(group.get("lr") or 0) for group in self._optimizer.param_groups]

    def _unscale_and_clip(self, gradients: list[Tensor]) -> tuple[Tensor, Tensor | None]:
        for parameter in self.parameters.values():
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.coalesce()
        found = (parameter.grad for parameter in self.parameters.values() if parameter.grad is not None)
        return super()._unscale_and_clip([own.values() if own.is_sparse else own for own in found])

    def _apply(
        self, gradients: list[Tensor], has_gradient: tuple[bool, ...], rates: Sequence[Any], skipped: Tensor
    ) -> None:
        self.last_rates = self._rates()
        if not skipped:
            self._optimizer.step()

    def state(self) -> dict[str, np.ndarray]:
        saved, whole = arrays.copy_to_host(self.slots), self._optimizer.state_dict()
        for index, slots in whole["state"].items():
            for slot, value in slots.items():
                if isinstance(value, Tensor):
                    saved[f"{self._names[index]}/{slot}"] = arrays.to_host(value)
                elif value is not None:
                    saved[f"{self._names[index]}/{slot}{_NUMBER}"] = np.array(value)
        for number, group in enumerate(whole["param_groups"]):
            # What a scheduler changes.
            settings = {key: value for key, value in group.items() if key == "lr" or _is_numbers(value)}
            saved |= {
                f"{number}:{key}": np.array(arrays.to_host(own))
                for key, own in settings.items()
                if own is not None
            }
        return saved

    def set_state(self, saved: Mapping[str, np.ndarray]) -> None:
        arrays.copy_into(self.slots, {name: array for name, array in saved.items() if name in self.slots})
        places, whole = {name: index for index, name in enumerate(self._names)}, self._optimizer.state_dict()
        whole["state"] = {}
        for key, array in saved.items():
            name, _, slot = key.rpartition("/")
            number, _, setting = key.partition(":")
            if name in places:
                value = array.tolist() if slot.endswith(_NUMBER) else torch.tensor(array)
                whole["state"].setdefault(places[name], {})[slot.removesuffix(_NUMBER)] = value
            elif number.isdecimal():
                whole["param_groups"][int(number)][setting] = (
                    tuple(array.tolist()) if array.ndim else array.item()
                )
        self._optimizer.load_state_dict(whole)


def _is_numbers(value: Any) -> bool:
    return isinstance(value, float) or (
        isinstance(value, tuple) and all(isinstance(own, float) for own in value)
    )


class KerasUpdate(ScaledUpdate):
    def __init__(self, program: Program, built: Built, accelerator: accelerators.CPU) -> None:
        super().__init__(program, built, accelerator)
        assert isinstance(program.optimizer, NativeOptimizer)
        if not isinstance(built, KerasModel):
            raise PolytrainError(
                "A Keras optimizer needs a Keras model. Give one of torch's, or of polytrain.optim."
            )
        variables = built.variables()
        self._variables, self._here = [variables[name] for name in self.parameters], built.keras.device
        with self._here(str(self.device)):
            self._keras = KerasOptimizer(program.optimizer.optimizer, self._variables)

    @property
    def last_rates(self) -> list[float]:
        return self._keras.last_rates()

    def _apply(
        self, gradients: list[Tensor], has_gradient: tuple[bool, ...], rates: Sequence[Any], skipped: Tensor
    ) -> None:
        if not skipped:
            used = [variable for variable, has in zip(self._variables, has_gradient, strict=True) if has]
            with self._here(str(self.device)):
                self._keras.optimizer.apply(gradients, used)

    def state(self) -> dict[str, np.ndarray]:
        return arrays.copy_to_host(self.slots) | self._keras.state()

    def set_state(self, saved: Mapping[str, np.ndarray]) -> None:
        arrays.copy_into(self.slots, {name: array for name, array in saved.items() if name in self.slots})
        self._keras.set_state(saved)
