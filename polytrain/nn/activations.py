"""Layers that are written in `polytrain.ops`, and so need nothing from an adapter."""

import math

from polytrain import ops
from polytrain.nn.module import Module
from polytrain.ops import Tensor


class Identity(Module):
    """Returns its input unchanged."""

    def forward(self, x: Tensor) -> Tensor:
        return x


class ReLU(Module):
    """Computes `max(x, 0)` for each element."""

    def forward(self, x: Tensor) -> Tensor:
        return ops.relu(x)


class LeakyReLU(Module):
    """Computes `x` where it is positive, and `negative_slope × x` elsewhere.

    Args:
        negative_slope: The factor on negative inputs.
    """

    def __init__(self, negative_slope: float = 0.01) -> None:
        self.negative_slope = negative_slope

    def forward(self, x: Tensor) -> Tensor:
        return ops.where(x > 0, x, x * self.negative_slope)


class GELU(Module):
    """Computes `x × Φ(x)` for each element, where Φ is the standard normal distribution function."""

    def forward(self, x: Tensor) -> Tensor:
        return ops.gelu(x)


class SiLU(Module):
    """Computes `x × sigmoid(x)` for each element. It is also known as swish."""

    def forward(self, x: Tensor) -> Tensor:
        return ops.silu(x)


class Sigmoid(Module):
    """Computes `1 / (1 + exp(-x))` for each element."""

    def forward(self, x: Tensor) -> Tensor:
        return ops.sigmoid(x)


class Tanh(Module):
    """Computes the hyperbolic tangent of each element."""

    def forward(self, x: Tensor) -> Tensor:
        return ops.tanh(x)


class Flatten(Module):
    """Flattens each sample into one row.

    The channels are moved to the front first. That is the order in which torch flattens, so the weights of a
    pretrained linear layer fit.
    """

    def forward(self, x: Tensor) -> Tensor:
        width = math.prod(x.shape[1:])
        return ops.reshape(ops.moveaxis(x, -1, 1), (-1, width))
