"""One training loop for PyTorch and TensorFlow, with the same numbers on either."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from polytrain.errors import PolytrainError

if TYPE_CHECKING:
    from polytrain import data, hooks, losses, metrics, nn, ops, optim, schedules, trackers
    from polytrain.distributed.launcher import launch
    from polytrain.hardware import Device, Precision
    from polytrain.native.optimizers import NativeOptimizer
    from polytrain.picking import pick
    from polytrain.protocols import Hook
    from polytrain.trainer import Trainer

__version__ = "0.1.0"
__all__ = [
    "Device",
    "Hook",
    "NativeOptimizer",
    "PolytrainError",
    "Precision",
    "Trainer",
    "data",
    "hooks",
    "launch",
    "losses",
    "metrics",
    "nn",
    "ops",
    "optim",
    "pick",
    "schedules",
    "trackers",
]

_DEFINED_IN = {
    "Device": "hardware",
    "Precision": "hardware",
    "Hook": "protocols",
    "NativeOptimizer": "native.optimizers",
    "pick": "picking",
    "Trainer": "trainer",
    "launch": "distributed.launcher",
}


def __getattr__(name: str) -> Any:
    # Names load on first use, so that `polytrain --help` imports not even NumPy.
    if name in _DEFINED_IN:
        return getattr(import_module(f"polytrain.{_DEFINED_IN[name]}"), name)
    if name in __all__:
        return import_module(f"polytrain.{name}")
    raise AttributeError(f"module 'polytrain' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
