"""Hooks that improve the weights that are evaluated and saved."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from polytrain.data.plan import Layout
from polytrain.data.sources import Reading, open_source
from polytrain.errors import require_count, require_number
from polytrain.protocols import Average, Hook, Moments
from polytrain.state import Report, RunState


class MovingAverage(Hook):
    """Evaluates, saves and ends with average = decay × average + (1 - decay) × weights, updated after each step.

    With `warmup`, the decay of update n is at most (1 + n) / (10 + n), so that the initial weights fade quickly.
    """

    waits = False

    def __init__(self, decay: float = 0.999, *, warmup: bool = True) -> None:
        self.decay, self.warmup = require_number("MovingAverage's decay", decay, below=1), warmup
        self._updates = 0
        self._average: Average | None = None
        self._restored: dict[str, np.ndarray] = {}
        self._trained: dict[str, np.ndarray] = {}

    def on_start(self, state: RunState) -> None:
        if self._average is None:
            self._average = state.trainer.strategy.new_average()
        self._average.write(self._restored)
        self._restored = {}

    def after_step(self, state: RunState, report: Report) -> None:
        assert self._average is not None
        ceiling = (1 + self._updates) / (10 + self._updates) if self.warmup else 1.0
        self._average.update(min(self.decay, ceiling))
        self._updates += 1

    def before_eval(self, state: RunState) -> None:
        assert self._average is not None
        average = self._average.read()
        self._trained = state.trainer.strategy.weights(list(average))
        state.trainer.strategy.set_weights(average)

    def before_log(self, state: RunState) -> None:
        # Not in after_eval, so that the other hooks' pictures are of the weights that were scored.
        if self._trained and self._average is not None:
            strategy = state.trainer.strategy
            # Precise batch norm may have put better statistics in the average's place.
            self._average.write(strategy.weights(list(self._trained)))
            strategy.set_weights(self._trained)
            self._trained = {}

    def state_dict(self) -> dict[str, Any]:
        average = self._restored or (self._average.read() if self._average else {})
        return {"updates": self._updates, "offered_weights": average}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._updates, self._restored = saved["updates"], saved["offered_weights"]


class PreciseBatchNorm(Hook):
    """Before each evaluation, sets batch norm's running statistics to the true ones over `data`.

    At most `batches` batches are read, in an order that the seed fixes. With a `MovingAverage`, list this after it.
    """

    def __init__(self, data: Any, *, batch_size: int | None = None, batches: int = 200) -> None:
        self.data, self.batch_size, self.batches = data, batch_size, require_count("batches", batches)

    def before_eval(self, state: RunState) -> None:
        strategy, program = state.trainer.strategy, state.trainer.program
        # Whole batches are dealt out to the processes, so the result does not depend on their number.
        reading = Reading("PreciseBatchNorm's data", Layout(), program.seed, program.dtype, self.batch_size)
        source = open_source(self.data, reading)
        own: list[tuple[str, Moments]] = []
        for shard in source.dealt_shards(self.batches, strategy.rank, strategy.processes):
            own += strategy.batch_moments(shard.inputs, state.phase)
        by_layer: dict[str, list[Moments]] = {}
        for part in strategy.gather(own):
            for layer, moments in part:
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
