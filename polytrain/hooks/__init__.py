"""Everything that a run does beside taking steps. Pass them as `Trainer(hooks=[...])`."""

from polytrain.hooks.averaging import MovingAverage, PreciseBatchNorm
from polytrain.hooks.checkpoints import Checkpoints
from polytrain.hooks.guards import EarlyStopping, NaNGuard, StopAtTarget, TimeLimit
from polytrain.hooks.timing import Profiler, Throughput
from polytrain.protocols import Hook

__all__ = [
    "Checkpoints",
    "EarlyStopping",
    "Hook",
    "MovingAverage",
    "NaNGuard",
    "PreciseBatchNorm",
    "Profiler",
    "StopAtTarget",
    "Throughput",
    "TimeLimit",
]
