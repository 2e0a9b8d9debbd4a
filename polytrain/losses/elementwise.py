"""Losses that compare each output with the target at the same place."""

from polytrain import ops
from polytrain.data.loading.sample_weights import weighed
from polytrain.errors import PolytrainError
from polytrain.losses.base import Loss, Weights
from polytrain.nn import sizes
from polytrain.ops import Tensor


class _Elementwise(Loss):
    def _errors(self, outputs: Tensor, targets: Tensor) -> Tensor:
        raise NotImplementedError

    def sums(self, outputs: Tensor, targets: Tensor, sample_weight: Tensor = None) -> dict[str, Tensor]:
        if tuple(outputs.shape) != tuple(targets.shape):
            raise PolytrainError(
                f"{type(self).__name__} got outputs of shape {tuple(outputs.shape)} and targets of shape "
                f"{tuple(targets.shape)}. Reshape the targets to match, as broadcasting would hide a mistake."
            )
        errors = self._errors(outputs, ops.astype(targets, outputs.dtype))
        return {"": ops.sum(weighed(errors, sample_weight, type(self).__name__))}

    def weights(self, targets: Tensor) -> Weights:
        return sizes.count(targets)


class MSE(_Elementwise):
    """The mean of `(output - target) ** 2` over all elements. Outputs and targets must have the same shape."""

    def _errors(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return ops.square(outputs - targets)


class L1(_Elementwise):
    """The mean of `|output - target|` over all elements. Outputs and targets must have the same shape."""

    def _errors(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return ops.abs(outputs - targets)


class BinaryCrossEntropy(_Elementwise):
    """The binary cross-entropy of logits: the mean of `softplus(logit) - target × logit` over all elements.

    The model must not end in a sigmoid. The targets lie between 0 and 1, and have the shape of the outputs.
    """

    @property
    def single_score_is_logit(self) -> bool | None:
        return True if type(self) is BinaryCrossEntropy else None

    def _errors(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return ops.softplus(outputs) - targets * outputs
