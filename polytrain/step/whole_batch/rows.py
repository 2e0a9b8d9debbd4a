"""Tells from a few calls whether the outputs for one row depend on the other rows."""

from collections.abc import Callable, Sequence
from enum import Enum

import numpy as np

from polytrain import ops
from polytrain.data.loading.device_tensors import as_numpy
from polytrain.ops import Tensor
from polytrain.step.options import Precision
from polytrain.step.whole_batch import pieces
from polytrain.utils import tree
from polytrain.utils.tree import Tree

MOST_ROWS = 4


class Dependence(Enum):
    SEPARATE = "each row's outputs depend on that row alone"
    COUPLED = "they depend on the other rows"
    UNKNOWN = "the module draws random numbers in evaluation, or cannot take some rows without the others"
    NOT_KEPT = "the outputs do not have one row for each"


def whole_and_parts(count: int, middle: int) -> list[list[int]]:
    """The rows of the four calls that `dependence` compares: all of them twice, and their two parts."""
    rows = list(range(count))
    return [rows, rows, rows[:middle], rows[middle:]]


def dependence(outputs: Sequence[list[Tensor]], precision: Precision) -> Dependence:
    whole, again, first, second = outputs
    if not pieces.can_join([list(map(pieces.form_of, leaves)) for leaves in (first, second, whole)]):
        return Dependence.NOT_KEPT
    joined = [np.concatenate([_on_host(a), _on_host(b)]) for a, b in zip(first, second, strict=True)]
    if are_close(whole, joined, precision):
        return Dependence.SEPARATE
    return Dependence.COUPLED if are_close(whole, again, precision) else Dependence.UNKNOWN


def depends_on_other_rows(outputs_for: Callable[[list[int]], Tree], count: int, precision: Precision) -> bool:
    """Whether the first half of `count` rows gets other outputs beside itself than beside the second half.

    Both calls have one shape, so this serves in training, where dropout then draws the same masks.
    """
    kept, rows = count // 2, list(range(count))

    def first_half(rows: list[int]) -> list[Tensor]:
        leaves = tree.leaves(outputs_for(rows))
        return [leaf[:kept] for leaf in leaves if (pieces.form_of(leaf) or [0])[0] == count]

    expected = first_half(rows)
    if are_close(first_half([row % kept for row in rows]), expected, precision):
        return False
    return are_close(first_half(rows), expected, precision)


def are_close(found: Tree, expected: Tree, precision: Precision) -> bool:
    # Kernels round otherwise for another number of rows, and a GPU's float32 convolutions keep 10 bits.
    tolerance = {"fp64": 1e-8, "fp32": 5e-3}.get(precision.name, 3e-2)
    for pair in zip(tree.leaves(found), tree.leaves(expected), strict=True):
        if all(map(pieces.is_tensor, pair)):
            a, b = map(_on_host, pair)
            if a.shape != b.shape or _relative_error(a, b) > tolerance:
                return False
    return True


def _relative_error(found: np.ndarray, expected: np.ndarray) -> float:
    """It goes by the usual size of a value, as a masked logit may be huge."""
    found, expected = (np.nan_to_num(values, posinf=0, neginf=0) for values in (found, expected))
    if np.array_equal(found, expected):
        return 0.0
    sizes = np.maximum(abs(found), abs(expected))
    return float(np.sqrt(np.mean(np.square(abs(found - expected) / (sizes + np.median(sizes[sizes > 0]))))))


def _on_host(x: Tensor) -> np.ndarray:
    """In float64, as flags cannot be subtracted, bytes wrap round and halves overflow."""
    if "complex" in str(x.dtype):
        return as_numpy(x)
    if isinstance(x, np.ndarray):
        return x.astype(np.float64)
    return as_numpy(ops.astype(ops.stop_gradient(x), "float64"))
