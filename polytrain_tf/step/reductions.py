"""Reports TensorFlow's operations on scalars to `polytrain.losses.reductions`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import tensorflow as tf
from tensorflow.python.framework import op_callbacks

from polytrain.losses.reductions import Operation, Reduction, Reductions
from polytrain.nn import sizes

_OPERATIONS: dict[str, Operation] = {
    **dict.fromkeys(("Add", "AddV2", "AddN", "Sub"), "add"),
    **dict.fromkeys(("Mul", "Neg", "Cast", "Identity", "StopGradient", "Sum", "Mean"), "multiply"),
    **dict.fromkeys(("RealDiv", "DivNoNan"), "divide"),
}


@contextmanager
def reporting(reductions: Reductions) -> Iterator[None]:
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    op_callbacks.add_op_callback(callback := partial(_report, reductions, graph))
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


def _report(
    reductions: Reductions,
    traced: tf.Graph | None,
    kind: str,
    inputs: Sequence[tf.Tensor],
    attributes: object,
    outputs: Sequence[tf.Tensor],
    op_name: str | None = None,
    graph: tf.Graph | None = None,
) -> None:
    kind = tf.compat.as_str(kind)
    reductions.is_separable &= kind != "Where"
    # What is computed in a branch or a loop cannot be read outside it.
    if graph is not traced or len(outputs) != 1 or not inputs or outputs[0].shape.rank != 0:
        return
    source, result = inputs[0], outputs[0]
    if not tf.is_tensor(source) or source.shape.rank == 0:
        reductions.derive(_OPERATIONS.get(kind, "other"), inputs, result)
    elif kind == "Mean" and source.shape.rank:
        reductions.note(result, Reduction(sizes.count(source)))
    elif kind == "Sum":
        reductions.note(result, Reduction(total=result))
    elif result.dtype.is_floating:
        reductions.is_separable = False
        reductions.note(result, Reduction())
