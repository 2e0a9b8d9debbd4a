"""A Trainer's step beside other loops: the same network, data, batch size and Adam, on a CPU."""

import pytest

from benchmarks import workloads
from benchmarks.timing import fit_rounds, interleave, timed

STEPS = 500


def on_torch(peer, net, data, batch_size, **options):
    import torch

    from benchmarks.peers import loops

    def batches():
        for x, y in workloads.shuffled_batches(*data, batch_size):
            yield torch.from_numpy(x).movedim(-1, 1), torch.from_numpy(y)

    def loss(net, batch):
        return torch.nn.functional.cross_entropy(net(batch[0]), batch[1])

    return getattr(loops, peer)(net, loss, batches, len(data[0]) // batch_size, **options)


@pytest.mark.parametrize(
    ("name", "peer", "options", "target"),
    [
        ("plain loop", "plain", {}, 0.9),
        ("loop with fused Adam", "plain", {"fused": True}, None),
        ("Ignite", "ignite", {}, None),
        ("Accelerate", "accelerate", {}, None),
        ("Lightning", "lightning", {}, 1 / 3.5),
    ],
)
def test_mlp_on_torch(record, name, peer, options, target):
    tn = pytest.importorskip("torch").nn
    data, net = workloads.data(STEPS, 32, 64), tn.Sequential(tn.Linear(64, 128), tn.ReLU(), tn.Linear(128, 10))
    ours = fit_rounds(workloads.trainer(workloads.mlp(), "torch"), data, 32, STEPS)
    record("MLP step, torch", name, interleave(ours, on_torch(peer, net, data, 32, **options), 21), target)


def on_tensorflow(peer, net, data, batch_size):
    import keras
    import tensorflow as tf

    optimizer, loss = keras.optimizers.Adam(1e-3), keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    steps = len(data[0]) // batch_size
    if peer == "Keras fit":
        net.compile(optimizer, loss)
        return timed(lambda: net.fit(*data, batch_size, verbose=0), steps)

    @tf.function(jit_compile="XLA" in peer)
    def step(x, y):
        with tf.GradientTape() as tape:
            value = loss(y, net(x, training=True))
        optimizer.apply(tape.gradient(value, net.trainable_variables), net.trainable_variables)

    return timed(lambda: [step(*batch) for batch in workloads.shuffled_batches(*data, batch_size)], steps)


@pytest.mark.parametrize(
    ("peer", "target"), [("plain loop", 0.5), ("loop with XLA", None), ("Keras fit", 1 / 3)]
)
def test_mlp_on_tensorflow(record, peer, target):
    keras, data = pytest.importorskip("tensorflow").keras, workloads.data(STEPS, 32, 64)
    net = keras.Sequential([keras.Input((64,)), keras.layers.Dense(128, "relu"), keras.layers.Dense(10)])
    ours = fit_rounds(workloads.trainer(workloads.mlp(), "tf"), data, 32, STEPS)
    record("MLP step, tf", peer, interleave(ours, on_tensorflow(peer, net, data, 32), 21), target)


@pytest.mark.parametrize(("peer", "target"), [("torchvision", None), ("torchvision, tuned by hand", 1.03)])
def test_resnet18_on_torch(record, peer, target):
    torch, torchvision = pytest.importorskip("torch"), pytest.importorskip("torchvision")
    data, net = workloads.data(6, 8, 96, 96, 3), torchvision.models.resnet18(num_classes=10)
    if target is None:
        net.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
        theirs = on_torch("plain", net, data, 8)
    else:
        theirs = on_torch("plain", net.to(memory_format=torch.channels_last), data, 8, fused=True)
    ours = fit_rounds(workloads.trainer(workloads.resnet18(), "torch"), data, 8, 6)
    record("ResNet-18 step, torch", peer, interleave(ours, theirs, 25), target)


def keras_resnet18():
    import keras

    from benchmarks.peers.by_hand_tf import block

    inputs = keras.Input((96, 96, 3))
    x = keras.layers.MaxPool2D(3, 2, "same")(block(inputs, 64, 7, strides=2))
    for width in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = width // x.shape[-1]
        y = block(block(x, width, 3, strides=stride), width, 3, relu=False)
        x = keras.layers.ReLU()(y + (x if stride == 1 else block(x, width, 1, relu=False, strides=2)))
    return keras.Model(inputs, keras.layers.Dense(10)(keras.layers.GlobalAveragePooling2D()(x)))


@pytest.mark.parametrize(("peer", "target"), [("Keras loop", 1.0), ("Keras loop with XLA", None)])
def test_resnet18_on_tensorflow(record, peer, target):
    pytest.importorskip("tensorflow")
    data = workloads.data(6, 8, 96, 96, 3)
    ours = fit_rounds(workloads.trainer(workloads.resnet18(), "tf"), data, 8, 6)
    record(
        "ResNet-18 step, tf", peer, interleave(ours, on_tensorflow(peer, keras_resnet18(), data, 8), 15), target
    )
