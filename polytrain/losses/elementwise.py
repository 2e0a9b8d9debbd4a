"""Losses that compare each output with the target at the same place."""

import math

from polytrain import ops
from polytrain.errors import PolytrainError
from polytrain.losses.base import Loss
from polytrain.ops import Tensor


class _Elementwise(Loss):
    def _each(self, outputs: Tensor, targets: Tensor) -> Tensor:
        raise NotImplementedError

    def sums(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        if tuple(outputs.shape) != tuple(targets.shape):
            raise PolytrainError(
                f"{type(self).__name__} got outputs of shape {tuple(outputs.shape)} and targets of shape "
                f"{tuple(targets.shape)}. Reshape the targets to match, as broadcasting would hide a mistake."
            )
        return {"": ops.sum(self._each(outputs, ops.astype(targets, outputs.dtype)))}

    def weights(self, targets: Tensor) -> int:
        return math.prod(targets.shape)


class MSE(_Elementwise):
    """The mean of (output - target) ** 2."""

    def _each(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return ops.square(outputs - targets)


class L1(_Elementwise):
    """The mean of |output - target|."""

    def _each(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return ops.abs(outputs - targets)


class BinaryCrossEntropy(_Elementwise):
    """The mean of softplus(logit) - target × logit, for targets between 0 and 1."""

    def _each(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return ops.softplus(outputs) - targets * outputs
