"""How many labels of each class each sample has."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from polytrain.data.loading.prefetch import prefetch

_CHUNK = 64


class LabelCounts(NamedTuple):
    """One entry for each class that a sample holds, as a table of all would grow with samples times classes."""

    samples: np.ndarray
    labels: np.ndarray
    counts: np.ndarray
    shape: tuple[int, int]

    @staticmethod
    def scan(
        read: Callable[[int], np.ndarray], shape: tuple[int, int], ignored: int | None, workers: int
    ) -> "LabelCounts":
        def count(start: int) -> np.ndarray:
            indices = range(start, min(start + _CHUNK, shape[0]))
            rows = [(index, *pair) for index in indices for pair in counted(read(index), shape[1], ignored)]
            return np.array(rows, np.int32).reshape(-1, 3)

        parts = [np.zeros((0, 3), np.int32), *prefetch(count, range(0, shape[0], _CHUNK), workers)]
        samples, labels, counts = np.concatenate(parts).T
        return LabelCounts(samples, labels, counts, shape)

    def by_class(self) -> np.ndarray:
        return np.bincount(self.labels, self.counts, self.shape[1]).astype(np.int64)

    def by_sample(self) -> np.ndarray:
        return np.bincount(self.samples, self.counts, self.shape[0]).astype(np.int64)

    def balanced_weights(self) -> np.ndarray:
        """Chances that give each class an equal share, spread over the samples that hold it."""
        return np.bincount(self.samples, 1 / np.bincount(self.labels)[self.labels], self.shape[0])


def counted(labels: np.ndarray, classes: int, ignored: int | None) -> list[tuple[int, int]]:
    """Each class among `labels`, and how often it occurs."""
    if (labels := np.ravel(labels)).size == 1:
        found = [(int(labels[0]), 1)]
    else:
        counts = np.bincount(labels[labels >= 0])
        found = [(label, int(counts[label])) for label in np.flatnonzero(counts).tolist()]
    return [(label, count) for label, count in found if 0 <= label < classes and label != ignored]
