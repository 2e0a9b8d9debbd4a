"""Writes a model for LiteRT, in its built-in operators alone."""

import json
import re
from collections.abc import Callable, Mapping
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.lite.python import schema_py_generated as schema
from tensorflow.lite.tools import flatbuffer_utils

from polytrain.errors import PolytrainError, listing
from polytrain.export.files import FACTS_KEY
from polytrain.nn.twins import Built
from polytrain.utils.tree import Tree
from polytrain_tf import precision, quiet
from polytrain_tf.exporting import saved_model


def write(model: Built, example: Tree, path: Path, facts: Mapping[str, Any]) -> None:
    if any(variable.dtype == tf.float64 for variable in model.tensors.values()):
        raise PolytrainError(
            'LiteRT has no float64. Load the weights into a Trainer with precision="fp32", and export that.'
        )
    with TemporaryDirectory() as folder, quiet.muted():
        with precision.for_litert():
            saved_model.write(model, example, Path(folder), facts)
        try:
            content = tf.lite.TFLiteConverter.from_saved_model(folder, ["serving_default"]).convert()
        except Exception as error:
            lacking = sorted(set(re.findall(r"'(tf\.\w+)' op", str(error))))
            cause = f"it has no {listing(lacking)}" if lacking else " ".join(str(error).split())[:300]
            raise PolytrainError(f"LiteRT cannot hold this model: {cause}. Export a savedmodel.") from error
    flat = flatbuffer_utils.convert_bytearray_to_object(content)
    flat.buffers.append(schema.BufferT())
    flat.buffers[-1].data = np.frombuffer(json.dumps(facts).encode(), np.uint8)
    flat.metadata = [*(flat.metadata or ()), entry := schema.MetadataT()]
    entry.name, entry.buffer = FACTS_KEY, len(flat.buffers) - 1
    path.write_bytes(flatbuffer_utils.convert_object_to_bytearray(flat))


def opened(path: Path) -> Callable[[Mapping[str, np.ndarray]], dict[str, np.ndarray]]:
    # TensorFlow's own interpreter is deprecated, and serves where its successor is not installed.
    runtime = import_module("ai_edge_litert.interpreter") if find_spec("ai_edge_litert") else tf.lite
    with quiet.muted():
        runner = runtime.Interpreter(model_content=path.read_bytes()).get_signature_runner()

    def run(inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        with quiet.muted():
            return runner(**inputs)

    return run
