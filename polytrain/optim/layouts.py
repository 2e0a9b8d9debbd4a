"""Shows a rule each weight in the form that the same layer has in torch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from polytrain import ops
from polytrain.ops import Tensor


class WeightLayout(NamedTuple):
    """A weight comes to torch's form when its `axes` are put in this order, and then joined to `shape`."""

    axes: tuple[int, ...]
    shape: tuple[int, ...]

    def to_torch(self, stored: Tensor) -> Tensor:
        return ops.reshape(ops.permute_dims(stored, self.axes), self.shape)

    def from_torch(self, value: Tensor, stored_shape: Sequence[int]) -> Tensor:
        split = ops.reshape(value, [stored_shape[axis] for axis in self.axes])
        return ops.permute_dims(split, np.argsort(self.axes).tolist())


def kernel_layout(shape: Sequence[int]) -> WeightLayout:
    """Takes (*window, in, out) to (out, in, *window). A dense layer has no window."""
    axes = (len(shape) - 1, len(shape) - 2, *range(len(shape) - 2))
    return WeightLayout(axes, tuple(shape[axis] for axis in axes))
