"""What the core needs to know of TensorFlow's global seed, its models and tf.data."""

import random
import sys
from importlib import import_module

import tensorflow as tf
from tensorflow.python.eager import context

from polytrain.data.iterables.user_loader import UserLoader
from polytrain.data.loading.frameworks import FrameworkObjects, RandomSource, Sources
from polytrain.integrations import hub_streams
from polytrain.utils.origins import package_of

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


def _state() -> tuple[object, ...]:
    seeds = getattr(eager := context.context(), "_rng", None)
    return eager._seed, seeds, getattr(seeds, "draws", 0)


def _set_state(state: tuple[object, ...]) -> None:
    eager = context.context()
    eager._seed, eager._rng = state[:2]


class TensorFlowObjects(FrameworkObjects):
    """It adopts no generator. Those are variables, which a pipeline's threads draw from at any time."""

    packages = "tensorflow", "keras", "datasets"
    opaque_packages = ("tensorflow",)
    model_packages = "tensorflow", "keras", "transformers"

    def global_generators(self) -> Sources:
        return {"tensorflow": _GLOBAL_SEED}

    def fails_on_text(self, collate: object) -> bool:
        return package_of(type(collate)) == "transformers"

    def is_model(self, kind: type) -> bool:
        return hasattr(kind, "trainable_variables")

    def weight_ids(self, model: tf.Module) -> set[int]:
        return set(map(id, model.trainable_variables))

    def is_made_by_first_call(self, kind: type) -> bool:
        return hasattr(kind, "assign_add") or self.is_model(kind)


_GLOBAL_SEED = RandomSource(
    _state, _set_state, lambda seed: _set_state((seed, _OperationSeeds(seed))), is_storable=False
)
OBJECTS = TensorFlowObjects()


def adopt_loader(data: object) -> UserLoader | None:
    if isinstance(data, tf.data.Dataset):
        return DatasetPipeline(data)
    if hasattr(data, "on_epoch_end") and "keras" in sys.modules:
        return import_module("polytrain_keras.loading").adopt(data)
    return hub_streams.adopt(data)


class DatasetPipeline(UserLoader):
    is_pipeline = True

    def __init__(self, data: tf.data.Dataset) -> None:
        super().__init__(data)
        self.may_refill = False

    def is_endless(self) -> bool:
        return bool(self.data.cardinality() == tf.data.INFINITE_CARDINALITY)
