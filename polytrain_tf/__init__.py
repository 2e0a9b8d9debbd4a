"""polytrain's TensorFlow adapter, which imports TensorFlow only when it is used."""

from __future__ import annotations

from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

from polytrain_keras import runs_on
from polytrain_keras.backend import BackendWithKeras
from polytrain_tf.quiet import import_tensorflow

if TYPE_CHECKING:
    from collections.abc import Collection, Mapping
    from pathlib import Path
    from types import ModuleType

    from polytrain.backends import Finding
    from polytrain.data.iterables.user_loader import UserLoader
    from polytrain.data.loading.frameworks import FrameworkObjects
    from polytrain.native.models import NativeModel
    from polytrain.nn.twins import Built
    from polytrain.step.options import Device
    from polytrain.step.program import Program
    from polytrain.step.strategy import Strategy
    from polytrain.utils.tree import Tree

_WRITERS = {"savedmodel": "exporting.saved_model", "tflite": "exporting.litert"}


class TensorFlowBackend(BackendWithKeras):
    FRAMEWORK = "tensorflow"
    EXPORTS, END_TO_END = tuple(_WRITERS), ("savedmodel",)
    INTERPRETS = True

    def tensor_functions(self) -> ModuleType:
        return _part("ops")

    def framework_objects(self) -> FrameworkObjects:
        return _part("loading").OBJECTS

    def strategy(self, name: str) -> Strategy:
        return _part("strategies").by_name(name)

    def adopt_model(self, model: object) -> NativeModel | None:
        if runs_on(model, self.FRAMEWORK):
            return _part("native.keras").KerasOnTensorFlow(model)
        return _part("native.modules").adopt(model)

    def adopt_loader(self, loader: object) -> UserLoader | None:
        return _part("loading").adopt_loader(loader)

    def watched_calls(self) -> object:
        return _part("conventions").WATCHED_CALLS

    def conventions(self, model: NativeModel) -> object:
        return _part("conventions").of(model)

    def interpreter(self) -> ModuleType:
        return _part("translation.interpreter")

    def operators(self) -> Collection[str]:
        return self.interpreter().OPERATORS

    def bf16_pays(self, device: Device, model: object) -> bool:
        return _part("speed").bf16_pays(device, model)

    def ways_to_run(self, program: Program) -> list[dict[str, object]]:
        return _part("speed").ways_to_run(program)

    def export(
        self,
        format: str,
        model: Built,
        example: Tree,
        path: Path,
        facts: Mapping[str, object],
        pipeline: object = None,
    ) -> None:
        _part(_WRITERS[format]).write(model, example, path, facts, *([pipeline] if pipeline else []))

    def open_export(self, format: str, path: Path) -> Any:
        return _part(_WRITERS[format]).opened(path)

    def diagnose(self) -> list[Finding]:
        return _part("diagnosis").diagnose()


@cache
def _part(name: str) -> ModuleType:
    """A module of this package, with TensorFlow imported before it."""
    import_tensorflow()
    return import_module(f"{__name__}.{name}")


BACKEND = TensorFlowBackend()
