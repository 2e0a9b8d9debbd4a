"""Hooks, which do everything in a run besides taking steps. Pass them to the Trainer in `hooks`."""

from typing import TYPE_CHECKING

from polytrain.hooks.averaging import MovingAverage, PreciseBatchNorm
from polytrain.hooks.base import AveragedWeights, Hook
from polytrain.hooks.checkpoints import Checkpoints
from polytrain.hooks.guards import EarlyStopping, HangGuard, NaNGuard, StopAtTarget, TimeLimit
from polytrain.hooks.timing import Profiler, Throughput
from polytrain.utils.lazy import names_of

if TYPE_CHECKING:
    from polytrain.integrations.ray.report import RayReport

__all__ = [
    "AveragedWeights",
    "Checkpoints",
    "EarlyStopping",
    "HangGuard",
    "Hook",
    "MovingAverage",
    "NaNGuard",
    "PreciseBatchNorm",
    "Profiler",
    "RayReport",
    "StopAtTarget",
    "Throughput",
    "TimeLimit",
]
__getattr__ = names_of("polytrain.integrations", (), {"RayReport": "ray.report"})
