"""What the loop asks of each of its parts. An adapter or a user supplies them; the loop knows no more."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, runtime_checkable

if TYPE_CHECKING:
    import numpy as np

    from polytrain.checkpoint.snapshot import Snapshot
    from polytrain.data.batch import Batch, Shard
    from polytrain.durations import Duration
    from polytrain.metrics import Matrix
    from polytrain.native.models import NativeModel
    from polytrain.nn.twins import Built
    from polytrain.program import Program
    from polytrain.state import Report, RunState
    from polytrain.tree import Tree

    Arrays = dict[str, np.ndarray]


class StepValues(NamedTuple):
    """One step, as one process saw it. The processes' terms add up to the step's loss."""

    terms: dict[str, float]
    grad_norm: float
    loss_scale: float | None = None


class Scored(NamedTuple):
    """One evaluation batch, reduced on the device and brought to the host."""

    sums: dict[str, float]
    weights: float | dict[str, float]
    reduced: dict[str, Tree]


class Moments(NamedTuple):
    """The statistics of one batch at the input of a batch norm layer."""

    size: int
    mean: np.ndarray
    variance: np.ndarray


class Finding(NamedTuple):
    """A line of `polytrain doctor`."""

    what: str
    works: bool
    detail: str

    @staticmethod
    def of(what: str, works: bool, advice: str, detail: str = "") -> Finding:
        return Finding(what, works, detail if works else advice)


class Average(Protocol):
    """A copy of the floating-point weights that stays on the device."""

    def update(self, decay: float) -> None:
        """average = decay * average + (1 - decay) * weights, without a wait for the device."""

    def read(self) -> Arrays: ...

    def write(self, arrays: Mapping[str, np.ndarray]) -> None: ...


@runtime_checkable
class Strategy(Protocol):
    """Holds the built model and the optimizer on this process's replicas, and runs steps on them.

    Arrays cross this boundary in NumPy, with torch's names and axis order. All processes make the same
    calls in the same order, except for `eval_step`, `predict_step` and `score`, which use no collective.
    """

    backend: str
    rank: int
    processes: int
    local_replicas: int
    static_shapes: bool
    """Whether all replicas need batches of one shape, as on a TPU. A short last batch is then dropped."""

    @property
    def built(self) -> Built:
        """The built model with its tensors, for an adapter's `export`."""

    @property
    def native(self) -> Any:
        """The built model, in evaluation mode."""

    def setup(self, program: Program) -> None:
        """Join the other processes, and build the model and the optimizer."""

    def build_for(self, inputs: Tree) -> None:
        """Finish `setup` for a native model that makes its weights at its first call."""

    def native_rates(self, optimizer: str) -> list[float]:
        """The LRs of a native optimizer's last update. Its name is "" unless the step is the user's own."""

    def train_step(self, batch: Batch, rates: Sequence[float], phase: str | None) -> None:
        """Make one update, with one LR for each group of parameters. Never waits for the device.

        The work may be put off until another method needs its result.
        """

    def read_steps(self) -> list[StepValues]:
        """Wait for the device, and give the values of each step since the last call."""

    def eval_step(self, shards: Sequence[Shard], phase: str | None) -> list[Scored]:
        """Score up to one shard on each local replica."""

    def predict_step(self, inputs: Sequence[Tree], phase: str | None) -> list[Tree]: ...

    def score(self, outputs: Tree, targets: Tree) -> Scored:
        """Score outputs that were put together on the host."""

    def probe(self, inputs: Tree, phase: str | None) -> Tree:
        """The outputs of an eager forward pass that changes nothing, so that errors point at their layer."""

    def batch_moments(self, inputs: Tree, phase: str | None) -> list[tuple[str, Moments]]:
        """What each call of a batch norm layer sees when it normalises by this batch. Changes nothing."""

    def weights(self, names: Sequence[str] | None = None) -> Arrays:
        """Copies of the parameters and buffers of this process's first replica."""

    def set_weights(self, arrays: Mapping[str, np.ndarray], /) -> None: ...

    def optimizer_state(self) -> Arrays:
        """Copies, named `PARAMETER/SLOT`, and a dynamic scale as `loss_scale` and `good_steps`."""

    def set_optimizer_state(self, arrays: Mapping[str, np.ndarray], /) -> None: ...

    def new_average(self) -> Average: ...

    def gather(self, value: Any) -> list[Any]:
        """Each process's `value`, by rank."""

    def broadcast(self, value: Any) -> Any:
        """The `value` of rank 0."""

    def profile(self, folder: Path) -> AbstractContextManager[None]:
        """Write the framework's own trace of the steps inside."""

    def peak_memory(self) -> int | None:
        """Bytes on the accelerator, or None on a CPU."""

    def is_out_of_memory(self, error: BaseException) -> bool: ...

    def describe(self) -> dict[str, Any]:
        """Devices and versions, for the run's record."""


