"""Writes a SavedModel."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from polytrain import tree
from polytrain.exporting import FACTS_FILE
from polytrain.nn.twins import Built
from polytrain.tree import Tree


def write(model: Built, example: Tree, path: Path, facts: Mapping[str, Any]) -> None:
    """The loaded object is called as the model is. Its `serving_default` takes and gives flat names."""

    def call(inputs: Tree) -> Tree:
        return model.network(inputs)

    def serve(*inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        outputs = call(tree.with_leaves(example, inputs))
        return dict(zip(tree.names(outputs, "output"), tree.leaves(outputs), strict=True))

    named = zip(tree.names(example, "input"), tree.leaves(example), strict=True)
    specs = [tf.TensorSpec([None, *array.shape[1:]], array.dtype, name) for name, array in named]
    saved = tf.Module()
    serving = tf.function(serve, specs, autograph=False).get_concrete_function()
    saved.__call__ = tf.function(call, [tree.with_leaves(example, specs)], autograph=False)
    # By what the graph reads, which takes in constants and the seeds of Keras's layers too.
    saved.weights = list({id(own): own for own in (*model.tensors.values(), *serving.variables)}.values())
    tf.saved_model.save(saved, str(path), serving)
    (path / FACTS_FILE).parent.mkdir()
    (path / FACTS_FILE).write_text(json.dumps(facts, indent=1))
