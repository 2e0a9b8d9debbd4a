"""The optimizers of a step of the user's own."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import numpy as np
from torch import Tensor

from polytrain.nn.twins import Built
from polytrain.step.manual import Share, no_gradient
from polytrain.step.program import Program
from polytrain.step.update import Outcome
from polytrain_torch import accelerators, arrays
from polytrain_torch.updates.base import Rate, TorchUpdate


class SeveralUpdates(TorchUpdate):
    def __init__(
        self, program: Program, built: Built, accelerator: accelerators.CPU, parts: Mapping[str, TorchUpdate]
    ) -> None:
        super().__init__(program, built, accelerator)
        self.parts, self.on_device = parts, all(part.on_device for part in parts.values())

    def manual_step(
        self, shares: Iterable[Share], rates: Sequence[Rate], add_up: Callable[[list[Tensor]], None]
    ) -> tuple[dict[str, Tensor], Outcome]:
        """`add_up` sums the gradients of parameters over the replicas."""
        terms: dict[str, Tensor] = {}
        outcomes = []
        for name, loss, is_first, is_last in shares:
            part = self.parts[name]
            if is_first:
                part.zero_grad()
            if loss.requires_grad:
                # A later loss may use what this one computed.
                part.scaled(loss).backward(inputs=list(part.parameters.values()), retain_graph=True)
            terms[name] = terms.get(name, 0) + arrays.widened(loss.detach())
            del loss
            if is_last:
                if all(parameter.grad is None for parameter in part.parameters.values()):
                    raise no_gradient(name)
                add_up(list(part.parameters.values()))
                outcomes.append(part.step(rates[self.program.rates_of(name)]))
        return terms, Outcome.of_all(outcomes)

    def start(self) -> None:
        for part in self.parts.values():
            part.start()

    def finish(self, is_complete: bool = True) -> None:
        for part in self.parts.values():
            part.finish(is_complete)

    def set_training(self, training: bool) -> None:
        for part in self.parts.values():
            part.set_training(training)

    def forget(self, names: Collection[str]) -> None:
        for part in self.parts.values():
            part.forget(names)

    def carried_state(self) -> dict[str, np.ndarray]:
        return self.program.merged_state({name: part.carried_state() for name, part in self.parts.items()})

    def set_carried_state(self, saved: Mapping[str, np.ndarray]) -> None:
        for name, part in self.parts.items():
            part.set_carried_state(self.program.state_of(name, saved))

    def state(self) -> dict[str, np.ndarray]:
        return self.program.merged_state({name: part.state() for name, part in self.parts.items()})

    def set_state(self, saved: Mapping[str, np.ndarray]) -> None:
        for name, part in self.parts.items():
            part.set_state(self.program.state_of(name, saved))
