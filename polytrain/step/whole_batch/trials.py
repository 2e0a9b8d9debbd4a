"""Tries one call of a module, to see whether it may be made in parts and made again."""

import pickle
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum
from typing import Any

import numpy as np

from polytrain import ops
from polytrain.data.loading import generators
from polytrain.ops import Tensor
from polytrain.step.options import Precision
from polytrain.step.rollback import Rollback
from polytrain.step.splitting import OutOfMemory
from polytrain.step.whole_batch import pieces
from polytrain.step.whole_batch.replica import Replica
from polytrain.utils import tree
from polytrain.utils.arrays import as_numpy
from polytrain.utils.tree import Tree
from polytrain_keras.models import mask_of, with_mask_of

MOST_ROWS = 4


def tolerance_of(precision: Precision) -> float:
    """Kernels round otherwise for another number of rows, and a GPU's float32 convolutions keep 10 bits."""
    return {"fp64": 1e-8, "fp32": 5e-3}.get(precision.name, 3e-2)


class Rows(Enum):
    SEPARATE = "each row's outputs depend on that row alone"
    COUPLED = "they depend on the other rows"
    UNKNOWN = "the module draws random numbers in evaluation, or cannot take some rows without the others"
    NOT_KEPT = "the outputs do not have one row for each"


class Trial:
    """`call` takes the leaves of the arguments, and with a flag, runs in evaluation mode."""

    def __init__(
        self, replica: Replica, module: Any, call: Callable[[list[Any], bool], Tree], tolerance: float
    ) -> None:
        self._replica, self._module, self._call, self._tolerance = replica, module, call, tolerance

    def _noted(self) -> Rollback:
        return Rollback([self._module], self._replica.ignored(self._module))

    @contextmanager
    def _trying(self, training: bool | None, gradients: bool = False) -> Iterator[Callable[[], bool]]:
        before = self._noted()
        try:
            with (
                generators.preserved({**generators.in_use(), **self._replica.random_sources()}),
                self._replica.trying(self._module, training, gradients) as has_changed_more,
            ):
                yield has_changed_more
        finally:
            before.restore()

    def is_pure(self, leaves: list[Any], most_outputs: int | None) -> bool:
        """Whether it gives tensors with rows, gives the same again, and leaves nothing behind that a loss could read."""
        masked = _are_masked(leaves)
        with self._trying(None, gradients=True):
            expected = _copied(tree.leaves(self._call(_copied(leaves), False)))
        with self._trying(None) as has_changed_more:
            try:
                # The first call may fill a cache.
                found = self._call(_copied(leaves), False)
            except RuntimeError as error:
                if self._replica.is_fatal(error):
                    raise
                return False  # it takes gradients itself
            warm, given, position = self._noted(), _copied(leaves), _position()
            self._call(given, False)
            if warm.has_changed() or has_changed_more() or position != _position():
                return False
        # Keras's attention takes the masks off its inputs.
        if _are_masked(given) != masked:
            return False
        if most_outputs is not None and len(tree.leaves(expected)) > most_outputs:
            return False
        has_rows = all(pieces.form_of(leaf) or isinstance(leaf, pieces.PLAIN) for leaf in tree.leaves(expected))
        return has_rows and self._are_close(found, expected) and self._are_close(given, leaves)

    def rows(self, leaves: list[Any], is_cut: Sequence[bool], sizes: Sequence[int]) -> Rows:
        """Compares a few rows with two parts of them, for a call whose parts have the given `sizes`."""
        count = _rows_to_try(sizes)
        # A model that squeezes its outputs cannot take a single row.
        middle = 1 if 1 in sizes else count // 2
        halves = list(range(middle)), list(range(middle, count))

        def outputs(rows: list[int]) -> list[Any]:
            some = _some(leaves, is_cut, rows)
            with self._trying(False):
                return [leaf for leaf in tree.leaves(self._call(some, True)) if pieces.is_tensor(leaf)]

        try:
            first, second, both, again = map(outputs, (*halves, list(range(count)), halves[0]))
        except Exception as error:
            if isinstance(error, OutOfMemory) or self._replica.is_fatal(error):
                raise
            return Rows.UNKNOWN
        if not pieces.can_join([list(map(pieces.form_of, each)) for each in (first, second, both)]):
            return Rows.NOT_KEPT
        if self._are_close(both, [ops.concat(pair) for pair in zip(first, second, strict=True)]):
            return Rows.SEPARATE
        return Rows.COUPLED if self._are_close(first, again) else Rows.UNKNOWN

    def mixes_in_training(self, leaves: list[Any], is_cut: Sequence[bool], sizes: Sequence[int]) -> bool:
        def outputs(rows: list[int]) -> Tree:
            with self._trying(None):
                return self._call(_some(leaves, is_cut, rows), False)

        try:
            return depends_on_other_rows(outputs, _rows_to_try(sizes), self._tolerance)
        except Exception as error:
            if isinstance(error, OutOfMemory) or self._replica.is_fatal(error):
                raise
            return False

    def _are_close(self, found: Tree, expected: Tree) -> bool:
        return are_close(found, expected, self._tolerance)


