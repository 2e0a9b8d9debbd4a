"""Weighs micro-batches and replicas, so that their gradients add up to that of one big batch."""

from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from operator import mul

from polytrain import ops
from polytrain.errors import PolytrainError
from polytrain.losses.base import RowCount, Weights, divided, weight_of
from polytrain.ops import Tensor
from polytrain.utils import tree

NO_GRADIENT = "The loss depends on no parameter that is trained. Check the frozen groups and ops.stop_gradient."

SumOverReplicas = Callable[[list[Weights]], Sequence[Weights]]


def total(
    weights: Sequence[Weights], valid: Sequence[bool], rows: int | None, all_reduce: SumOverReplicas | None
) -> Weights:
    """The total over the micro-batches that are not padding, and then over the replicas."""
    if rows is not None and isinstance(weights[0], RowCount):
        return rows
    first, *others = list(compress(weights, valid)) or [tree.map_leaves(lambda weight: weight * 0, weights[0])]
    local = tree.map_leaves(lambda start, *rest: sum(rest, start), first, *others) if others else first
    return local if all_reduce is None else tree.with_leaves(local, all_reduce(tree.leaves(local)))


def normalise(
    sums: Mapping[str, Tensor], totals: Weights, valid: bool = True, times: Callable[..., Tensor] = mul
) -> dict[str, Tensor]:
    """Each sum over its total weight, on the device. A total of zero gives zero, and so does padding."""
    if not isinstance(sums, dict):
        raise PolytrainError("A Loss's sums must return a dict of terms, such as {'error': ops.sum(error)}.")
    terms = {}
    for term, value in sums.items():
        if len(getattr(value, "shape", "?")):
            raise PolytrainError(
                f"The loss{f' term {term!r}' if term else ''} is {tree.describe(value)}, not a scalar tensor. "
                "Reduce it with ops.mean in a function, or with ops.sum in a Loss."
            )
        total = weight_of(term, totals)
        if not valid:
            terms[term] = value * 0.0
        elif isinstance(total, (int, float)):
            terms[term] = times(value, divided(1.0, total))
        else:
            total = ops.astype(total, value.dtype)
            # Zero gives infinity here, and the negative total of an undivided term gives one.
            terms[term] = value / ops.where(total > 0, total, ops.abs(1 / ops.clip(total, min=-1.0)))
    return terms
