"""Puts a pipeline round a network in TensorFlow."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from polytrain.export.pipeline import GraphValue, Pipeline
from polytrain.utils import tree
from polytrain.utils.tree import Tree

_OPERATIONS: dict[str, Callable[..., tf.Tensor]] = {
    "ceil": tf.math.ceil,
    "power": tf.pow,
    "softmax": tf.nn.softmax,
    "take": tf.gather,
    "shape": lambda x: tf.shape(x, tf.int64),
    "cast": lambda x, to: tf.cast(x, to),
    "transpose": lambda x, axes: tf.transpose(x, axes),
    "batch": lambda x: x[None],
    "concat": lambda *parts: tf.concat(parts, 0),
    "arange": tf.range,
    "where": lambda x, condition, other: tf.where(condition, x, other),
    "argmax": lambda x: tf.argmax(x, -1),
    "pad": lambda x, bottom, right: tf.pad(
        x, [[0, tf.cast(bottom, tf.int32)], [0, tf.cast(right, tf.int32)], [0, 0]]
    ),
    "crop": lambda x, height, width: x[:height, :width],
    "nms": lambda boxes, scores, iou, limit: tf.cast(
        tf.image.non_max_suppression(boxes, scores, limit, iou, 0.0), tf.int64
    ),
}


class _Graph:
    def constant(self, array: np.ndarray) -> tf.Tensor:
        return tf.constant(array)

    def apply(self, operation: str, *inputs: tf.Tensor, **options: Any) -> tf.Tensor:
        return (_OPERATIONS.get(operation) or getattr(tf, operation))(*inputs, **options)


def run(pipeline: Pipeline, network: Callable[[tf.Tensor], Tree], given: tf.Tensor) -> dict[str, tf.Tensor]:
    image = GraphValue(graph := _Graph(), given, pipeline.dtype)
    outputs = network(pipeline.before(image).raw)
    named = zip(tree.names(outputs, "output"), tree.leaves(outputs), strict=True)
    results = pipeline.after(
        {name: GraphValue(graph, output, output.dtype.name) for name, output in named}, image
    )
    return {name: result.raw for name, result in results.items()}
