"""The interfaces that you can implement, and the values that cross them. Each is defined beside the code that uses it."""

from polytrain.backend_base import Backend
from polytrain.backends import Finding
from polytrain.checkpoint.base import Checkpoint
from polytrain.checkpoint.format import DamagedCheckpoint
from polytrain.checkpoint.snapshot import Snapshot
from polytrain.data.loading.batch import Batch, Shard
from polytrain.hooks.base import FitOptions, Hook
from polytrain.metrics.base import Metric
from polytrain.schedules import LRSchedule
from polytrain.state import Report, Result, RunState, Status, Trainer
from polytrain.step.program import Program
from polytrain.step.strategies.capabilities import (
    Average,
    Averaging,
    BatchMoments,
    Building,
    DeferredScores,
    DeferredSteps,
    Describing,
    Distributed,
    MemoryReporting,
    NativeTraining,
    Predicting,
    Profiling,
    Sharded,
)
from polytrain.step.strategies.protocol import Strategy
from polytrain.step.values import Moments, Scored, StepValues
from polytrain.trackers.base import Tracker
from polytrain.utils.sharding import ArrayShard

__all__ = [
    "ArrayShard",
    "Average",
    "Averaging",
    "Backend",
    "Batch",
    "BatchMoments",
    "Building",
    "Checkpoint",
    "DamagedCheckpoint",
    "DeferredScores",
    "DeferredSteps",
    "Describing",
    "Distributed",
    "Finding",
    "FitOptions",
    "Hook",
    "LRSchedule",
    "MemoryReporting",
    "Metric",
    "Moments",
    "NativeTraining",
    "Predicting",
    "Profiling",
    "Program",
    "Report",
    "Result",
    "RunState",
    "Scored",
    "Shard",
    "Sharded",
    "Snapshot",
    "Status",
    "StepValues",
    "Strategy",
    "Tracker",
    "Trainer",
]
