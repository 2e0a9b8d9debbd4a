"""Variables, read and written in torch's axis order."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf


def kernel_axes(rank: int) -> list[int]:
    """Takes torch's (out, in, *window) to TensorFlow's (*window, in, out)."""
    return [*range(2, rank), 1, 0]


def torch_axes(rank: int) -> list[int]:
    return [rank - 1, rank - 2, *range(rank - 2)]


def is_kernel(variable: Any) -> bool:
    return vars(variable).get("polytrain_kernel", False)


def create(value: Any, name: str, *, trainable: bool = False, kernel: bool = False) -> tf.Variable:
    """`value` is in TensorFlow's axis order."""
    variable = tf.Variable(value, name=re.sub(r"[^A-Za-z0-9_.]", "_", name).lstrip("_"), trainable=trainable)
    vars(variable)["polytrain_kernel"] = kernel
    return variable


def like(variable: Any, value: Any) -> tf.Variable:
    return create(value, "copy", kernel=is_kernel(variable))


def assign_here(variable: Any, value: tf.Tensor) -> Any:
    """Write this replica's copy alone. `assign` on a mirrored variable would synchronise all of them."""
    return tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)


def read(variables: Mapping[str, Any]) -> dict[str, np.ndarray]:
    arrays = {name: np.asarray(variable.numpy()) for name, variable in variables.items()}
    return {
        name: array.transpose(torch_axes(array.ndim)) if is_kernel(variables[name]) else array
        for name, array in arrays.items()
    }


def write(variables: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    for name, array in arrays.items():
        variable = variables[name]
        array = np.asarray(array, variable.dtype.as_numpy_dtype)
        variable.assign(
            np.array(array.transpose(kernel_axes(array.ndim)) if is_kernel(variable) else array, order="C")
        )


class Average:
    """A moving average of the first replica's floating-point variables."""

    def __init__(
        self, followed: Mapping[str, Any], device: str, dtype: np.dtype, flush: Callable[[], None]
    ) -> None:
        self._flush = flush
        followed = {name: variable for name, variable in followed.items() if variable.dtype.is_floating}
        with tf.device(device):
            self._average = {name: like(variable, variable.numpy()) for name, variable in followed.items()}

        def move(share: tf.Tensor) -> None:
            with tf.device(device):
                for name, average in self._average.items():
                    average.assign_add(share * (followed[name] - average))

        self._move, self._dtype = tf.function(move, autograph=False), dtype

    def update(self, decay: float) -> None:
        self._flush()
        self._move(tf.constant(1 - decay, self._dtype))

    def read(self) -> dict[str, np.ndarray]:
        return read(self._average)

    def write(self, arrays: Mapping[str, np.ndarray]) -> None:
        write(self._average, arrays)
