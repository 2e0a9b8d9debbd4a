"""Wrappers round data sets."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from polytrain.data.windows import Windows
from polytrain.errors import require_count
from polytrain.tree import Part


@dataclass(frozen=True)
class Loader:
    """Says how a data set is read. The samples are the same whatever the workers are."""

    data: Any
    _: KW_ONLY
    workers: int = 1
    """Threads that prepare batches ahead of the step. With 0, the loop's own thread does it."""
    processes: bool = False
    """Use processes, for a data set that holds the GIL. It must pickle."""
    batch_size: int | None = None
    """For evaluation and prediction. Training takes the one given to `fit`."""
    on_device: bool = False
    """For timing runs: training repeats the first batch, which stays on the device."""
    epoch_parts: int = 1
    """Cuts each pass over the training data into this many epochs."""
    windows: Windows | None = None
    """For evaluation and prediction, which then run the model on overlapping parts of each input."""

    inputs: Part = None
    targets: Part = None
    """Where a sample or batch that is no pair has them: a key, an index or a function."""

    def __post_init__(self) -> None:
        require_count("workers", self.workers, minimum=0)
        require_count("epoch_parts", self.epoch_parts)
        if self.batch_size is not None:
            require_count("The Loader's batch_size", self.batch_size)


class Subset:
    """At most `size` samples, evenly spaced, so that a data set sorted by class keeps its balance."""

    def __init__(self, data: Any, size: int) -> None:
        self.data, size = data, min(require_count("size", size), len(data))
        self.indices = np.arange(size) * len(data) // max(size, 1)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Any:
        return self.data[int(self.indices[index])]
