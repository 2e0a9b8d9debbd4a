"""The data given to `fit`, `evaluate` or `predict`, as streams of batches for this process."""

from abc import abstractmethod
from collections.abc import Callable, Generator, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from polytrain.data.loading.batch import Batch, Shard
from polytrain.data.loading.collation import PAIR, Parts, add_note, as_pair
from polytrain.data.loading.fingerprints import Fingerprint
from polytrain.data.loading.frameworks import Sources
from polytrain.data.loading.windows import Windows
from polytrain.utils.tree import Tree

DEFAULT_BATCH_SIZE = 32

ModelProbe = Callable[[Tree], Tree]
"""Gives the model's outputs for these inputs, or None if it cannot take them."""


@dataclass(frozen=True)
class ReplicaLayout:
    """How a batch is split, and which replicas this process feeds."""

    accumulate: int = 1
    rank: int = 0
    processes: int = 1
    local_replicas: int = 1

    @property
    def replicas(self) -> int:
        return self.processes * self.local_replicas

    @property
    def shards_per_step(self) -> int:
        """In this process."""
        return self.accumulate * self.local_replicas


@dataclass(frozen=True)
class Reading:
    """The settings under which data is read."""

    name: str
    layout: ReplicaLayout
    seed: int
    float_type: np.dtype
    batch_size: int | None = None
    shuffle: bool = True
    drop_last: bool = False
    needs_targets: bool = True
    parts: Parts = PAIR
    collate: Callable[[list[Tree]], Tree] | None = None
    sharded: bool | None = None
    repeatable: bool = True
    keeps_tensors: bool = False
    """Whether data that is on a GPU stays there. A source's first shard, for trials, is always on the host."""
    trial: ModelProbe = lambda inputs: None
    gather: Callable[[object], list[Any]] = lambda value: [value]
    """The strategy's."""
    epoch: int | None = None
    """For training data, the epoch that the run is in."""
    step_generators: Callable[[], Sources] = dict
    """Those that the model and the loss hold."""

    def as_pair(self, item: Tree, name: str = "") -> tuple[Tree, Tree]:
        return as_pair(item, self.float_type, self.needs_targets, name, self.parts)

    def __getstate__(self) -> dict[str, object]:
        """A worker process does without the functions that lead to the model."""
        return vars(self) | {"trial": None, "gather": None, "step_generators": dict}

    def holds_everywhere(self, condition: bool) -> bool:
        return all(self.gather(condition))


class BatchSource:
    """All processes make the same calls. The methods that do nothing here are for a loader of the user's."""

    reading: Reading
    loader: Any
    """The user's loader, or the `Loader` round arrays or a data set."""
    batch_size: int | None
    steps_per_epoch: int | None
    has_ready_batches = is_endless = runs_once = False
    dataset: Any = None
    """What a loader of the user's reads by index: its data set, or itself if it is a list of batches."""
    opened_from: object = None
    """What the user gave as data."""
    advice: str | None = None
    """What may be wrong with the data's form."""
    windows: Windows | None = None
    all_targets: Tree = None
    example: Tree = None
    """The first inputs, once they were read."""
    row_indices: np.ndarray | None = None
    """After `eval_shards`, where each row of all processes' shards stands in the data, if they are out of order."""
    trains_whole = False
    """Whether each replica reads all of a training batch, as one shard."""
    evaluates_whole = False
    """Whether an evaluation takes whole batches, which are dealt out among the replicas."""

    @abstractmethod
    def identity(self) -> dict[str, object]:
        """What must stay the same for a position in the data to keep its meaning."""

    @cached_property
    @abstractmethod
    def fingerprint(self) -> Fingerprint | None:
        """Ask for it before `batches`, as hooks may change the data and threads then read it."""

    @abstractmethod
    def first_shard(self, training: bool) -> Shard | None: ...

    @abstractmethod
    def batches(self, step: int, epoch: int, position: int) -> Generator[Batch, None, None]:
        """The training batches from `position` in `epoch` on, without end."""

    def epochs(self, step: int, epoch: int, position: int) -> Generator[Batch | None, None, None]:
        """The same, with None after each pass over a loader, whose `ends_epoch` is only what is expected."""
        return self.batches(step, epoch, position)

    @abstractmethod
    def eval_shards(self) -> Generator[tuple[int, Shard], None, None]:
        """This process's shards, each with a number that, with its rank, sorts all processes' shards."""

    @abstractmethod
    def batch_of(self, number: int) -> Hashable:
        """The same for those of `eval_shards` that are parts of one batch."""

    @property
    def parts_of_batch(self) -> int:
        """How many calls of the model a shard of an evaluation takes: as many as in training."""
        return 1

    def counted_processes(self) -> int:
        """After `eval_shards`: how many processes have read rows that count. If all read the same, the chief."""
        return self.reading.layout.processes

    @abstractmethod
    def dealt_shards(self, batches: int, rank: int, processes: int) -> Iterator[Shard]:
        """This process's share of the first `batches` training batches, each whole."""

    @contextmanager
    def advising(self) -> Iterator[None]:
        """Adds the advice to an error inside."""
        try:
            yield
        except Exception as error:
            add_note(error, self.advice)
            raise

    @abstractmethod
    def begin_fit(
        self, previous: "BatchSource | None", position: int, is_saved: bool, is_watched: bool
    ) -> None:
        """`previous` is the last `fit`'s. `is_saved` if checkpoints are written, `is_watched` if the user's hooks run."""

    def goes_on(self, data: object, epoch: int, position: int) -> bool:
        """Whether another `fit` on `data` can take up the pass where the last has left it."""
        return False

    def require_end(self, way_out: str) -> None:
        """For a use that waits for the end of a pass."""

    def require_joinable(self) -> None:
        """For a loss that must see the batches of a step as one."""

    def agree_on_epochs(self) -> None:
        """Before training, makes all processes take the same number of steps in an epoch."""

    def mark(self) -> None:
        """Before the user's code runs, which may change the data."""

    def close(self) -> None:
        """Ends the workers of a pass that was only looked at."""
