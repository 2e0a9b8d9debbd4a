"""Initialisers, which draw the first values of weights.

An initialiser is any function that takes a NumPy generator and a shape in torch's axis order, and returns an
array of that shape. Give one to `nn.Parameter`, or assign it to a layer's `weight.init`.

Examples:
    >>> layer = nn.Linear(4, 2)
    >>> layer.weight.init = nn.init.Normal(0.02)
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

WeightShape = tuple[int, ...]
Initialiser = Callable[[np.random.Generator, WeightShape], np.ndarray]


@dataclass(frozen=True, eq=False)
class Constant:
    """Fills a weight with a given value.

    Args:
        value: A number, or an array that broadcasts to the weight's shape.
    """

    value: Any

    def __call__(self, rng: np.random.Generator, shape: WeightShape) -> np.ndarray:
        return np.full(shape, self.value)


@dataclass(frozen=True)
class Uniform:
    """Draws values from a uniform distribution around zero.

    Args:
        bound: The values lie between `-bound` and `bound`.
    """

    bound: float

    def __call__(self, rng: np.random.Generator, shape: WeightShape) -> np.ndarray:
        return rng.uniform(-self.bound, self.bound, shape)


@dataclass(frozen=True)
class Normal:
    """Draws values from a normal distribution around zero.

    Args:
        std: The standard deviation.
    """

    std: float = 1.0

    def __call__(self, rng: np.random.Generator, shape: WeightShape) -> np.ndarray:
        return rng.normal(0.0, self.std, shape)


@dataclass(frozen=True)
class KaimingNormal:
    """Draws values from a normal distribution with a standard deviation of `sqrt(2 / fan_out)`.

    `fan_out` is the number of output channels times the number of cells in the kernel. This suits a convolution
    that a ReLU follows.
    """

    def __call__(self, rng: np.random.Generator, shape: WeightShape) -> np.ndarray:
        return rng.normal(0.0, math.sqrt(2 / (shape[0] * math.prod(shape[2:]))), shape)
