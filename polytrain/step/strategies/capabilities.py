"""What a strategy may do beyond the least. Each capability is a protocol, and `FullStrategy` has the defaults."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Protocol, TypeVar, runtime_checkable

import numpy as np

from polytrain.data.loading.batch import Shard
from polytrain.errors import PolytrainError
from polytrain.nn.twins import Built
from polytrain.step.program import Program
from polytrain.step.strategies.protocol import Strategy
from polytrain.step.values import Moments, Scored, ScoredStep, StepValues
from polytrain.utils.tree import Tree

T = TypeVar("T")


@runtime_checkable
class Distributed(Protocol):
    """A strategy with several replicas. Without these, it is one replica in one process."""

    rank: int
    """This process's number, from 0. Process 0 writes the run's files."""
    processes: int
    """The number of processes in the job."""
    local_replicas: int
    """The number of replicas in this process, and so of shards in each micro-batch."""
    static_shapes: bool
    """Whether all replicas need batches of one shape, as on a TPU. A short last batch is then dropped."""

    def broadcast(self, value: Any) -> Any:
        """Return the `value` of rank 0. Without this method, `gather` is used."""


@runtime_checkable
class Sharded(Protocol):
    """A strategy whose processes each hold some rows of the large weights, and of their optimizer's state.

    Such rows cross the boundary as `ArrayShard`s: `optimizer_state` and an `Average` give them, and all that takes
    arrays takes them too. `weights` still gives whole arrays.
    """

    shard_count: int
    """The number of shards. Process `rank` holds shard `rank % shard_count`."""

    def shard_rows(self, name: str) -> range | None:
        """Return this process's rows of a weight, or None if it holds all of it."""

    def weight_shards(self, names: Sequence[str] | None = None) -> dict[str, Any]:
        """Return what `weights` does, but only this process's rows of those that are sharded."""

    def initialise(self) -> None:
        """Give first values to the weights that were made without any, and have not been set since."""

    def unsharded_model(self) -> Any:
        """Return a plain copy of a native model, whose weights are still to be set."""


@runtime_checkable
class DeferredSteps(Protocol):
    """A strategy whose `train_step` does not wait for the device, and may queue steps until a result is needed."""

    def read_steps(self) -> list[StepValues]:
        """Wait for the device, and give the values of each step since the last call."""


@runtime_checkable
class DeferredScores(Protocol):
    """A strategy whose `eval_step` leaves its results on the device, so that an evaluation waits only at its end."""

    def to_host(self, scores: list[Scored]) -> list[Scored]:
        """Return what several calls of `eval_step` gave, in NumPy."""


@runtime_checkable
class Predicting(Protocol):
    """A strategy that gives the model's outputs.

    `Trainer.predict` needs `predict_step`, and evaluation in windows needs `score` too. Neither may use a collective.
    """

    def predict_step(self, inputs: Sequence[Tree], phase: str | None) -> list[Tree]:
        """Return the model's outputs in NumPy, for up to one batch on each local replica."""

    def score(self, outputs: Tree, targets: Tree) -> Scored:
        """Score outputs that were put together on the host."""

    def probe(self, inputs: Tree, phase: str | None) -> Tree:
        """Return the outputs of an eager pass that changes nothing, by which targets are checked before training.

        Without this method, `predict_step` is used. Without both, targets are not checked.
        """


@runtime_checkable
class Building(Protocol):
    """A strategy that shows the model which it built. Exports to a graph and lazy models need that."""

    built: Built
    """The built model with its tensors."""

    @property
    def native(self) -> Any:
        """The built model, in evaluation mode."""

    def build_for(self, inputs: Tree) -> None:
        """Finish `setup` for a native model that makes its weights at its first call."""


@runtime_checkable
class NativeTraining(Protocol):
    """A strategy that trains a framework's own model with its own optimizer."""

    def native_rates(self, optimizer: str) -> list[float]:
        """Return the LRs of a native optimizer's last update. Its name is "" unless there are several."""

    def model_scope(self, training: bool) -> AbstractContextManager[None]:
        """Return a context for one call of the Trainer, which follows the user's changes and undoes its own."""


