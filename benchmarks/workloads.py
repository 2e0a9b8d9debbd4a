"""The work that polytrain and its peers are both given."""

import numpy as np

from polytrain import Trainer, losses, nn, optim
from polytrain.families.backbones import ResNet


def data(batches, batch_size, *shape):
    rng = np.random.default_rng(0)
    return rng.normal(size=(batches * batch_size, *shape)).astype(np.float32), rng.integers(
        10, size=batches * batch_size
    )


def shuffled_batches(x, y, batch_size):
    """One epoch, as a hand-written loop over arrays would cut it."""
    for rows in np.random.default_rng().permutation(len(x)).reshape(-1, batch_size):
        yield x[rows], y[rows]


def mlp():
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))


def resnet18():
    return ResNet("resnet18", 10)


def trainer(model, backend, **options):
    options = {"loss": losses.CrossEntropy(), "optimizer": optim.Adam(1e-3), "device": "cpu"} | options
    return Trainer(model, backend=backend, progress=False, **options)
