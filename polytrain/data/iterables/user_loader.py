"""The interface through which the core reads a loader of the user's. `Backend.adopt_loader` gives it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count, cycle, repeat
from operator import length_hint
from typing import Any, NamedTuple

from polytrain.utils.tree import Tree


class Sampling(NamedTuple):
    """How a loader chooses the samples of the data set that it reads by index."""

    batches: Iterable[Sequence[int]]
    """The indices of each batch of a pass."""
    indices: Iterable[int] | None
    """What those are cut from, if anything."""
    is_distributed: bool
    """Whether it gives each process a part, which it may pad with repeated samples."""
    subset: Sequence[int] | None
    """The indices that it chooses among, if it lists them."""
    loader_of: Callable[[list[list[int]]], "UserLoader"]
    """Gives a copy of the loader that reads these batches."""


class UserLoader:
    """Any iterable. A subclass says what is known of a library's loaders."""

    is_stream = False
    """Whether it can only be iterated over, although it may have `__len__` and `__getitem__`."""
    gives_samples = False
    """Whether its items are single samples wherever a `batch_size` is given, or the model computes its own loss."""
    is_pipeline = False
    """Whether its order follows from its seeds and the number of passes that were started on it."""
    has_epoch_calls = False
    workers = 0
    has_persistent_workers = False
    collate: Callable[[list[Any]], Tree] | None = None
    stacks_samples = False
    """Whether `collate` is known to do nothing else."""
    sampling: Sampling | None = None

    def __init__(self, data: Any) -> None:
        self.data = data
        self.dataset: Any = getattr(data, "dataset", None)
        self.samplers: list[object] = [] if (sampler := getattr(data, "sampler", None)) is None else [sampler]
        self.runs_once = isinstance(data, Iterator)
        self.has_state = hasattr(data, "state_dict") and hasattr(data, "load_state_dict")
        """Whether its `state_dict` tells its place."""
        self.may_refill = type(data) not in (list, tuple)
        """Whether it may give its next batch in the same memory."""

    def length(self) -> int | None:
        try:
            return len(self.data)
        except TypeError:
            return None

    def is_endless(self) -> bool:
        """Whether it is known to have no end."""
        if isinstance(self.data, repeat):
            return length_hint(self.data, -1) < 0
        return any(isinstance(part, (cycle, count)) for part in (self.data, *self.samplers))

    def start(self, rank: int) -> Iterator[Tree]:
        """Starts a pass in the process of that rank."""
        return iter(self.data)

    def apply_loaded_state(self) -> None:
        """Makes a state that was loaded act now, and not on a later pass. Some loaders wait until they are asked."""
        self.data.state_dict()

    def has_running_workers(self) -> bool:
        return False

    def drop_workers(self) -> None:
        """The next pass starts new ones."""

    def unstarted(self) -> object:
        """The user's loader, or if that keeps its current pass and its workers, a copy without them."""
        return self.data


class IndexedBatches(UserLoader):
    """A sequence whose items are whole batches. It is told of each epoch's start and end, if it has such methods."""

    def __init__(self, data: Any) -> None:
        super().__init__(data)
        self.runs_once = self.has_state = False
        self.has_epoch_calls = hasattr(data, "on_epoch_end")

    def start(self, rank: int) -> Iterator[Tree]:
        if hasattr(self.data, "on_epoch_begin"):
            self.data.on_epoch_begin()
        indices = count() if self.is_endless() else range(self.length() or len(self.data))
        yield from (self.data[index] for index in indices)
        if self.has_epoch_calls:
            self.data.on_epoch_end()
