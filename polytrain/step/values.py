"""What a strategy hands back to the loop."""

from itertools import compress
from typing import NamedTuple

import numpy as np

from polytrain.data.loading.batch import Batch
from polytrain.utils.tree import Tree, count_rows


class StepValues(NamedTuple):
    """The outcome of one training step, as one process saw it."""

    terms: dict[str, float]
    """This process's share of each term of the loss. The shares of all processes add up to the step's loss."""
    grad_norm: float
    """The norm of the whole gradient, before clipping. It is not finite if the update was skipped."""
    loss_scale: float | None = None
    """The loss scale that the step used, if any."""


class Scored(NamedTuple):
    """One evaluation batch, as `Program.score` reduces it on the device."""

    sums: dict[str, float]
    """The sum of each term of the loss over the batch."""
    weights: float | dict[str, float]
    """What the sums are divided by, once both are totalled over the data."""
    reduced: dict[str, Tree]
    """By a metric's name, what its `update` is given."""


class ScoredStep(NamedTuple):
    """This process's part of a training step, for the metrics that a compiled Keras model logs in training."""

    rows: int
    ends_epoch: bool
    reduced: list[Tree]
    """What `update` is given, for each micro-batch that is not padding."""

    @staticmethod
    def of(batch: Batch, reduced: list[Tree]) -> "ScoredStep":
        """`reduced` has an entry for each shard of the batch, or none at all."""
        shards = [shard for micro_batch in batch.shards for shard in micro_batch]
        rows = sum(count_rows(shard.targets) for shard in shards if shard.valid)
        return ScoredStep(rows, batch.ends_epoch, list(compress(reduced, [shard.valid for shard in shards])))


class Moments(NamedTuple):
    """The statistics of one batch at the input of a batch norm layer."""

    size: int
    """The number of values in each channel."""
    mean: np.ndarray
    """The mean of each channel."""
    variance: np.ndarray
    """The biased variance of each channel."""
