"""Batch norm in plain `ops`, for where the frameworks' fused kernels do not serve."""

from collections.abc import Callable
from typing import Any

from polytrain import ops
from polytrain.errors import PolytrainError
from polytrain.nn import sizes
from polytrain.ops import Tensor


def values_per_channel(x: Tensor) -> Any:
    return sizes.factor(sizes.count(x, range(len(x.shape) - 1)), x)


def require_several_values(x: Tensor) -> None:
    if all(size == 1 for size in x.shape[:-1]):
        raise PolytrainError(
            f"Batch norm got one value for each channel (shape {tuple(x.shape)}), which has no variance. Pass "
            "drop_last=True, or give each micro-batch of each replica two rows or more."
        )


def moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance of each channel."""
    axes = tuple(range(len(x.shape) - 1))
    mean = ops.mean(x, axes)
    return mean, ops.mean(ops.square(x - mean), axes)


def pooled_moments(
    x: Tensor, valid: bool, all_reduce: Callable[[Tensor], Tensor], wide_type: Any = "float64"
) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the biased variance and the unbiased one over all replicas, by one differentiable sum.

    Squares are added up in `wide_type`, as subtracting the squared mean cancels most of float32's digits.
    """
    mean, variance = (ops.astype(moment, wide_type) for moment in moments(x))
    sums = ops.stack([ops.ones_like(mean), mean, variance + ops.square(mean)]) * sizes.factor(
        values_per_channel(x) * float(valid), mean
    )
    totals = all_reduce(sums)
    size = ops.stop_gradient(totals[0])
    mean = totals[1] / size
    variance = ops.clip(totals[2] / size - ops.square(mean), min=0.0)
    unbiased = variance * size / ops.clip(size - 1, min=1.0)
    return ops.astype(mean, x.dtype), ops.astype(variance, x.dtype), ops.astype(unbiased, x.dtype)


def normalise(x: Tensor, mean: Tensor, variance: Tensor, layer: Any) -> Tensor:
    scale = 1 / ops.sqrt(variance + layer.eps)
    return (x - mean) * scale if layer.weight is None else (x - mean) * (scale * layer.weight) + layer.bias
