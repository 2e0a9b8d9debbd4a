"""Variables, read and written in torch's axis order."""

import re
from collections.abc import Callable, Mapping

import numpy as np
import tensorflow as tf

_PIECE_BYTES = 2**21


def kernel_axes(rank: int) -> list[int]:
    """Takes torch's (out, in, *window) to TensorFlow's (*window, in, out)."""
    return [*range(2, rank), 1, 0]


def torch_axes(rank: int) -> list[int]:
    return [rank - 1, rank - 2, *range(rank - 2)]


def is_kernel(variable: tf.Variable) -> bool:
    return vars(variable).get("polytrain_kernel", False)


def create(value: np.ndarray, name: str, *, trainable: bool = False, kernel: bool = False) -> tf.Variable:
    """`value` is in TensorFlow's axis order."""
    variable = tf.Variable(value, name=re.sub(r"[^A-Za-z0-9_.]", "_", name).lstrip("_"), trainable=trainable)
    vars(variable)["polytrain_kernel"] = kernel
    return variable


def placed(variable: tf.Variable, device: str | None) -> tf.Variable:
    """The variable on `device`, or without one in the strategy whose scope is open. It is copied if it is elsewhere."""
    if isinstance(variable, tf.distribute.DistributedValues):
        is_there = device is None and variable.distribute_strategy is tf.distribute.get_strategy()
    else:
        is_there = device is not None and variable.device.endswith(device)
    if is_there:
        return variable
    return tf.Variable(
        variable.numpy(),
        variable.trainable,
        name=variable.name.partition(":")[0],
        constraint=variable.constraint,
        aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA,
    )


def assign_here(variable: tf.Variable, value: tf.Tensor) -> tf.Operation:
    """Write this replica's copy alone. `assign` on a mirrored variable would synchronise all of them."""
    return tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)


def read(variables: Mapping[str, tf.Variable]) -> dict[str, np.ndarray]:
    arrays = {name: np.asarray(variable.numpy()) for name, variable in variables.items()}
    return {
        name: array.transpose(torch_axes(array.ndim)) if is_kernel(variables[name]) else array
        for name, array in arrays.items()
    }


def write(variables: Mapping[str, tf.Variable], arrays: Mapping[str, np.ndarray]) -> None:
    for name, array in arrays.items():
        variable = variables[name]
        array = np.asarray(array)
        array = array.transpose(kernel_axes(array.ndim)) if is_kernel(variable) else array
        is_large = array.nbytes > _PIECE_BYTES and variable.shape == array.shape
        if is_large and variable.dtype.is_floating and "TPU" not in variable.device:
            _write_in_pieces(variable, array)
        else:
            variable.assign(np.array(array, variable.dtype.as_numpy_dtype, order="C"))


def _write_in_pieces(variable: tf.Variable, array: np.ndarray) -> None:
    """In place. One `assign` would hold two copies of the array beside the old value."""
    axis = int(np.argmax(array.shape))
    step = max(1, array.shape[axis] * _PIECE_BYTES // array.nbytes)
    for copy in getattr(variable, "values", [variable]):
        with tf.device(copy.device):
            for start in range(0, array.shape[axis], step):
                piece = array[(slice(None),) * axis + (slice(start, start + step),)]
                begin = [0] * axis + [start]
                tf.raw_ops.ResourceStridedSliceAssign(
                    ref=copy.handle,
                    begin=begin,
                    end=np.add(begin, piece.shape[: axis + 1], dtype=np.int32),
                    strides=[1] * len(begin),
                    value=tf.constant(np.ascontiguousarray(piece, variable.dtype.as_numpy_dtype)),
                )
            # Once a slice is assigned, a variable copies itself at every read.
            tf.raw_ops.DisableCopyOnRead(resource=copy.handle)


class DeviceAverage:
    """A moving average of the first replica's floating-point variables. `followed` may change between two fits."""

    def __init__(
        self, followed: Mapping[str, tf.Variable], device: str, dtype: np.dtype, flush: Callable[[], None]
    ) -> None:
        self._followed, self._device, self._dtype, self._flush = followed, device, dtype, flush
        self._average: dict[str, tf.Variable] = {}
        self._identities: list[int] | None = None
        self._follow()

    def _follow(self) -> None:
        """A table that holds infinities, such as a causal mask, has no average."""
        if (identities := list(map(id, self._followed.values()))) == self._identities:
            return
        before, self._average, self._identities = self._average, {}, identities
        for name, variable in self._followed.items():
            if name in before and before[name].shape == variable.shape:
                self._average[name] = before[name]
            elif variable.dtype.is_floating and np.isfinite(value := variable.numpy()).all():
                with tf.device(self._device):
                    self._average[name] = create(value, "copy", kernel=is_kernel(variable))
        self._move = tf.function(self._moved, autograph=False)

    def _moved(self, share: tf.Tensor) -> None:
        with tf.device(self._device):
            for name, average in self._average.items():
                average.assign_add(tf.cast(share, average.dtype) * (self._followed[name] - average))

    def update(self, decay: float) -> None:
        self._flush()
        self._move(tf.constant(1 - decay, self._dtype))

    def read(self) -> dict[str, np.ndarray]:
        return read(self._average)

    def write(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._follow()
        write(self._average, {name: array for name, array in arrays.items() if name in self._average})
