"""A Trainer's step on two replicas beside hand-written loops on the same engine. Each runs in processes of its own."""

from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from multiprocessing import get_context

import pytest

from benchmarks import workloads
from benchmarks.timing import fit_rounds, interleave, timed
from polytrain import launch, nn

STEPS, BATCH, ROUNDS = 10, 32, 25
WIDTHS = (3, 32, 64, 128)


def convnet():
    """Three stages of convolution, batch norm, ReLU and pooling on 32x32 images."""
    stages = []
    for inputs, outputs in pairwise(WIDTHS):
        stages += [
            nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
            nn.MaxPool2d(2),
        ]
    return nn.Sequential(*stages, nn.Flatten(), nn.Linear(WIDTHS[-1] * 16, 10))


def _ddp():
    import torch
    from torch import nn as tn

    data = workloads.data(STEPS, BATCH, 32, 32, 3)
    trainer = workloads.trainer(convnet(), "torch")
    stages = []
    for inputs, outputs in pairwise(WIDTHS):
        stages += [
            tn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
            tn.BatchNorm2d(outputs),
            tn.ReLU(True),
            tn.MaxPool2d(2),
        ]
    net = tn.Sequential(*stages, tn.Flatten(), tn.Linear(WIDTHS[-1] * 16, 10)).to(
        memory_format=torch.channels_last
    )
    ddp = tn.parallel.DistributedDataParallel(net, gradient_as_bucket_view=True)
    optimizer = torch.optim.Adam(ddp.parameters(), 1e-3, fused=True)
    share = [array[trainer.strategy.rank :: 2].copy() for array in data]

    def epoch():
        for x, y in workloads.shuffled_batches(*share, BATCH // 2):
            optimizer.zero_grad()
            tn.functional.cross_entropy(
                ddp(torch.from_numpy(x).permute(0, 3, 1, 2)), torch.from_numpy(y)
            ).backward()
            optimizer.step()

    return interleave(fit_rounds(trainer, data, BATCH, STEPS), timed(epoch, STEPS), ROUNDS)


def _mirrored():
    data = workloads.data(STEPS, BATCH, 32, 32, 3)
    trainer = workloads.trainer(convnet(), "tf", strategy="mirrored:2")
    import tensorflow as tf

    keras, engine = tf.keras, trainer.strategy.engine
    with engine.scope():
        stages = [keras.Input((32, 32, 3))]
        for width in WIDTHS[1:]:
            convolution = keras.layers.Conv2D(width, 3, padding="same", use_bias=False)
            stages += [
                convolution,
                keras.layers.BatchNormalization(),
                keras.layers.ReLU(),
                keras.layers.MaxPool2D(),
            ]
        net, optimizer = (
            keras.Sequential([*stages, keras.layers.Flatten(), keras.layers.Dense(10)]),
            keras.optimizers.Adam(1e-3),
        )
        optimizer.build(net.trainable_variables)

    def on_replica(x, y):
        with tf.GradientTape() as tape:
            each = tf.nn.sparse_softmax_cross_entropy_with_logits(y, net(x, training=True))
            loss = tf.nn.compute_average_loss(each, global_batch_size=BATCH)
        optimizer.apply(tape.gradient(loss, net.trainable_variables), net.trainable_variables)

    step = tf.function(lambda batches: engine.run(on_replica, next(batches)))
    dataset = (
        tf.data.Dataset.from_tensor_slices(data)
        .shuffle(len(data[0]))
        .repeat()
        .batch(BATCH, drop_remainder=True)
    )
    batches = iter(engine.experimental_distribute_dataset(dataset))

    def epoch():
        for _ in range(STEPS):
            step(batches)

    return interleave(fit_rounds(trainer, data, BATCH, STEPS), timed(epoch, STEPS), ROUNDS)


def test_two_replicas_on_torch(record):
    pytest.importorskip("torch")
    record("convnet step, 2 replicas, torch", "hand-written DDP loop", launch(_ddp, nproc=2), 1.05)


def test_two_replicas_on_tensorflow(record):
    pytest.importorskip("tensorflow")
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        record(
            "convnet step, 2 replicas, TF", "hand-written Mirrored loop", pool.submit(_mirrored).result(), 1.05
        )
