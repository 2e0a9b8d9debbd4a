"""polytrain's PyTorch adapter, which imports torch only when it is used."""

import sys
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import IO, Any

from polytrain.backends import ExportRunner, Interface, deferred
from polytrain.errors import PolytrainError
from polytrain.utils.lazy import import_framework
from polytrain.utils.tree import Tree
from polytrain_keras import is_a, runs_on
from polytrain_keras.backend import BackendWithKeras


@cache
def _part(name: str) -> ModuleType:
    """A module of this package, with torch imported before it."""
    try:
        import_framework("torch")
    except RuntimeError as error:
        if "torch_npu" not in str(error):
            raise
        raise PolytrainError(
            "torch cannot be imported, because torch-npu is installed without Ascend's CANN toolkit. Source CANN's "
            "set_env.sh, uninstall torch-npu, or set TORCH_DEVICE_BACKEND_AUTOLOAD=0."
        ) from None
    return import_module(f"{__name__}.{name}")


_calling = partial(deferred, _part)


class TorchBackend(BackendWithKeras):
    FRAMEWORK = "torch"
    EXPORTS = END_TO_END = ("onnx",)

    strategy = _calling("strategies", "by_name")
    adopt_loader = _calling("loading", "adopt_loader")
    conventions = _calling("conventions", "of")
    call_style = _calling("native.libraries", "call_style")
    loss_capturer = _calling("translation.originals", "loss_capturer")
    timm_backbone = _calling("translation.backbones", "features")
    ways_to_run = _calling("speed", "ways_to_run")
    diagnose = _calling("diagnosis", "diagnose")

    def tensor_functions(self) -> ModuleType:
        return _part("ops")

    def framework_objects(self) -> Interface:
        return _part("user_objects").OBJECTS

    def watched_calls(self) -> Interface:
        return _part("conventions").WATCHED_CALLS

    def adopt_model(self, model: object) -> Interface | None:
        if runs_on(model, self.FRAMEWORK):
            return _part("native.keras").KerasOnTorch(model)
        return _part("native.models").adopt(model)

    def adopt_loss(self, loss: object) -> Interface | None:
        return _part("losses").adopt(loss) or super().adopt_loss(loss)

    def adopt_metric(self, metric: object) -> Interface | None:
        library = sys.modules.get("torchmetrics")
        if library and isinstance(metric, (library.Metric, library.MetricCollection, library.MetricTracker)):
            return _part("metrics.adapter").TorchMetric(metric)
        return super().adopt_metric(metric)

    def adopt_optimizer(self, optimizer: object, scheduler: object) -> Interface | None:
        # Other libraries' optimizers need not derive from torch's.
        if hasattr(optimizer, "param_groups"):
            return _part("native.optimizers").TorchControls(optimizer, scheduler)
        return super().adopt_optimizer(optimizer, scheduler)

    def is_module(self, value: object) -> bool:
        return hasattr(value, "named_parameters")

    def has_trainable_weights(self, value: Any) -> bool:
        if is_a(value, "Layer") or not self.is_module(value):
            return super().has_trainable_weights(value)
        training = (module for module in value.modules() if module.training)
        return any(parameter.requires_grad for module in training for parameter in module.parameters(False))

    def original(self, model: object, example: Tree) -> Interface | None:
        is_torchs = isinstance(model, sys.modules["torch"].nn.Module)
        return _part("translation.originals").Original(model, example) if is_torchs else None

    def bf16_pays(self, device: Interface, model: Interface) -> bool:
        return _part("speed").bf16_pays(device)

    def export(
        self, format: str, model: Interface, example: Tree, path: Path, facts: Tree, pipeline: Interface = None
    ) -> None:
        _part("exporting.writing").write(model, example, path, facts, pipeline)

    def open_export(self, format: str, path: Path) -> ExportRunner:
        return _part("exporting.writing").opened(path)

    def read_weights(self, stream: IO[bytes], name: str) -> dict[str, Tree] | None:
        # torch is imported only for a file of its own.
        return import_module("polytrain_torch.state_dicts").read(stream, name)


BACKEND = TorchBackend()
