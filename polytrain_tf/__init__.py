"""polytrain's TensorFlow adapter. It follows `polytrain.protocols.Backend`, and imports TensorFlow only when used."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from polytrain_tf.quiet import import_tensorflow

if TYPE_CHECKING:
    from collections.abc import Mapping
    from pathlib import Path

    from polytrain.native.models import NativeModel
    from polytrain.protocols import Finding, Strategy

FRAMEWORK = "tensorflow"
EXPORTS = ("savedmodel",)


def tensor_functions() -> Any:
    return import_module("polytrain_tf.ops")


def strategy(name: str) -> Strategy:
    import_tensorflow()
    from polytrain_tf.strategies import by_name

    return by_name(name)


def adopt(model: Any) -> NativeModel | None:
    return import_module("polytrain_tf.native").adopt(model)


def export(format: str, model: Any, example: Any, path: Path, facts: Mapping[str, Any]) -> None:
    import_module("polytrain_tf.exporting").write(model, example, path, facts)


def diagnose() -> list[Finding]:
    import_tensorflow()
    return import_module("polytrain_tf.diagnosis").diagnose()


def read_weights(content: bytes, name: str) -> None:
    """TensorFlow's checkpoints do not name weights as a model's attributes do, so none is read."""
