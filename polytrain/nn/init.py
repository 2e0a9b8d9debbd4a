"""Initial values. An initialiser is any function of a NumPy generator and a shape, in torch's axis order."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

Shape = tuple[int, ...]
Initialiser = Callable[[np.random.Generator, Shape], np.ndarray]


@dataclass(frozen=True, eq=False)
class Constant:
    value: Any

    def __call__(self, rng: np.random.Generator, shape: Shape) -> np.ndarray:
        return np.full(shape, self.value)


@dataclass(frozen=True)
class Uniform:
    """Between -`bound` and `bound`."""

    bound: float

    def __call__(self, rng: np.random.Generator, shape: Shape) -> np.ndarray:
        return rng.uniform(-self.bound, self.bound, shape)


@dataclass(frozen=True)
class Normal:
    std: float = 1.0

    def __call__(self, rng: np.random.Generator, shape: Shape) -> np.ndarray:
        return rng.normal(0.0, self.std, shape)


@dataclass(frozen=True)
class KaimingNormal:
    """For a convolution before a ReLU: a standard deviation of sqrt(2 / fan_out)."""

    def __call__(self, rng: np.random.Generator, shape: Shape) -> np.ndarray:
        return rng.normal(0.0, math.sqrt(2 / (shape[0] * math.prod(shape[2:]))), shape)
