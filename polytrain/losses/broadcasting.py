"""Keeps outputs and targets from being broadcast against each other, which trains on pairs that do not belong together."""

from collections.abc import Sequence

from polytrain.errors import PolytrainError
from polytrain.nn import sizes
from polytrain.ops import Tensor
from polytrain.utils.labels import check_same_shape
from polytrain.utils.tree import Tree

Shape = Sequence[int | None]


def aligned(outputs: Tree, targets: Tree, loss: str) -> Tensor:
    """The targets in the shape of the outputs, for a loss that compares them element by element."""
    check_same_shape(outputs, targets, loss)
    shape = tuple(outputs.shape)
    return targets if shape == tuple(targets.shape) else sizes.with_unit_axes(targets, shape)


def refuse_crossed_rows(outputs: Shape, targets: Shape, result: Shape, rows: int) -> None:
    """For one operation of a loss, on a value from the outputs and one from the targets.

    A loss that means to compare all pairs of rows writes both axes out, so its operands have one rank.
    """
    short, long = sorted((tuple(outputs), tuple(targets)), key=len)
    at = len(long) - len(short)
    if not (rows > 1 and at and short[:1] == long[:1] == (rows,)):
        return
    if long[at] == 1 and len(result) == len(long) and result[0] == result[at] == rows:
        raise PolytrainError(
            f"The loss broadcasts outputs of shape {tuple(outputs)} against targets of shape {tuple(targets)}, which "
            "compares each row with every other. Give both the same shape, as with outputs.squeeze(1). To compare all "
            "pairs on purpose, write both axes out: a[:, None] - b[None]."
        )