class Backend(Protocol):
    """An adapter package, named in the entry point group `polytrain.backends`.

    Importing the package must not import its framework.
    """

    FRAMEWORK: str
    """The framework's top-level module."""
    EXPORTS: tuple[str, ...]

    def tensor_functions(self) -> Any:
        """The module that implements `polytrain.ops` for its `TENSOR_TYPES`."""

    def strategy(self, name: str) -> Strategy:
        """A new strategy. "auto" is the one that fits how the process was started."""

    def adopt(self, model: Any) -> NativeModel | None:
        """For a model of this framework, or a dict of them. None for anything else."""

    def export(self, format: str, model: Built, example: Tree, path: Path, facts: Mapping[str, Any]) -> None:
        """Write a strategy's built model in one of `EXPORTS`, with a free batch size."""

    def diagnose(self) -> list[Finding]:
        """What works on this machine, and how to get what does not."""

    def read_weights(self, content: bytes, name: str) -> Arrays | None:
        """The tensors in a file of the framework's own format, or None for any other file."""


@runtime_checkable
class Metric(Protocol):
    """A small state, in int64 and float64, that batches update and replicas merge.

    A metric may also define `reduce(outputs, targets)`, written in `polytrain.ops`, which runs on the device.
    Without it, `update` is given `(outputs, targets)`. With `background = True`, `fit` calls `compute` in a
    thread and trains on.
    """

    def empty(self) -> Any: ...

    def update(self, state: Any, reduced: Any) -> Any: ...

    def merge(self, a: Any, b: Any) -> Any: ...

    def compute(self, state: Any) -> float | Mapping[str, Any]: ...


class LRSchedule(Protocol):
    """A pure function of the step, counted from 0."""

    def __call__(self, step: int, /) -> float: ...


class Checkpoint(Protocol):
    """Where a run's snapshots are kept, one a step."""

    def steps(self) -> list[int]:
        """The steps whose saves were completed, oldest first."""

    def save(self, snapshot: Snapshot) -> str:
        """Store all of it or none, and return where."""

    def load(self, step: int) -> Snapshot:
        """Raises `DamagedCheckpoint` for one that is not as it was written."""

    def delete(self, step: int) -> None: ...

    def set_aside(self, step: int) -> str:
        """Take a checkpoint out of `steps` without deleting it, and return where it is now."""


class Trainer(Protocol):
    """What a hook may ask of the trainer that runs it."""

    strategy: Strategy
    program: Program

    def evaluate(self, data: Any, *, batch_size: int | None = None) -> dict[str, float]: ...

    def predict(self, data: Any, *, batch_size: int | None = None) -> Tree: ...

    def weights(self) -> Arrays: ...


class Hook:
    """Code that runs at points of the loop, on every replica. Override any of the methods."""

    every: Duration = 1
    """How often `after_step` runs."""

    waits: bool = True
    """Whether `after_step` needs the report of this very step, which makes the host wait for the device."""

    def on_start(self, state: RunState) -> None:
        """At the start of each `fit`, after a checkpoint was restored."""

    def after_step(self, state: RunState, report: Report) -> None: ...

    def before_eval(self, state: RunState) -> None: ...

    def after_eval(self, state: RunState, metrics: Mapping[str, float]) -> None: ...

    def after_score(self, state: RunState, step: int, metrics: Mapping[str, float]) -> None:
        """Once all is known of the evaluation at `step`: right after `after_eval`, or later if a metric was scored in
        the background. `metrics` holds the latest value of each logged key, as of that step.
        """

    def before_log(self, state: RunState) -> None:
        """Before a line of the log is written: the moment to add to it with `state.log`."""

    def after_sync(self, state: RunState) -> None:
        """At the end of each step at which the host read the device, after evaluation and logging."""

    def on_end(self, state: RunState) -> None:
        """At the end of each `fit`, unless it failed."""

    def close(self) -> None:
        """Release what `on_start` took, however the run ended."""

    def state_dict(self) -> dict[str, Any]:
        """Numbers, text, NumPy arrays, and lists and dicts of them, to be kept in checkpoints.

        A dict under "offered_weights" stands in for the model's own weights in the run's result.
        """
        return {}

    def load_state_dict(self, saved: dict[str, Any]) -> None: ...


class Tracker:
    """Receives what a run logs, on the chief alone. Override any of the methods.

    A tracker that raises is dropped with a warning, and the run goes on.
    """

    def start(self, state: RunState) -> None:
        """`state.history` holds the lines up to here: after a resume, any later ones no longer count."""

    def log_scalars(self, line: Mapping[str, float]) -> None:
        """One line of the log, with its `step` and `epoch`."""

    def log_image(self, step: int, name: str, image: np.ndarray) -> None:
        """An RGB picture: uint8 of shape (height, width, 3)."""

    def log_matrix(self, step: int, name: str, matrix: Matrix) -> None: ...

    def log_checkpoint(self, step: int, location: str) -> None:
        """Called in the thread that saves, while training goes on."""

    def close(self) -> None: ...
