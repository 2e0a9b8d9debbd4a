"""Gives every replica the chief's non-trainable variables at the end of a step."""

from collections.abc import Callable

import tensorflow as tf

from polytrain.nn.twins import Built
from polytrain_tf import variables

_READS = {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"}


class SharedBuffers:
    """A variable that no graph writes to, such as a mask, is not sent."""

    def __init__(self, built: Built, all_reduce: Callable[[list[tf.Tensor]], list[tf.Tensor]]) -> None:
        # Training does not read batch norm's running statistics, and they are shared before they are used.
        unread = set(built.running_statistics())
        found = {name: built.tensors[name] for name in built.changing_buffers() if name not in unread}
        self._variables = {name: variable for name, variable in found.items() if _is_shared(variable)}
        self._all_reduce = all_reduce
        self._written: set[str] = set()

    def note_writes(self) -> None:
        """After a forward pass."""
        self._written |= {name for name, variable in self._variables.items() if _may_be_written(variable)}

    def share(self) -> None:
        """By a sum to which the others give zeros, as that is the one collective that every strategy has."""
        groups: dict[tf.DType, list[tf.Variable]] = {}
        for name, variable in self._variables.items():
            if name in self._written:
                groups.setdefault(_carrier(variable.dtype), []).append(variable)
        for dtype, group in groups.items():
            values = [_here(variable) for variable in group]
            flat = tf.concat([tf.reshape(tf.cast(value, dtype), [-1]) for value in values], 0)
            is_chief = tf.equal(tf.distribute.get_replica_context().replica_id_in_sync_group, 0)
            [chiefs] = self._all_reduce([tf.where(is_chief, flat, tf.zeros_like(flat))])
            parts = tf.split(chiefs, tf.stack([tf.size(value) for value in values]), num=len(values))
            for variable, value, part in zip(group, values, parts, strict=True):
                variables.assign_here(variable, tf.cast(tf.reshape(part, tf.shape(value)), value.dtype))


def _is_shared(variable: tf.Variable) -> bool:
    """One that is aggregated when it is read, as a metric's is, holds a replica's own part by design."""
    return variable.dtype != tf.string and variable.synchronization != tf.VariableSynchronization.ON_READ


def _here(variable: tf.Variable) -> tf.Tensor:
    value = tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)
    return tf.ensure_shape(value, variable.shape)


def _may_be_written(variable: tf.Variable) -> bool:
    if tf.executing_eagerly():
        return True
    handle = tf.compat.v1.get_default_graph().capture(variable.handle)
    return any(operation.type not in _READS for operation in handle.consumers())


def _carrier(dtype: tf.DType) -> tf.DType:
    """A type that the collectives take, and that holds each value."""
    if dtype.is_floating:
        return tf.float64 if dtype == tf.float64 else tf.float32
    return dtype if dtype.is_complex else tf.int64