class Average(Protocol):
    """A copy of the floating-point weights that stays on the device."""

    def update(self, decay: float) -> None:
        """Set `average = decay * average + (1 - decay) * weights`, without waiting for the device."""

    def read(self) -> dict[str, np.ndarray]:
        """Return copies of the averaged weights."""

    def write(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Take back what `read` gave."""


@runtime_checkable
class Averaging(Protocol):
    """A strategy that keeps averaged weights, as `hooks.MovingAverage` needs."""

    def new_average(self) -> Average:
        """Return an average that starts at the current weights."""


@runtime_checkable
class BatchMoments(Protocol):
    """A strategy that measures the inputs of batch norm, as `hooks.PreciseBatchNorm` needs."""

    def batch_moments(self, inputs: Tree, phase: str | None) -> list[tuple[str, Moments]]:
        """Return the name and the input's statistics for each call of a batch norm layer, and change nothing."""


@runtime_checkable
class Profiling(Protocol):
    """A strategy that traces its steps, as `hooks.Profiler` needs."""

    def profile(self, folder: Path) -> AbstractContextManager[None]:
        """Return a context that writes the framework's own trace of the steps inside it to `folder`."""


@runtime_checkable
class MemoryReporting(Protocol):
    """With this, `hooks.Throughput` logs the accelerator's memory, and running out of it gives advice."""

    def peak_memory(self) -> int | None:
        """Return the most bytes that were in use on the accelerator, or None on a CPU."""

    def is_out_of_memory(self, error: BaseException) -> bool:
        """Tell whether the framework raised `error` for lack of memory."""


@runtime_checkable
class Describing(Protocol):
    """A strategy that says what it runs on, for the run's record."""

    backend: str
    """The name of the framework's adapter, such as "torch"."""

    def describe(self) -> dict[str, Any]:
        """Return the devices and versions, as plain values."""


class Peers(Protocol):
    """Passes values between the processes."""

    def gather(self, value: T) -> list[T]: ...

    def broadcast(self, value: T) -> T: ...


class FullStrategy(
    Strategy,
    Distributed,
    Sharded,
    DeferredSteps,
    DeferredScores,
    Predicting,
    Building,
    NativeTraining,
    Averaging,
    BatchMoments,
    Profiling,
    MemoryReporting,
    Describing,
):
    """A strategy as the loop sees it. The defaults are those of one replica in one process, which holds all weights.

    The members that no protocol above has are between the core and the adapters, and may change in any release.
    """

    backend, rank, processes, local_replicas, shard_count, static_shapes = "", 0, 1, 1, 1, False
    timeout = 1800.0
    """The seconds that a collective may wait."""
    is_sharded = False
    can_score = True
    """Whether it has `Predicting.score`."""
    takes_tensors = False
    """Whether a batch may hold tensors that are on its device already."""
    runs_python = True
    """Whether the next step may run the user's code, for which Python's generators are seeded."""
    undoes_steps = False
    """Whether a step that runs out of memory is undone and raises `OutOfMemory`, as `accumulate="auto"` needs."""
    splits_calls = False
    """Whether it runs the model in parts for a loss that sees the whole batch. Else it is given that batch joined."""
    traces_steps = False
    """Whether a step is traced for each new shape, so that errors must be found before the first one."""
    _peers: Peers | None = None

    def setup(self, program: Program) -> None:
        if "program" in vars(self):
            raise PolytrainError(f"This {type(self).__name__} already serves a Trainer. Make one for each.")
        self.program = program

    def rehearse(self, shard: Shard, phase: str | None) -> Tree:
        """With `splits_calls`, the outputs of a pass in training mode that changes nothing."""

    def verify(self, inputs: Tree, outputs: Tree, targets: Tree, phase: str | None) -> None:
        """Compare what is translated with its original. Before training there are `outputs`, to try the loss on."""

    def read_scores(self) -> list[ScoredStep]:
        """What the training metrics made of each step since the last call."""
        return []

    def running_statistics(self) -> list[str]:
        """The names of batch norm's buffers that a step changes."""
        return self.built.running_statistics()

    def share_buffers(self) -> None:
        """Give every replica the chief's buffers that `set_weights` cannot: those that have grown, or are not saved."""

    def traced_shapes(self) -> list[object]:
        """The shapes that have graphs. Those for open sizes round otherwise, so an exact resume needs this."""
        return []

    def set_traced_shapes(self, saved: Sequence[Any]) -> None:
        """Take back what `traced_shapes` gave."""

    def gather(self, value: Any) -> list[Any]:
        return [value] if self._peers is None else self._peers.gather(value)

    def broadcast(self, value: Any) -> Any:
        return value if self._peers is None else self._peers.broadcast(value)

    def weight_shards(self, names: Sequence[str] | None = None) -> dict[str, Any]:
        return self.weights(names)

    def shard_rows(self, name: str) -> range | None:
        return None

    def initialise(self) -> None:
        pass

    def unsharded_model(self) -> Any:
        return copy.deepcopy(self.built.root)

    def model_scope(self, training: bool) -> AbstractContextManager[None]:
        return nullcontext()

    def native_rates(self, optimizer: str) -> list[float]:
        return []

    def to_host(self, scores: list[Scored]) -> list[Scored]:
        return scores

    def peak_memory(self) -> int | None:
        return None

    def is_out_of_memory(self, error: BaseException) -> bool:
        return False

    def describe(self) -> dict[str, Any]:
        return {"backend": self.backend, "strategy": type(self).__name__}
