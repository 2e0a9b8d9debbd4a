"""One training loop for PyTorch and TensorFlow, with the same numbers on either."""

import os
from typing import TYPE_CHECKING

from polytrain.errors import PolytrainError
from polytrain.utils.lazy import names_of
from polytrain.version import __version__ as __version__

if TYPE_CHECKING:
    from polytrain import data, hooks, losses, metrics, nn, ops, optim, schedules, trackers
    from polytrain.distributed.launcher import launch
    from polytrain.families.common.results import Prediction
    from polytrain.families.prediction import predict
    from polytrain.hooks.base import Hook
    from polytrain.integrations.slurm import submit
    from polytrain.native.optimizers import NativeOptimizer
    from polytrain.selectors import pick
    from polytrain.step.options import Device, Precision
    from polytrain.trainer import Trainer
    from polytrain.tuning.search import tune

__all__ = [
    "Device",
    "Hook",
    "NativeOptimizer",
    "PolytrainError",
    "Precision",
    "Prediction",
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
    "predict",
    "schedules",
    "submit",
    "trackers",
    "tune",
]

_DEFINED_IN = {
    "Device": "step.options",
    "Precision": "step.options",
    "Hook": "hooks.base",
    "NativeOptimizer": "native.optimizers",
    "predict": "families.prediction",
    "Prediction": "families.common.results",
    "pick": "selectors",
    "Trainer": "trainer",
    "launch": "distributed.launcher",
    "tune": "tuning.search",
    "submit": "integrations.slurm",
}

# TensorFlow reads this at its first operation, which a user's model makes before any adapter is loaded.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
__getattr__ = names_of(__name__, __all__, _DEFINED_IN)


def __dir__() -> list[str]:
    return list(__all__)
