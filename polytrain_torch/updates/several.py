"""The optimizers of a step of the user's own."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from polytrain.nn.twins import Built
from polytrain.program import Program
from polytrain.turns import no_gradient
from polytrain_torch import accelerators, arrays
from polytrain_torch.updates.base import Outcome, Update
from polytrain_torch.updates.scaled import ScaledUpdate


class SeveralUpdates(Update):
    keeps_gradients = True

    def __init__(
        self, program: Program, built: Built, accelerator: accelerators.CPU, parts: Mapping[str, ScaledUpdate]
    ) -> None:
        super().__init__(program, built, accelerator)
        self.parts, self.on_device = parts, all(part.on_device for part in parts.values())

    def take_turns(
        self, turns: Iterable[tuple[str, Tensor]], rates: Sequence[Any], add_up: Callable[[list[Tensor]], None]
    ) -> tuple[dict[str, Tensor], Outcome]:
        """`add_up` sums gradients over the replicas, in place."""
        terms: dict[str, Tensor] = {}
        outcomes = []
        for name, loss in turns:
            part = self.parts[name]
            part.zero_grad()
            if loss.requires_grad:
                # A later turn may use what this one computed.
                part.scaled(loss).backward(inputs=list(part.parameters.values()), retain_graph=True)
            if not (gradients := [own.grad for own in part.parameters.values() if own.grad is not None]):
                raise no_gradient(name)
            add_up(gradients)
            outcomes.append(part.step(rates[self.program.rates_of(name)]))
            terms[name] = terms.get(name, 0) + arrays.widened(loss.detach())
        norms, skips, scales = zip(*outcomes, strict=True)
        scale = None if scales[0] is None else torch.stack(scales).min()
        return terms, Outcome(torch.linalg.vector_norm(torch.stack(norms)), torch.stack(skips).max(), scale)

    def state(self) -> dict[str, np.ndarray]:
        return self.program.joined_state({name: part.state() for name, part in self.parts.items()})

    def set_state(self, saved: Mapping[str, np.ndarray]) -> None:
        for name, part in self.parts.items():
            part.set_state(self.program.state_of(name, saved))
