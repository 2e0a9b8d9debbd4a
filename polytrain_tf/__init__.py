"""polytrain's TensorFlow adapter, which imports TensorFlow only when it is used."""

from collections.abc import Collection
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from types import ModuleType

from polytrain.backends import ExportRunner, Interface, deferred
from polytrain.utils.tree import Tree
from polytrain_keras import runs_on
from polytrain_keras.backend import BackendWithKeras
from polytrain_tf.quiet import import_tensorflow

_WRITERS = {"savedmodel": "exporting.saved_model", "tflite": "exporting.litert"}


@cache
def _part(name: str) -> ModuleType:
    """A module of this package, with TensorFlow imported before it."""
    import_tensorflow()
    return import_module(f"{__name__}.{name}")


_calling = partial(deferred, _part)


class TensorFlowBackend(BackendWithKeras):
    FRAMEWORK, INTERPRETS = "tensorflow", True
    EXPORTS, END_TO_END = tuple(_WRITERS), ("savedmodel",)

    strategy = _calling("strategies", "by_name")
    adopt_loader = _calling("loading", "adopt_loader")
    conventions = _calling("conventions", "of")
    bf16_pays = _calling("speed", "bf16_pays")
    ways_to_run = _calling("speed", "ways_to_run")
    diagnose = _calling("diagnosis", "diagnose")

    def tensor_functions(self) -> ModuleType:
        return _part("ops")

    def framework_objects(self) -> Interface:
        return _part("loading").OBJECTS

    def watched_calls(self) -> Interface:
        return _part("conventions").WATCHED_CALLS

    def adopt_model(self, model: object) -> Interface | None:
        if runs_on(model, self.FRAMEWORK):
            return _part("native.keras").KerasOnTensorFlow(model)
        return _part("native.modules").adopt(model)

    def interpreter(self) -> ModuleType:
        return _part("translation.interpreter")

    def operators(self) -> Collection[str]:
        return self.interpreter().OPERATORS

    def export(
        self, format: str, model: Interface, example: Tree, path: Path, facts: Tree, pipeline: Interface = None
    ) -> None:
        _part(_WRITERS[format]).write(model, example, path, facts, *([pipeline] if pipeline else []))

    def open_export(self, format: str, path: Path) -> ExportRunner:
        return _part(_WRITERS[format]).opened(path)


BACKEND = TensorFlowBackend()
