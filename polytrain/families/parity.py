"""Trains a recipe on every backend side by side, and finds the first tensor that differs."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from polytrain import backends, nn
from polytrain.families.assembly import Training
from polytrain.families.common.recipe import Recipe
from polytrain.nn.module import walk
from polytrain.nn.translated import Translated
from polytrain.trainer import Trainer
from polytrain.utils import tree

TOLERANCES = {"fp64": 1e-9, "fp32": 1e-4, "fp16": 0.05, "bf16": 0.05}


class StageDifference(NamedTuple):
    stage: str
    largest: float
    first_different: str | None
    """The first tensor, in the order of the model, that differs by more than the tolerance."""


def compare(recipe: Recipe, steps: int, tolerance: float) -> Iterator[StageDifference]:
    """Stops after the first stage with a difference."""
    training = Training(recipe)
    # Dropout's masks differ between backends.
    for _, layer in walk(training.network):
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0
        elif isinstance(layer, Translated):
            layer.remove_dropout()
    names = [backends.choose(name) for name in backends.adapters()]
    trainers = [training.trainer(backend=name, progress=False) for name in names]
    for results in zip(*(_stages(training, trainer, steps) for trainer in trainers), strict=True):
        (stage, reference), *others = results
        gaps = {name: max(_gap(value, other[name]) for _, other in others) for name, value in reference.items()}
        first = next((name for name, gap in gaps.items() if gap > tolerance), None)
        yield StageDifference(stage, max(gaps.values()), first)
        if first is not None:
            return


def _stages(training: Training, trainer: Trainer, steps: int) -> Iterator[tuple[str, Mapping[str, np.ndarray]]]:
    rows = [training.data.data[index] for index in range(min(2, training.plan.length))]

    def outputs() -> dict[str, np.ndarray]:
        return {f"output {number}": leaf for number, leaf in enumerate(tree.leaves(trainer.predict(rows)))}

    yield "initial weights", trainer.weights()
    yield "initial outputs", outputs()
    for step in range(1, steps + 1):
        result = trainer.fit(training.data, steps=step, **training.batching)
        losses = {key: np.array(value) for key, value in result.metrics.items() if key.startswith("train/loss")}
        yield f"step {step}", losses | trainer.weights()
    yield "final outputs", outputs()


def _gap(a: np.ndarray, b: np.ndarray) -> float:
    """The largest difference, relative to the tensor's largest value where that is over 1. NaN differs."""
    gap = float(np.abs(a - b).max() / max(1.0, np.abs(a).max()))
    return np.inf if np.isnan(gap) else gap
