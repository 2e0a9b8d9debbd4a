"""Wrappers round data sets."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np

from polytrain.data.loading.windows import Windows
from polytrain.errors import PolytrainError, require_count
from polytrain.utils.tree import Part, Tree


@dataclass(frozen=True)
class Loader:
    """Wraps data to say how a Trainer reads it. The samples are the same with any number of workers.

    Examples:
        >>> samples = [{"pixels": np.ones(3), "depth": np.zeros(3)}] * 4
        >>> loader = data.Loader(samples, workers=2, inputs="pixels", targets="depth")
        >>> Trainer(nn.Identity(), loss=losses.L1()).evaluate(loader)
        {'loss': 1.0}
    """

    data: Any
    """Anything that a Trainer takes as data: arrays, a data set, or a loader of ready batches."""
    _: KW_ONLY
    workers: int = 1
    """The number of threads that prepare batches ahead of the step. With 0, the loop's own thread does it."""
    processes: bool = False
    """Whether the workers are processes, which helps when the data set holds the GIL. It must then pickle."""
    batch_size: int | None = None
    """The batch size in evaluation and prediction. Training uses the one that `fit` is given."""
    on_device: bool = False
    """Whether training repeats the first batch and keeps it on the device, which times the step alone."""
    epoch_parts: int = 1
    """The number of epochs that each pass over the training data is cut into."""
    windows: Windows | None = None
    """If given, evaluation and prediction run the model on these overlapping parts of each input."""

    inputs: Part = None
    """Where the inputs are in a sample or batch that is not a pair: a key, an index, or a function of it."""
    targets: Part = None
    """Where the targets are in a sample or batch that is not a pair: a key, an index, or a function of it."""
    collate: Callable[[list[Tree]], Tree] | None = None
    """Makes a batch of a list of samples, as in torch's `DataLoader`. By default the samples are stacked."""
    batched: bool | None = None
    """Whether the items of `data` are ready batches. By default they are if it can only be iterated over."""
    sharded: bool | None = None
    """Whether a loader of your own already gives each process its own part. By default polytrain finds out."""
    repeatable: bool = True
    """False lets a run resume although a loader of your own cannot give its earlier batches again."""

    def __post_init__(self) -> None:
        require_count("workers", self.workers, minimum=0)
        if self.collate is not None and not callable(self.collate):
            raise PolytrainError(f"collate is {self.collate!r}. Give a function of a list of samples.")
        require_count("epoch_parts", self.epoch_parts)
        if self.batch_size is not None:
            require_count("The Loader's batch_size", self.batch_size)


def is_same_data(first: object, second: object) -> bool:
    """Whether they are one object, or wrap one object in the same way."""
    if isinstance(first, Loader) and isinstance(second, Loader) and first.data is second.data:
        return replace(first, data=None) == replace(second, data=None)
    return first is second


class Subset:
    """A fixed part of a data set. Its samples are evenly spaced, so data that is sorted by class keeps its
    balance.

    Args:
        data: Any sequence of samples.
        size: The number of samples to take. A smaller data set is taken whole.

    Examples:
        >>> list(data.Subset(range(10), 5))
        [0, 2, 4, 6, 8]
    """

    def __init__(self, data: Any, size: int) -> None:
        self.data, size = data, min(require_count("size", size), len(data))
        self.indices = np.arange(size) * len(data) // max(size, 1)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Tree:
        return self.data[int(self.indices[index])]
