"""Arrays that are split along their first axis, with one shard in each process."""

import numpy as np


def rows_of(length: int, index: int, count: int) -> range:
    """The rows of one of `count` shards. All have one size, as far as the rows last, so the last ones may be empty."""
    size = -(-length // count)
    return range(min(index * size, length), min((index + 1) * size, length))


class ArrayShard:
    """Some consecutive rows of an array, as one process holds them.

    Args:
        values: The rows.
        start: The index of the first of them.
        shape: The shape of the whole array.
    """

    def __init__(self, values: np.ndarray, start: int, shape: tuple[int, ...]) -> None:
        self.values, self.start, self.shape = values, start, shape

    def __array__(self, *arguments: object, **options: object) -> np.ndarray:
        raise TypeError("This is one process's shard of an array. Trainer.weights gives whole weights.")


def local_values(array: np.ndarray | ArrayShard) -> np.ndarray:
    return array.values if isinstance(array, ArrayShard) else array


def take_rows(array: np.ndarray | ArrayShard, rows: range) -> np.ndarray:
    if not isinstance(array, ArrayShard):
        return array[rows.start : rows.stop]
    if (array.start, len(array.values)) != (rows.start, len(rows)):
        raise ValueError(f"A shard of {len(array.values)} rows from row {array.start} was given for {rows}.")
    return array.values
