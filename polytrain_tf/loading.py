"""What the core needs to know of TensorFlow's global seed and of tf.data."""

import random
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context

from polytrain.data.loading.generators import RandomSource

_MOST_KEPT_SEEDS = 10_000
_drawn_seeds: set[int] = set()


class _OperationSeeds:
    """Gives eager random operations their seeds, as after `tf.random.set_seed`.

    That also empties the cache of kernels, the step's graph among them. It is only needed once a seed comes again, as
    a cached kernel goes on with its stream.
    """

    def __init__(self, seed: int) -> None:
        self.seed, self.draws = seed, 0

    def randint(self, low: int, high: int) -> int:
        if not self.draws:
            if self.seed in _drawn_seeds or len(_drawn_seeds) >= _MOST_KEPT_SEEDS:
                context.context().clear_kernel_cache()
                _drawn_seeds.clear()
            _drawn_seeds.add(self.seed)
            self._random = random.Random(self.seed)
        self.draws += 1
        return self._random.randint(low, high)


def _state() -> tuple[Any, ...]:
    seeds = getattr(own := context.context(), "_rng", None)
    return own._seed, seeds, getattr(seeds, "draws", 0)


def _set_state(state: tuple[Any, ...]) -> None:
    own = context.context()
    own._seed, own._rng = state[:2]


def random_sources() -> dict[str, RandomSource]:
    source = RandomSource(
        _state, _set_state, lambda seed: _set_state((seed, _OperationSeeds(seed))), is_storable=False
    )
    return {"tensorflow": source}


def as_source(value: Any) -> None:
    """Its generators are variables, which a pipeline's threads draw from at any time."""


def is_pipeline(loader: Any) -> bool:
    """Whether it makes new batches, in an order that follows from its seeds and the number of its earlier passes."""
    return isinstance(loader, tf.data.Dataset)


def makes_new_batches(loader: Any) -> bool:
    return is_pipeline(loader)


def is_endless(loader: Any) -> bool:
    return isinstance(loader, tf.data.Dataset) and bool(loader.cardinality() == tf.data.INFINITE_CARDINALITY)


def batch_sampler(loader: Any) -> None:
    """A tf.data pipeline is not read by index."""
