"""polytrain's PyTorch adapter. Each method imports what it needs, so torch is loaded only when it is used."""

from __future__ import annotations

import sys
from typing import IO, TYPE_CHECKING, Any

from polytrain.errors import PolytrainError
from polytrain.utils.lazy import import_framework
from polytrain_keras import is_a, runs_on
from polytrain_keras.backend import BackendWithKeras

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from pathlib import Path
    from types import ModuleType

    from polytrain.backends import CallStyle, ExportRunner, Finding
    from polytrain.data.iterables.user_loader import UserLoader
    from polytrain.data.loading.frameworks import FrameworkObjects
    from polytrain.export.pipeline import Pipeline
    from polytrain.losses.base import Loss
    from polytrain.losses.conventions import Conventions
    from polytrain.metrics.base import Metric
    from polytrain.native.models import NativeModel
    from polytrain.native.optimizers import OptimizerControls
    from polytrain.nn.graph import Capturer, Original
    from polytrain.nn.twins import Built
    from polytrain.step.options import Device
    from polytrain.step.program import Program
    from polytrain.step.strategies.protocol import Strategy
    from polytrain.step.whole_batch.users_calls import WatchedCalls
    from polytrain.utils.tree import Tree


def _import_torch() -> None:
    """For the methods that may be the first to need it."""
    try:
        import_framework("torch")
    except RuntimeError as error:
        if "torch_npu" not in str(error):
            raise
        raise PolytrainError(
            "torch cannot be imported, because torch-npu is installed without Ascend's CANN toolkit. Source CANN's "
            "set_env.sh, uninstall torch-npu, or set TORCH_DEVICE_BACKEND_AUTOLOAD=0."
        ) from None


class TorchBackend(BackendWithKeras):
    FRAMEWORK = "torch"
    EXPORTS = END_TO_END = ("onnx",)

    def tensor_functions(self) -> ModuleType:
        from polytrain_torch import ops

        return ops

    def framework_objects(self) -> FrameworkObjects:
        from polytrain_torch.user_objects import OBJECTS

        return OBJECTS

    def strategy(self, name: str) -> Strategy:
        _import_torch()
        from polytrain_torch.strategies import by_name

        return by_name(name)

    def adopt_model(self, model: object) -> NativeModel | None:
        if runs_on(model, self.FRAMEWORK):
            from polytrain_torch.native.keras import KerasOnTorch

            return KerasOnTorch(model)
        from polytrain_torch.native.models import adopt

        return adopt(model)

    def adopt_loss(self, loss: object) -> Loss | None:
        from polytrain_torch.losses import adopt

        return adopt(loss) or super().adopt_loss(loss)

    def adopt_metric(self, metric: object) -> Metric | None:
        library = sys.modules.get("torchmetrics")
        if library and isinstance(metric, (library.Metric, library.MetricCollection, library.MetricTracker)):
            from polytrain_torch.metrics.adapter import TorchMetric

            return TorchMetric(metric)
        return super().adopt_metric(metric)

    def adopt_optimizer(self, optimizer: object, scheduler: object) -> OptimizerControls | None:
        # Other libraries' optimizers need not derive from torch's.
        if hasattr(optimizer, "param_groups"):
            from polytrain_torch.native.optimizers import TorchControls

            return TorchControls(optimizer, scheduler)
        return super().adopt_optimizer(optimizer, scheduler)

    def adopt_loader(self, loader: object) -> UserLoader | None:
        from polytrain_torch.loading import adopt_loader

        return adopt_loader(loader)

    def conventions(self, model: NativeModel) -> Conventions | None:
        from polytrain_torch import conventions

        return conventions.of(model)

    def watched_calls(self) -> WatchedCalls:
        from polytrain_torch.conventions import WATCHED_CALLS

        return WATCHED_CALLS

    def call_style(self, module: object) -> CallStyle | None:
        from polytrain_torch.native.libraries import call_style

        return call_style(module)

    def state_dict_notes(self, state: Mapping[str, object]) -> Mapping[str, Tree] | None:
        from polytrain_torch.state_dicts import notes_of

        return notes_of(state) or None

    def is_module(self, value: object) -> bool:
        return hasattr(value, "named_parameters")

    def has_trainable_weights(self, value: Any) -> bool:
        if is_a(value, "Layer") or not self.is_module(value):
            return super().has_trainable_weights(value)
        training = (module for module in value.modules() if module.training)
        return any(parameter.requires_grad for module in training for parameter in module.parameters(False))

    def original(self, model: object, example: Tree) -> Original | None:
        if not isinstance(model, sys.modules["torch"].nn.Module):
            return None
        from polytrain_torch.translation import originals

        return originals.TorchOriginal(model, example)

    def loss_capturer(self, parts: Sequence[object], always: bool) -> Capturer | None:
        from polytrain_torch.translation.originals import loss_capturer

        return loss_capturer(parts, always)

    def timm_backbone(self, name: str, seed: int, *options: object) -> object:
        _import_torch()
        from polytrain_torch.translation.backbones import features

        return features(name, seed, *options)

    def bf16_pays(self, device: Device, model: object) -> bool:
        _import_torch()
        from polytrain_torch.speed import bf16_pays

        return bf16_pays(device)

    def ways_to_run(self, program: Program) -> list[dict[str, object]]:
        from polytrain_torch.speed import ways_to_run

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
        from polytrain_torch.exporting.writing import write

        write(model, example, path, facts, pipeline)

    def open_export(self, format: str, path: Path) -> ExportRunner:
        _import_torch()
        from polytrain_torch.exporting.writing import opened

        return opened(path)

    def read_weights(self, stream: IO[bytes], name: str) -> dict[str, Tree] | None:
        from polytrain_torch.state_dicts import read

        return read(stream, name)

    def diagnose(self) -> list[Finding]:
        _import_torch()
        from polytrain_torch.diagnosis import diagnose

        return diagnose()


BACKEND = TorchBackend()
