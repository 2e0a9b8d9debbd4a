"""Writes a SavedModel."""

import json
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from polytrain.export.pipeline import Pipeline
from polytrain.export.writing import FACTS_FILE
from polytrain.nn.twins import Built
from polytrain.utils import tree
from polytrain.utils.tree import Tree
from polytrain_tf.exporting import pipeline as pipelines
from polytrain_tf.native.base import TensorFlowModel


def write(
    model: Built, example: Tree, path: Path, facts: Mapping[str, Any], pipeline: Pipeline | None = None
) -> None:
    """The loaded object is called as the model is. Its `serving_default` takes and gives flat names."""

    def call(inputs: Tree) -> Tree:
        # A file that is written beside a GPU must run without one.
        with model.choosing_kernels(has_cudnn=False) if isinstance(model, TensorFlowModel) else nullcontext():
            return model.network(inputs) if pipeline is None else pipelines.run(pipeline, model.network, inputs)

    def serve(*inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        outputs = call(tree.with_leaves(example, inputs))
        return dict(zip(tree.names(outputs, "output"), tree.leaves(outputs), strict=True))

    named = zip(tree.names(example, "input"), tree.leaves(example), strict=True)
    specs = [tf.TensorSpec([None, *array.shape[1:]], array.dtype, name) for name, array in named]
    if pipeline is not None:
        specs = [tf.TensorSpec([None, None, pipeline.bands], pipeline.dtype, "image")]
    saved = tf.Module()
    serving = tf.function(serve, specs, autograph=False).get_concrete_function()
    saved.__call__ = tf.function(call, [tree.with_leaves(example, specs)], autograph=False)
    # By what the graph reads, which takes in constants and the seeds of Keras's layers too.
    saved.weights = list(
        {id(variable): variable for variable in (*model.tensors.values(), *serving.variables)}.values()
    )
    tf.saved_model.save(saved, str(path), serving)
    (path / FACTS_FILE).parent.mkdir()
    (path / FACTS_FILE).write_text(json.dumps(facts, indent=1))


def opened(path: Path) -> Callable[[Mapping[str, np.ndarray]], dict[str, np.ndarray]]:
    saved = tf.saved_model.load(str(path))

    def run(inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        outputs = saved.signatures["serving_default"](
            **{name: tf.constant(array) for name, array in inputs.items()}
        )
        return {name: output.numpy() for name, output in outputs.items()}

    return run
