"""polytrain's PyTorch adapter. It follows `polytrain.protocols.Backend`, and imports torch only when used."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from polytrain.errors import PolytrainError
from polytrain.lazy import import_framework

if TYPE_CHECKING:
    from collections.abc import Mapping
    from pathlib import Path

    import numpy as np

    from polytrain.native.models import NativeModel
    from polytrain.protocols import Finding, Strategy

FRAMEWORK = "torch"
EXPORTS = ("onnx",)


def tensor_functions() -> Any:
    return import_module("polytrain_torch.ops")


def strategy(name: str) -> Strategy:
    _import_torch()
    from polytrain_torch.strategies import by_name

    return by_name(name)


def adopt(model: Any) -> NativeModel | None:
    return import_module("polytrain_torch.native").adopt(model)


def export(format: str, model: Any, example: Any, path: Path, facts: Mapping[str, Any]) -> None:
    import_module("polytrain_torch.exporting").write(model, example, path, facts)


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
    from polytrain_torch.state_dicts import read

    return read(content, name)
