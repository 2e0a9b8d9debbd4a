"""Layers that are written in `polytrain.ops`, and so need nothing from an adapter."""

import math

from polytrain import ops
from polytrain.nn.module import Module
from polytrain.ops import Tensor


class Identity(Module):
    def forward(self, x: Tensor) -> Tensor:
        return x


class ReLU(Module):
    def forward(self, x: Tensor) -> Tensor:
        return ops.relu(x)


class LeakyReLU(Module):
    def __init__(self, negative_slope: float = 0.01) -> None:
        self.negative_slope = negative_slope

    def forward(self, x: Tensor) -> Tensor:
        return ops.where(x > 0, x, x * self.negative_slope)


class GELU(Module):
    def forward(self, x: Tensor) -> Tensor:
        return ops.gelu(x)


class SiLU(Module):
    def forward(self, x: Tensor) -> Tensor:
        return ops.silu(x)


class Sigmoid(Module):
    def forward(self, x: Tensor) -> Tensor:
        return ops.sigmoid(x)


class Tanh(Module):
    def forward(self, x: Tensor) -> Tensor:
        return ops.tanh(x)


class Flatten(Module):
    """One row a sample, with channels first as torch orders them, so that pretrained linear layers fit."""

    def forward(self, x: Tensor) -> Tensor:
        width = math.prod(x.shape[1:])
        return ops.reshape(ops.moveaxis(x, -1, 1), (-1, width))
