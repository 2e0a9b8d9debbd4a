"""One training loop for PyTorch and TensorFlow, with the same numbers on either."""

from typing import TYPE_CHECKING

from polytrain.errors import PolytrainError
from polytrain.lazy import names_of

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


__getattr__ = names_of(__name__, __all__, _DEFINED_IN)


def __dir__() -> list[str]:
    return list(__all__)
