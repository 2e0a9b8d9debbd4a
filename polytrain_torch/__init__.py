"""polytrain's PyTorch adapter, which imports torch only when it is used."""

from __future__ import annotations

import sys
from functools import cache
from importlib import import_module
from typing import IO, TYPE_CHECKING, Any

from polytrain.errors import PolytrainError
from polytrain.utils.lazy import import_framework
from polytrain_keras import is_a, runs_on
from polytrain_keras.backend import BackendWithKeras

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from pathlib import Path
    from types import ModuleType

    from polytrain.backends import CallStyle, Finding
    from polytrain.data.iterables.user_loader import UserLoader
    from polytrain.data.loading.frameworks import FrameworkObjects
    from polytrain.losses.base import Loss
    from polytrain.metrics.base import Metric
    from polytrain.native.models import NativeModel
    from polytrain.native.optimizers import OptimizerControls
    from polytrain.nn.graph import Capturer
    from polytrain.nn.twins import Built
    from polytrain.step.options import Device
    from polytrain.step.program import Program
    from polytrain.step.strategy import Strategy
    from polytrain.utils.tree import Tree


class TorchBackend(BackendWithKeras):
    FRAMEWORK = "torch"
    EXPORTS = END_TO_END = ("onnx",)

    def tensor_functions(self) -> ModuleType:
        return _part("ops")

    def framework_objects(self) -> FrameworkObjects:
        return _part("user_objects").OBJECTS

    def strategy(self, name: str) -> Strategy:
        return _part("strategies").by_name(name)

    def adopt_model(self, model: object) -> NativeModel | None:
        if runs_on(model, self.FRAMEWORK):
            return _part("native.keras").KerasOnTorch(model)
        return _part("native.models").adopt(model)

    def adopt_loss(self, loss: object) -> Loss | None:
        return _part("losses").adopt(loss) or super().adopt_loss(loss)

    def adopt_metric(self, metric: object) -> Metric | None:
        library = sys.modules.get("torchmetrics")
        if library and isinstance(metric, (library.Metric, library.MetricCollection, library.MetricTracker)):
            return _part("metrics.adapter").TorchMetric(metric)
        return super().adopt_metric(metric)

    def adopt_optimizer(self, optimizer: object, scheduler: object) -> OptimizerControls | None:
        # Other libraries' optimizers need not derive from torch's.
        if hasattr(optimizer, "param_groups"):
            return _part("native.optimizers").TorchControls(optimizer, scheduler)
        return super().adopt_optimizer(optimizer, scheduler)

    def adopt_loader(self, loader: object) -> UserLoader | None:
        return _part("loading").adopt_loader(loader)

    def watched_calls(self) -> object:
        return _part("conventions").WATCHED_CALLS

    def conventions(self, model: NativeModel) -> object:
        return _part("conventions").of(model)

    def call_style(self, module: object) -> CallStyle | None:
        return _part("native.libraries").call_style(module)

    def is_module(self, value: object) -> bool:
        return hasattr(value, "named_parameters")

    def has_trainable_weights(self, value: Any) -> bool:
        if is_a(value, "Layer") or not self.is_module(value):
            return super().has_trainable_weights(value)
        training = (module for module in value.modules() if module.training)
        return any(parameter.requires_grad for module in training for parameter in module.parameters(False))

    def original(self, model: object, example: Tree) -> object:
        is_torchs = isinstance(model, sys.modules["torch"].nn.Module)
        return _part("translation.originals").Original(model, example) if is_torchs else None

    def loss_capturer(self, parts: Sequence[object], always: bool) -> Capturer | None:
        return _part("translation.originals").loss_capturer(parts, always)

    def timm_backbone(self, name: str, seed: int, *options: object) -> object:
        return _part("translation.backbones").features(name, seed, *options)

    backbone = timm_backbone  # UNTIL recipes: families/backbones.py calls timm_backbone

    def bf16_pays(self, device: Device, model: object) -> bool:
        return _part("speed").bf16_pays(device)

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
        _part("exporting.writing").write(model, example, path, facts, pipeline)

    def open_export(self, format: str, path: Path) -> Any:
        return _part("exporting.writing").opened(path)

    def read_weights(self, stream: IO[bytes], name: str) -> dict[str, Any] | None:
        return import_module("polytrain_torch.state_dicts").read(stream, name)

    def diagnose(self) -> list[Finding]:
        return _part("diagnosis").diagnose()


@cache
def _part(name: str) -> ModuleType:
    """A module of this package, with torch imported before it."""
    try:
        if "torch" not in sys.modules:
            import_framework("torch")
    except RuntimeError as error:
        if "torch_npu" not in str(error):
            raise
        raise PolytrainError(
            "torch cannot be imported, because torch-npu is installed without Ascend's CANN toolkit. Source CANN's "
            "set_env.sh, uninstall torch-npu, or set TORCH_DEVICE_BACKEND_AUTOLOAD=0."
        ) from None
    return import_module(f"{__name__}.{name}")


BACKEND = TorchBackend()
