"""The work that polytrain and its peers are both given."""

from itertools import islice

import numpy as np

from polytrain import Trainer, losses, nn, optim
from polytrain.data.loading.source import Reading, ReplicaLayout
from polytrain.data.sources import open_source
from polytrain.families.backbones import ResNet
from tests.support.models import Batches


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


def family(name, steps, **settings):
    """A recipe on made-up data, in its last phase, and some of its augmented batches."""
    from polytrain.families.assembly import Training
    from polytrain.families.loading import load_recipe

    fixed = {"pretrained": False, "data": {"synthetic": 32}, "eval": {"enabled": False}}
    fixed |= {"batch_size": load_recipe(name).config.batch_size}
    training = Training(load_recipe(name, fixed, {"masks": {"start": 0}} if "weak" in name else {}, settings))
    source = open_source(
        training.data, Reading("data", ReplicaLayout(), 0, np.dtype(np.float32), training.plan.batch_size)
    )
    return training, Batches(batch.shards[0][0][:2] for batch in islice(source.batches(0, 0, 0), steps))
