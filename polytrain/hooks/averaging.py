"""Hooks that improve the weights that are evaluated and saved."""

from collections.abc import Mapping
from itertools import chain

import numpy as np

from polytrain.data.loading.source import Reading, ReplicaLayout
from polytrain.data.sources import open_source
from polytrain.errors import require_count, require_number
from polytrain.hooks.base import AveragedWeights, Hook, HookState
from polytrain.state import Report, RunState
from polytrain.step.strategies.capabilities import Average
from polytrain.step.strategies.defaults import require
from polytrain.step.values import Moments


class MovingAverage(Hook):
    """Keeps an exponential moving average of the weights, which often scores better than the weights
    themselves.

    After each step, `average = decay × average + (1 - decay) × weights`. Evaluation, checkpoints and the model
    after `fit` use the average, while training goes on from the trained weights.

    Args:
        decay: The share of the old average that each update keeps.
        warmup: Whether the decay of update `n` is held to at most `(1 + n) / (10 + n)`, so that the initial
            weights fade quickly.
    """

    waits = False

    def __init__(self, decay: float = 0.999, *, warmup: bool = True) -> None:
        self.decay, self.warmup = require_number("MovingAverage's decay", decay, below=1), warmup
        self._updates = 0
        self._average: Average | None = None
        self._restored: dict[str, np.ndarray] = {}
        self._trained: dict[str, np.ndarray] = {}

    def on_start(self, state: RunState) -> None:
        self._on_device(state)
        self._state = state

    def _on_device(self, state: RunState) -> Average:
        if self._average is None:
            self._average = state.strategy.new_average()
            self._average.write(self._restored)
            self._restored = {}
        return self._average

    def after_step(self, state: RunState, report: Report) -> None:
        ceiling = (1 + self._updates) / (10 + self._updates) if self.warmup else 1.0
        self._on_device(state).update(min(self.decay, ceiling))
        self._updates += 1

    def before_eval(self, state: RunState) -> None:
        average = self._on_device(state).read()
        self._trained = state.strategy.weight_shards(list(average))
        state.strategy.set_weights(average)

    def before_log(self, state: RunState) -> None:
        # Not in after_eval, so that the other hooks' pictures are of the weights that were scored.
        if self._trained and self._average is not None:
            strategy = state.strategy
            # Precise batch norm may have put better statistics in the average's place.
            self._average.write(strategy.weight_shards(list(self._trained)))
            strategy.set_weights(self._trained)
            self._trained = {}

    def cancel_eval(self, state: RunState) -> None:
        state.strategy.set_weights(self._trained)
        self._trained = {}

    def close(self) -> None:
        # An exception in the middle of an evaluation must not leave the average in the model.
        if self._trained:
            self.cancel_eval(self._state)

    def state_dict(self) -> HookState:
        average = self._restored or (self._average.read() if self._average else {})
        return {"updates": self._updates, "averaged_weights": AveragedWeights(average)}

    def load_state_dict(self, saved: HookState) -> None:
        self._updates = saved["updates"]
        self._restored = saved["averaged_weights"]
        # It follows one model's tensors, and the next Trainer may have another.
        self._average, self._trained = None, {}


class PreciseBatchNorm(Hook):
    """Before each evaluation, replaces batch norm's running statistics by the true ones over some data.

    If you use a `MovingAverage` too, list this hook after it, so that the statistics are those of the averaged
    weights.

    Args:
        data: The data to measure on, in any form that `fit` takes. This is usually the training data.
        batch_size: The number of samples in each batch. By default it is 32.
        batches: The most batches that are read. The Trainer's seed fixes their order.
    """

    def __init__(self, data: object, *, batch_size: int | None = None, batches: int = 200) -> None:
        self.data, self.batch_size, self.batches = data, batch_size, require_count("batches", batches)

    def on_start(self, state: RunState) -> None:
        require(state.strategy, "batch_moments")

    def before_eval(self, state: RunState) -> None:
        strategy, program = state.strategy, state.trainer.program
        # Whole batches are dealt out to the processes, so the result does not depend on their number.
        reading = Reading(
            "PreciseBatchNorm's data", ReplicaLayout(), program.seed, program.dtype, self.batch_size
        )
        source = open_source(self.data, reading)
        measured: list[tuple[str, Moments]] = []
        with state.cancellation.possible():
            for shard in source.dealt_shards(self.batches, strategy.rank, strategy.processes):
                state.cancellation.check()
                measured += strategy.batch_moments(shard.inputs, state.phase)
        by_layer: dict[str, list[Moments]] = {}
        for layer, moments in chain(*strategy.gather(measured)):
            by_layer.setdefault(layer, []).append(moments)
        for layer, seen in by_layer.items():
            strategy.set_weights(_pooled(layer, seen))


def _pooled(layer: str, seen: list[Moments]) -> Mapping[str, np.ndarray]:
    sizes, means, variances = (np.array(column, np.float64) for column in zip(*seen, strict=True))
    total = sizes.sum()
    mean = sizes @ means / total
    variance = sizes @ (variances + (means - mean) ** 2) / max(total - 1, 1)
    prefix = f"{layer}." if layer else ""
    return {f"{prefix}running_mean": mean, f"{prefix}running_var": variance}
