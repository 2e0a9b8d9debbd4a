"""The least that a strategy must do."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np

from polytrain.data.loading.batch import Batch, Shard
from polytrain.step.program import Program
from polytrain.step.values import Scored, StepValues


@runtime_checkable
class Strategy(Protocol):
    """Holds the model and the optimizer on this process's replicas, and runs steps on them.

    These eight methods are enough to train, evaluate, save and resume. Each further capability, such as `Predicting` or
    `Profiling`, is a small protocol of its own, and is needed only by what uses it.

    Batches, weights and state cross this boundary in NumPy, with torch's names and axis order unless the model is
    native. `train_step` and `eval_step` may return the framework's tensors. All processes make the same calls in the
    same order, except for `eval_step`, which may use no collective.
    """

    def setup(self, program: Program) -> None:
        """Join the other processes, and build the model and the optimizer."""

    def train_step(self, batch: Batch, rates: Sequence[float], phase: str | None) -> StepValues | None:
        """Make one update, with one LR for each of `program.groups`, and return its loss and gradient norm.

        A norm that is not finite tells the loop that the update was skipped. A strategy that does not wait for the
        device returns None, and follows `DeferredSteps`.
        """

    def eval_step(self, shards: Sequence[Shard], phase: str | None) -> list[Scored]:
        """Run the model on up to one shard for each local replica, and return `program.score` of each."""

    def weights(self, names: Sequence[str] | None = None) -> dict[str, np.ndarray]:
        """Return copies of the parameters and buffers of this process's first replica: `names`, or else all."""

    def set_weights(self, arrays: Mapping[str, np.ndarray], /) -> None:
        """Overwrite these parameters and buffers on all local replicas, and leave the others."""

    def optimizer_state(self) -> dict[str, np.ndarray]:
        """Return copies of what a resume needs of the optimizer, named `PARAMETER/SLOT`."""

    def set_optimizer_state(self, arrays: Mapping[str, np.ndarray], /) -> None:
        """Take back what `optimizer_state` gave."""

    def gather(self, value: Any) -> list[Any]:
        """Return each process's `value`, by rank. One process returns `[value]`; several follow `Distributed` too."""
