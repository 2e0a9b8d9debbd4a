"""What turns a step's gradient into an update, on every backend: loss scaling, clipping and skipping.

All of it is decided on the device. An adapter supplies the `Kernels`, and an optimizer in `Update._apply`.
"""

import operator
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, reduce
from typing import Any, NamedTuple, Protocol

import numpy as np

from polytrain import ops
from polytrain.native.optimizers import NativeOptimizer
from polytrain.nn.twins import Built
from polytrain.ops import Tensor
from polytrain.step.options import HIGHEST_SCALE, LOWEST_SCALE
from polytrain.step.program import Program

Gradients = Mapping[str, Tensor]
"""By name, of the parameters that have one, and already summed over the replicas."""
VariableUpdate = tuple[Sequence[Tensor], Sequence[Tensor]]
"""Variables, and their new values."""


class Kernels(Protocol):
    """What an update needs of a framework beyond `polytrain.ops`. Only `read` may wait for the device."""

    infinity: Tensor
    """A number or a scalar, whichever the framework compares with more quickly."""

    def variable(self, value: np.ndarray, like: Tensor | None = None) -> Tensor:
        """A variable on the device, which is laid out in memory as `like` is."""

    def copy(self, variable: Tensor) -> Tensor:
        """Its value, which a later assignment does not change."""

    def norm(self, gradients: Gradients) -> Tensor:
        """The Euclidean norm of all of them together."""

    def multiply(self, gradients: Gradients, factor: Tensor) -> Gradients:
        """In place, where the framework keeps the gradients in the parameters."""

    def assign(self, variables: Sequence[Tensor], values: Sequence[Tensor], /) -> None:
        """Write this replica's copies."""

    def assign_if(self, condition: Tensor, assignments: Iterable[VariableUpdate]) -> None:
        """The assignments are computed as they are drawn, which a framework may do inside a branch."""

    def read(self, variables: Mapping[str, Tensor]) -> dict[str, np.ndarray]: ...

    def write(self, variables: Mapping[str, Tensor], arrays: Mapping[str, np.ndarray], /) -> None: ...


class Outcome(NamedTuple):
    norm: Tensor
    """The unscaled gradient's, before clipping. It is not finite if the update was skipped."""
    applied: Tensor
    """A flag that is false if the update was skipped."""
    scale: Tensor | None
    """The loss scale that this step used."""

    @staticmethod
    def of_all(outcomes: Sequence["Outcome"]) -> "Outcome":
        """That of a step with several updates."""
        norms, flags, scales = zip(*outcomes, strict=True)
        scale = None if scales[0] is None else ops.min(ops.stack(scales))
        return Outcome(ops.vector_norm(ops.stack(norms)), reduce(operator.and_, flags), scale)


class Update:
    def __init__(self, program: Program, built: Built, kernels: Kernels) -> None:
        self.program, self.tensors, self._kernels = program, built.tensors, kernels
        self.parameters = {name: built.tensors[name] for name in program.trained}
        first = program.precision.first_scale
        self._scale = None if first is None else kernels.variable(np.array(first, program.dtype))
        self._scale_state: dict[str, Tensor] = {}
        if program.precision.is_dynamic:
            self._scale_state = {
                "loss_scale": self._scale,
                "good_steps": kernels.variable(np.zeros((), program.dtype)),
            }

    def start(self) -> None:
        """As a call of `fit` begins."""

    def finish(self, is_complete: bool = True) -> None:
        """As a call of the Trainer ends. `is_complete` holds for a `fit` that did not fail."""

    @property
    def last_rates(self) -> list[float]:
        """Those with which a native optimizer made its last update."""
        return []

    def scaled(self, loss: Tensor) -> Tensor:
        return loss if self._scale is None else loss * self._scale

    def apply(self, gradients: Gradients, rates: Sequence[Tensor]) -> Outcome:
        """Unscale, clip, and update with one LR for each group, unless the gradient is not finite."""
        scale = None if self._scale is None else self._kernels.copy(self._scale)
        gradients, norm = self._unscaled_and_clipped(gradients, scale)
        finite = norm < self._kernels.infinity  # which NaN is not
        self._apply(gradients, rates, finite)
        if self._scale_state:
            self._kernels.assign(list(self._scale_state.values()), self._next_scale(scale, finite))
        return Outcome(norm, finite, scale)

    def _unscaled_and_clipped(self, gradients: Gradients, scale: Tensor | None) -> tuple[Gradients, Tensor]:
        """Both in one pass over the gradients. The norm is unscaled, and from before clipping."""
        norm, limit = self._kernels.norm(gradients), self.program.clip_norm
        if scale is None and limit is None:
            return gradients, norm
        norm = norm if scale is None else norm / scale
        factor = 1.0 if limit is None else ops.clip(limit / (norm + 1e-6), max=1.0)
        return self._kernels.multiply(gradients, factor if scale is None else factor / scale), norm

    def _apply(self, gradients: Gradients, rates: Sequence[Tensor], finite: Tensor) -> None:
        """Run the optimizer, which changes nothing unless `finite` holds."""
        raise NotImplementedError

    def _next_scale(self, scale: Tensor, finite: Tensor) -> tuple[Tensor, Tensor]:
        """The dynamic scale after this step, and its count of good steps."""
        precision = self.program.precision
        good_steps = ops.where(finite, self._scale_state["good_steps"] + 1, 0.0)
        grows = good_steps >= precision.growth_interval
        scale = ops.where(finite, ops.where(grows, scale * 2, scale), scale / 2)
        highest = max(HIGHEST_SCALE, precision.initial_scale)
        return ops.clip(scale, LOWEST_SCALE, highest), ops.where(grows, 0.0, good_steps)

    def state(self) -> dict[str, np.ndarray]:
        return self._kernels.read(self._scale_state)

    def set_state(self, saved: Mapping[str, np.ndarray]) -> None:
        self._kernels.write(
            self._scale_state, {name: saved[name] for name in self._scale_state if name in saved}
        )

    def carried_state(self) -> dict[str, np.ndarray]:
        """What the update that takes over needs, after the user has frozen or unfrozen parameters."""
        return self.state()

    def set_carried_state(self, saved: Mapping[str, np.ndarray]) -> None:
        self.set_state(saved)


class NativeUpdate(Update):
    """A framework's own optimizer holds its state itself, so only the loss scale is carried."""

    @cached_property
    def optimizer(self) -> Any:
        assert isinstance(self.program.optimizer, NativeOptimizer)
        return self.program.optimizer.optimizer

    def carried_state(self) -> dict[str, np.ndarray]:
        return Update.state(self)

    def set_carried_state(self, saved: Mapping[str, np.ndarray]) -> None:
        Update.set_state(self, saved)
