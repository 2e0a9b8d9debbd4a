"""A Trainer's step beside hand-written loops: the same network, data, batch size and Adam, on a CPU."""

import pytest

from benchmarks import workloads
from benchmarks.timing import fit_rounds, interleave, timed


def torch_loop(net, data, batch_size, **adam):
    import torch

    optimizer = torch.optim.Adam(net.parameters(), 1e-3, **adam)

    def epoch():
        for x, y in workloads.shuffled_batches(*data, batch_size):
            x = torch.from_numpy(x)
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(
                net(x.permute(0, 3, 1, 2) if x.ndim == 4 else x), torch.from_numpy(y)
            ).backward()
            optimizer.step()

    return timed(epoch, len(data[0]) // batch_size)


@pytest.mark.parametrize(
    ("peer", "adam", "target"), [("plain loop", {}, 1.0), ("loop with fused Adam", {"fused": True}, None)]
)
def test_mlp_on_torch(record, peer, adam, target):
    tn = pytest.importorskip("torch").nn
    data, net = workloads.data(500, 32, 64), tn.Sequential(tn.Linear(64, 128), tn.ReLU(), tn.Linear(128, 10))
    ours = fit_rounds(workloads.trainer(workloads.mlp(), "torch"), data, 32, 500)
    record("MLP step, torch", peer, interleave(ours, torch_loop(net, data, 32, **adam), 21), target)


def test_mlp_on_tensorflow(record):
    tf = pytest.importorskip("tensorflow")
    keras, data = tf.keras, workloads.data(500, 32, 64)
    net = keras.Sequential([keras.Input((64,)), keras.layers.Dense(128, "relu"), keras.layers.Dense(10)])
    optimizer, loss = keras.optimizers.Adam(1e-3), keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    @tf.function
    def step(x, y):
        with tf.GradientTape() as tape:
            value = loss(y, net(x, training=True))
        optimizer.apply(tape.gradient(value, net.trainable_variables), net.trainable_variables)

    def epoch():
        for x, y in workloads.shuffled_batches(*data, 32):
            step(x, y)

    ours = fit_rounds(workloads.trainer(workloads.mlp(), "tf"), data, 32, 500)
    record("MLP step, TensorFlow", "plain tf.function loop", interleave(ours, timed(epoch, 500), 21), 1.0)


def test_resnet18_on_torch(record):
    torch, torchvision = pytest.importorskip("torch"), pytest.importorskip("torchvision")
    data = workloads.data(6, 8, 96, 96, 3)
    net = torchvision.models.resnet18(num_classes=10).to(memory_format=torch.channels_last)
    ours = fit_rounds(workloads.trainer(workloads.resnet18(), "torch"), data, 8, 6)
    comparison = interleave(ours, torch_loop(net, data, 8, fused=True), 25)
    record("ResNet-18 step, torch", "torchvision, channels-last, fused", comparison, 1.05)
