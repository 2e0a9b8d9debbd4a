"""Starts a classifier's head from logistic regression on the pretrained features (Kumar et al., 2022).

The gradients of a random head would distort those features in the first steps.
"""

import sys
from functools import partial

import numpy as np

from polytrain.data import Subset
from polytrain.distributed.replicas import on_chief
from polytrain.families.classification.config import ClassificationConfig
from polytrain.families.classification.network import FEATURES
from polytrain.families.common.data import evaluation_loader
from polytrain.families.common.lifecycle import Lifecycle
from polytrain.trainer import Trainer

MOST_SAMPLES = 4096
# Strong, so that the head is no surer than the fine-tuned one will be. It is for features of unit variance.
_PENALTY = 100.0
_ITERATIONS = 100


class ProbingLifecycle(Lifecycle):
    config: ClassificationConfig

    def start(self, trainer: Trainer) -> None:
        if self.config.head_init != "linear_probe":
            return
        samples, counts = Subset(self.data.training_samples, MOST_SAMPLES), self.data.label_counts
        labels = np.zeros(counts.shape[0], int)
        labels[counts.samples] = counts.labels
        if trainer.progress and trainer.strategy.rank == 0:
            print(f"Fitting the head to the features of {len(samples):,} images.", file=sys.stderr, flush=True)
        phase, trainer.state.phase = trainer.state.phase, FEATURES
        try:
            features = trainer.predict(evaluation_loader(self.data, samples))
        finally:
            trainer.state.phase = phase
        if np.isfinite(features).all():
            fit = partial(logistic_regression, features, labels[samples.indices], len(self.data.classes))
            weight, bias = on_chief(trainer.strategy, fit)
            trainer.load({"head.weight": weight, "head.bias": bias}, strict=False)


def logistic_regression(
    features: np.ndarray, labels: np.ndarray, classes: int
) -> tuple[np.ndarray, np.ndarray]:
    """The weight and the bias. Nesterov's method takes a fixed number of steps, so rounding cannot change its path."""
    mean = features.mean(0, dtype=np.float64)
    scale = float(np.sqrt(np.mean((features - mean) ** 2))) or 1.0
    x, targets = (features - mean) / scale, np.eye(classes)[labels]
    largest = max(float(np.linalg.eigvalsh(x.T @ x)[-1]), 1.0)
    # A large constant makes the bias learn as fast as any weight.
    constant = np.sqrt(largest / len(x))
    x, curvature = np.column_stack([x, np.full(len(x), constant)]), largest / 2 + _PENALTY
    momentum = 1 - 2 / (1 + np.sqrt(curvature / _PENALTY))
    weights = ahead = np.zeros((x.shape[1], classes))
    for _ in range(_ITERATIONS):
        logits = x @ ahead
        odds = np.exp(logits - logits.max(1, keepdims=True))
        gradient = x.T @ (odds / odds.sum(1, keepdims=True) - targets)
        gradient[:-1] += _PENALTY * ahead[:-1]
        weights, before = ahead - gradient / curvature, weights
        ahead = weights + momentum * (weights - before)
    weight = weights[:-1].T / scale
    return weight, constant * weights[-1] - weight @ mean
