"""polytrain's TensorFlow adapter. It follows `polytrain.protocols.Backend`, and imports TensorFlow only when used."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from polytrain_tf.quiet import import_tensorflow

if TYPE_CHECKING:
    from collections.abc import Mapping
    from pathlib import Path

    from polytrain.backends import Finding
    from polytrain.native.models import NativeModel
    from polytrain.step.strategy import Strategy

FRAMEWORK = "tensorflow"
END_TO_END = ("savedmodel",)
EXPORTS = ("savedmodel", "tflite")


def tensor_functions() -> Any:
    return import_module("polytrain_tf.ops")


def loading_functions() -> Any:
    return import_module("polytrain_tf.loading")


def strategy(name: str) -> Strategy:
    import_tensorflow()
    from polytrain_tf.strategies import by_name

    return by_name(name)


def adopt(model: Any) -> NativeModel | None:
    return import_module("polytrain_tf.native").adopt(model)


def interpreter() -> Any:
    import_tensorflow()
    return import_module("polytrain_tf.translation.interpreter")


def export(format: str, model: Any, example: Any, path: Path, facts: Mapping[str, Any], *pipeline: Any) -> None:
    _writer(format).write(model, example, path, facts, *pipeline)


def open_export(format: str, path: Path) -> Any:
    return _writer(format).opened(path)


def _writer(format: str) -> Any:
    return import_module(
        "polytrain_tf.exporting.litert" if format == "tflite" else "polytrain_tf.exporting.saved_model"
    )


def bf16_pays(device: Any, model: Any) -> bool:
    import_tensorflow()
    return import_module("polytrain_tf.speed").bf16_pays(device, model)


def ways_to_run(program: Any) -> list[dict[str, Any]]:
    return import_module("polytrain_tf.speed").ways_to_run(program)


def diagnose() -> list[Finding]:
    import_tensorflow()
    return import_module("polytrain_tf.diagnosis").diagnose()


def read_weights(content: object, name: str) -> None:
    """TensorFlow's checkpoints do not name weights as a model's attributes do, so none is read."""


stream_weights = read_weights
