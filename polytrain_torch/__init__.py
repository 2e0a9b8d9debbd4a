"""polytrain's PyTorch adapter. It follows `polytrain.protocols.Backend`, and imports torch only when used."""

from __future__ import annotations

import io
import sys
from importlib import import_module
from typing import IO, TYPE_CHECKING, Any

from polytrain.errors import PolytrainError
from polytrain.utils.lazy import import_framework

if TYPE_CHECKING:
    from collections.abc import Mapping
    from pathlib import Path

    import numpy as np

    from polytrain.backends import Finding
    from polytrain.native.models import NativeModel
    from polytrain.step.strategy import Strategy

FRAMEWORK = "torch"
EXPORTS = END_TO_END = ("onnx",)


def tensor_functions() -> Any:
    return import_module("polytrain_torch.ops")


def loading_functions() -> Any:
    return import_module("polytrain_torch.loading")


def strategy(name: str) -> Strategy:
    _import_torch()
    from polytrain_torch.strategies import by_name

    return by_name(name)


def adopt(model: Any) -> NativeModel | None:
    return import_module("polytrain_torch.native.models").adopt(model)


def original(model: Any, example: Any) -> Any:
    if not isinstance(model, sys.modules["torch"].nn.Module):
        return None
    return import_module("polytrain_torch.translation.originals").Original(model, example)


def backbone(name: str, seed: int, *options: Any) -> Any:
    _import_torch()
    return import_module("polytrain_torch.translation.backbones").features(name, seed, *options)


def loss_capturer(parts: Any, always: bool) -> Any:
    return import_module("polytrain_torch.translation.originals").loss_capturer(parts, always)


def adopt_metric(metric: Any) -> Any:
    library = sys.modules.get("torchmetrics")
    if library is None or not isinstance(
        metric, (library.Metric, library.MetricCollection, library.MetricTracker)
    ):
        return None
    return import_module("polytrain_torch.metrics.adapter").TorchMetric(metric)


def export(
    format: str, model: Any, example: Any, path: Path, facts: Mapping[str, Any], pipeline: Any = None
) -> None:
    import_module("polytrain_torch.exporting.writing").write(model, example, path, facts, pipeline)


def open_export(format: str, path: Path) -> Any:
    return import_module("polytrain_torch.exporting.writing").opened(path)


def bf16_pays(device: Any, model: Any) -> bool:
    _import_torch()
    return import_module("polytrain_torch.speed").bf16_pays(device)


def ways_to_run(program: Any) -> list[dict[str, Any]]:
    return import_module("polytrain_torch.speed").ways_to_run(program)


def diagnose() -> list[Finding]:
    _import_torch()
    return import_module("polytrain_torch.diagnosis").diagnose()


def _import_torch() -> None:
    try:
        import_framework("torch")
    except RuntimeError as error:
        if "torch_npu" not in str(error):
            raise
        raise PolytrainError(
            "torch cannot be imported, because torch-npu is installed without Ascend's CANN toolkit. Source CANN's "
            "set_env.sh, uninstall torch-npu, or set TORCH_DEVICE_BACKEND_AUTOLOAD=0."
        ) from None


def read_weights(content: bytes, name: str) -> dict[str, np.ndarray] | None:
    return stream_weights(io.BytesIO(content), name)


def stream_weights(stream: IO[bytes], name: str) -> dict[str, np.ndarray] | None:
    from polytrain_torch.state_dicts import read

    return read(stream, name)
