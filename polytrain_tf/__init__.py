"""polytrain's TensorFlow adapter. Each method imports what it needs, so TensorFlow is loaded only when it is used."""

from __future__ import annotations

from typing import TYPE_CHECKING

from polytrain_keras import runs_on
from polytrain_keras.backend import BackendWithKeras
from polytrain_tf.quiet import import_tensorflow

if TYPE_CHECKING:
    from collections.abc import Collection
    from pathlib import Path
    from types import ModuleType

    from polytrain.backends import ExportRunner, Finding
    from polytrain.data.iterables.user_loader import UserLoader
    from polytrain.data.loading.frameworks import FrameworkObjects
    from polytrain.export.pipeline import Pipeline
    from polytrain.losses.conventions import Conventions
    from polytrain.native.models import NativeModel
    from polytrain.nn.twins import Built
    from polytrain.step.options import Device
    from polytrain.step.program import Program
    from polytrain.step.strategies.protocol import Strategy
    from polytrain.step.whole_batch.users_calls import WatchedCalls
    from polytrain.utils.tree import Tree


class TensorFlowBackend(BackendWithKeras):
    FRAMEWORK, INTERPRETS = "tensorflow", True
    EXPORTS, END_TO_END = ("savedmodel", "tflite"), ("savedmodel",)

    def tensor_functions(self) -> ModuleType:
        from polytrain_tf import ops

        return ops

    def framework_objects(self) -> FrameworkObjects:
        from polytrain_tf.loading import OBJECTS

        return OBJECTS

    def strategy(self, name: str) -> Strategy:
        import_tensorflow()
        from polytrain_tf.strategies import by_name

        return by_name(name)

    def adopt_model(self, model: object) -> NativeModel | None:
        if runs_on(model, self.FRAMEWORK):
            from polytrain_tf.native.keras import KerasOnTensorFlow

            return KerasOnTensorFlow(model)
        from polytrain_tf.native.modules import adopt

        return adopt(model)

    def adopt_loader(self, loader: object) -> UserLoader | None:
        from polytrain_tf.loading import adopt_loader

        return adopt_loader(loader)

    def conventions(self, model: NativeModel) -> Conventions:
        from polytrain_tf import conventions

        return conventions.of(model)

    def watched_calls(self) -> WatchedCalls:
        from polytrain_tf.conventions import WATCHED_CALLS

        return WATCHED_CALLS

    def interpreter(self) -> ModuleType:
        import_tensorflow()
        from polytrain_tf.translation import interpreter

        return interpreter

    def operators(self) -> Collection[str]:
        return self.interpreter().OPERATORS

    def bf16_pays(self, device: Device, model: object) -> bool:
        import_tensorflow()
        from polytrain_tf.speed import bf16_pays

        return bf16_pays(device, model)

    def ways_to_run(self, program: Program) -> list[dict[str, object]]:
        from polytrain_tf.speed import ways_to_run

        return ways_to_run(program)

    def export(
        self,
        format: str,
        model: Built,
        example: Tree,
        path: Path,
        facts: Tree,
        pipeline: Pipeline | None = None,
    ) -> None:
        if format == "tflite":
            from polytrain_tf.exporting import litert

            return litert.write(model, example, path, facts)
        from polytrain_tf.exporting import saved_model

        saved_model.write(model, example, path, facts, pipeline)

    def open_export(self, format: str, path: Path) -> ExportRunner:
        import_tensorflow()
        if format == "tflite":
            from polytrain_tf.exporting import litert

            return litert.opened(path)
        from polytrain_tf.exporting import saved_model

        return saved_model.opened(path)

    def diagnose(self) -> list[Finding]:
        import_tensorflow()
        from polytrain_tf.diagnosis import diagnose

        return diagnose()


BACKEND = TensorFlowBackend()
