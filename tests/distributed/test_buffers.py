"""Every replica starts each step with the chief's buffers."""

from unittest import mock

import numpy as np
import pytest

from polytrain import Trainer, losses, nn, optim
from tests.distributed.engines import run_on
from tests.support.models import assert_close, assert_identical

X = np.random.default_rng(0).normal(size=(24, 3))
Y = X[:, :1] * 2
LARGE = 2**16


def _by_hand(replicas=2, steps=6):
    """Each replica moves the chief's centre by its own rows, and the chief's result is kept."""
    weight, centre = np.ones((3, 1)), np.zeros(3)
    for step in range(steps):
        rows = np.array_split(np.arange(8) + step % 3 * 8, replicas)
        centres = [0.5 * centre + X[part].mean(0) for part in rows]
        inputs = np.concatenate([X[part] - moved for part, moved in zip(rows, centres, strict=True)])
        weight = weight - 0.1 * 2 * inputs.T @ (inputs @ weight - Y[np.concatenate(rows)]) / 8
        centre = centres[0]
    return weight


def _torch_model(kind):
    import torch

    class Centred(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(3, 1, dtype=torch.float64))
            rows = LARGE if "large" in kind else 1
            self.register_buffer("centre", torch.zeros(rows, 3, dtype=torch.float64), kind != "unsaved")
            self.register_buffer("mask", torch.ones(LARGE * 2))
            self.register_buffer("seen", torch.zeros(0))
            self.register_buffer("cache", None, persistent=False)

        def forward(self, x):
            if self.training:
                moved = 0.5 * self.centre + x.mean(0)
                if "assigned" in kind:
                    self.centre = moved
                else:
                    (self.centre.data if "data" in kind else self.centre).copy_(moved)
            if kind == "growing":
                self.seen = torch.cat([self.seen, x[x > 0]])
                self.cache = torch.zeros(int((x > 0).sum()))
            return (x - self.centre[0]) @ self.weight * self.mask[0]

    return Centred()


def _keras_model():
    import keras

    class Centred(keras.Model):
        def __init__(self):
            super().__init__(dtype="float64")
            self.weight = self.add_weight((3, 1), "ones", name="weight")
            self.centre = self.add_weight((3,), "zeros", trainable=False, name="centre")
            self.count = self.add_weight((), "zeros", "int32", trainable=False, name="count")
            self.table = self.add_weight((LARGE,), "ones", trainable=False, name="table")

        def call(self, x, training=False):
            if training:
                self.centre.assign(0.5 * self.centre + keras.ops.mean(x, 0))
                self.count.assign_add(1)
            return keras.ops.matmul(x - self.centre, self.weight) * self.table[0]

    return Centred()


def _module():
    import tensorflow as tf

    class Centred(tf.Module):
        def __init__(self):
            self.weight = tf.Variable(np.ones((3, 1)))
            self.centre = tf.Variable(np.zeros(3), trainable=False)

        def __call__(self, x, training):
            moved = self.centre
            if training:
                self.centre.assign(moved := 0.5 * self.centre + tf.reduce_mean(x, 0))
            return (x - moved) @ self.weight

    return Centred()


def _fitted(model, strategy, steps=6, out=None):
    options = {"strategy": strategy, "precision": "fp64", "progress": False, "out": out}
    trainer = Trainer(model, loss=losses.MSE(), optimizer=optim.SGD(0.1), **options)
    trainer.fit((X, Y), steps=steps, batch_size=8, shuffle=False, resume=bool(out))
    return trainer


def _weight(trainer):
    return next(value for name, value in trainer.weights().items() if name.endswith("weight"))


KINDS = ["in place", "assigned", "unsaved", "growing", "large", "large data", "large assigned"]


def _on_torch(backend, strategy, folder):
    from polytrain_torch.strategies import shared_buffers

    found = {kind: _weight(_fitted(_torch_model(kind), strategy)) for kind in KINDS}
    with mock.patch.object(shared_buffers, "send", wraps=shared_buffers.send) as send:
        trainer = _fitted(_torch_model("in place"), strategy)
    if type(trainer.strategy).__name__ == "DDP":
        found["fsdp"] = _weight(_fitted(_torch_model("assigned"), "fsdp"))
    masks = sum(len(buffer) == LARGE * 2 for call in send.call_args_list for buffer in call.args[0])
    _fitted(_torch_model("in place"), strategy, 2, folder / "run")
    resumed, unbroken = (_fitted(_torch_model("in place"), strategy, 6, out) for out in (folder / "run", None))
    return found, masks, resumed.weights(), unbroken.weights()


@pytest.mark.parametrize("engine", ["ddp", "horovod"])
@pytest.mark.processes
def test_torch_replicas_follow_the_chiefs_buffers_however_they_change(engine, tmp_path):
    for found, masks, resumed, unbroken in run_on(engine, 2, _on_torch, tmp_path):
        assert_close(found, dict.fromkeys(found, _by_hand()), 1e-12)
        assert masks <= 2  # of six steps: DDP's trial pass writes it back once
        assert_identical(resumed, unbroken)


def _on_tensorflow(backend, strategy, folder):
    Trainer(nn.Linear(3, 1), loss=losses.MSE(), backend="tf", strategy=strategy)
    trainers = {"keras": _fitted(_keras_model(), strategy), "module": _fitted(_module(), strategy)}
    sent = trainers["keras"].strategy._step.replica._buffers._written
    return {name: _weight(trainer) for name, trainer in trainers.items()}, sent


@pytest.mark.parametrize("engine", ["mirrored", pytest.param("multi-worker", marks=pytest.mark.slow)])
@pytest.mark.processes
def test_tensorflow_replicas_follow_the_chiefs_variables(engine, tmp_path):
    for found, sent in run_on(engine, 2, _on_tensorflow, tmp_path):
        assert_close(found, dict.fromkeys(found, _by_hand()), 1e-12)
        assert {name.rpartition(".")[2] for name in sent} == {"centre", "count"}


def _torch_part(backend, strategy, folder):
    import torch

    torch.manual_seed(0)
    layers = torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1)
    part = nn.from_torch(torch.nn.Sequential(*layers))
    model = part if strategy == "single" else nn.sync_batch_norm(part)
    options = {"backend": backend, "strategy": strategy, "precision": "fp64", "progress": False}
    trainer = Trainer(model, loss=losses.MSE(), optimizer=optim.SGD(0.1), **options)
    trainer.fit((X, Y), steps=3, batch_size=7)
    return trainer.weights()


@pytest.mark.parametrize("engine", ["ddp", pytest.param("mirrored", marks=pytest.mark.slow)])
def test_batch_norm_of_a_torch_part_is_synchronised(engine, tmp_path):
    pytest.importorskip("torch")
    for weights in run_on(engine, 2, _torch_part, tmp_path):
        assert_close(weights, _torch_part("torch", "single", tmp_path), 1e-9)