def depends_on_other_rows(outputs_for: Callable[[list[int]], Tree], count: int, tolerance: float) -> bool:
    """Whether the first half of `count` rows gets other outputs beside itself than beside the second half.

    Both calls have one shape, so dropout draws the same masks.
    """
    kept = count // 2

    def first_half(rows: list[int]) -> list[Tensor]:
        leaves = tree.leaves(outputs_for(rows))
        return [leaf[:kept] for leaf in leaves if (pieces.form_of(leaf) or [0])[0] == count]

    expected = first_half(list(range(count)))
    if are_close(first_half([row % kept for row in range(count)]), expected, tolerance):
        return False
    return are_close(first_half(list(range(count))), expected, tolerance)


def are_close(found: Tree, expected: Tree, tolerance: float) -> bool:
    for pair in zip(tree.leaves(found), tree.leaves(expected), strict=True):
        if all(map(pieces.is_tensor, pair)):
            a, b = map(_on_host, pair)
            if a.shape != b.shape or relative_error(a, b) > tolerance:
                return False
    return True


def relative_error(found: np.ndarray, expected: np.ndarray) -> float:
    """It goes by the usual size of a value, as a masked logit may be huge."""
    found, expected = (np.nan_to_num(values, posinf=0, neginf=0) for values in (found, expected))
    if np.array_equal(found, expected):
        return 0.0
    sizes = np.maximum(abs(found), abs(expected))
    return float(np.sqrt(np.mean(np.square(abs(found - expected) / (sizes + np.median(sizes[sizes > 0]))))))


def _are_masked(leaves: list[Any]) -> list[bool]:
    return [mask_of(leaf) is not None for leaf in leaves]


def _position() -> bytes:
    """Of the generators of Python and NumPy."""
    return pickle.dumps((random.getstate(), np.random.get_state(legacy=False)))


def _on_host(x: Tensor) -> np.ndarray:
    return as_numpy(x if "complex" in str(x.dtype) else ops.astype(ops.stop_gradient(x), "float64"))


def _rows_to_try(sizes: Sequence[int]) -> int:
    """More than a part has may not fit in memory."""
    return min(MOST_ROWS, max(*sizes, 2))


def _some(leaves: list[Any], is_cut: Sequence[bool], rows: list[int]) -> list[Any]:
    return [_taken(leaf, rows) if cut else leaf for leaf, cut in zip(leaves, is_cut, strict=True)]


def _taken(x: Tensor, rows: list[int]) -> Tensor:
    """From all over `x`, as neighbours may be copies of one sample."""
    stride = max(x.shape[0] // MOST_ROWS, 1)
    taken = ops.concat([x[row * stride % x.shape[0] :][:1] for row in rows])
    if (mask := mask_of(x)) is not None:
        taken._keras_mask = _taken(mask, rows)
    return taken


def _copied(leaves: list[Any]) -> list[Any]:
    """A module may change its inputs in place."""
    return [
        with_mask_of(leaf, leaf.detach().clone()) if pieces.is_tensor(leaf) and hasattr(leaf, "clone") else leaf
        for leaf in leaves
    ]
