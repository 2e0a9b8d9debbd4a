"""A torch model's step on TensorFlow, beside torch's own and a TensorFlow model that was written by hand. All use Adam."""

import time

import numpy as np
import pytest

from benchmarks import workloads
from benchmarks.test_step import keras_resnet18, on_tensorflow
from benchmarks.timing import Comparison, fit_rounds

STEPS, ROWS, ROUNDS, WORDS = 4, 8, 15, 1000


def torch_model(name):
    import timm
    import torch
    import transformers

    torch.manual_seed(0)
    if name == "BERT":
        sizes = {
            "hidden_size": 256,
            "num_hidden_layers": 4,
            "num_attention_heads": 4,
            "intermediate_size": 1024,
        }
        config = transformers.BertConfig(vocab_size=WORDS, max_position_embeddings=64, num_labels=10, **sizes)
        return transformers.BertForSequenceClassification(config)
    if name == "ViT-Tiny":
        return timm.create_model("vit_tiny_patch16_224", num_classes=10, img_size=128)
    return timm.create_model("resnet18", num_classes=10)


def keras_model(name):
    import keras
    from keras import layers, ops

    if name == "ResNet-18":
        return keras_resnet18()
    is_text = name == "BERT"
    width, heads, depth, rate = (256, 4, 4, 0.1) if is_text else (192, 3, 12, 0.0)

    class Positions(layers.Layer):
        def build(self, shape):
            self.first = None if is_text else self.add_weight((1, 1, width))
            self.table = self.add_weight((shape[1] + (not is_text), width))

        def call(self, x):
            return (x if is_text else ops.concatenate([self.first + 0 * x[:, :1], x], 1)) + self.table

    def attend(x):
        query, key, value = ops.unstack(
            layers.Reshape((-1, 3, heads, width // heads))(layers.Dense(3 * width)(x)), axis=2
        )
        query, key, value = (ops.transpose(heads, (0, 2, 1, 3)) for heads in (query, key, value))
        weights = layers.Dropout(rate)(
            ops.softmax(ops.matmul(query * (width // heads) ** -0.5, ops.swapaxes(key, 2, 3)))
        )
        return layers.Dense(width)(
            layers.Reshape((-1, width))(ops.transpose(ops.matmul(weights, value), (0, 2, 1, 3)))
        )

    def feed(x):
        return layers.Dense(width)(layers.Dense(4 * width, "gelu")(x))

    inputs = keras.Input((64,), dtype="int64") if is_text else keras.Input((128, 128, 3))
    embed = layers.Embedding(WORDS, width) if is_text else layers.Conv2D(width, 16, 16)
    x = Positions()(layers.Reshape((64, width))(embed(inputs)))
    x = layers.Dropout(rate)(layers.LayerNormalization()(x)) if is_text else x
    for part in (attend, feed) * depth:
        norm, drop = layers.LayerNormalization(), layers.Dropout(rate)
        x = norm(x + drop(part(x))) if is_text else x + part(norm(x))
    first = (
        layers.Dropout(rate)(layers.Dense(width, "tanh")(x[:, 0]))
        if is_text
        else layers.LayerNormalization()(x)[:, 0]
    )
    return keras.Model(inputs, layers.Dense(10)(first))


def data_for(name):
    """Images are channels-last."""
    side = 96 if name == "ResNet-18" else 128
    x, y = workloads.data(STEPS, ROWS, side, side, 3)
    return (np.random.default_rng(0).integers(WORDS, size=(len(y), 64)) if name == "BERT" else x), y


def loss(outputs, labels):
    import torch

    return torch.nn.functional.cross_entropy(getattr(outputs, "logits", outputs), labels)


def translated(name, compile):
    x, y = data_for(name)
    trainer = workloads.trainer(torch_model(name), "tf", loss=loss, compile=compile)
    return fit_rounds(
        trainer, (x if name == "BERT" else np.ascontiguousarray(np.moveaxis(x, -1, 1)), y), ROWS, STEPS
    )


def on_torch(name, compiles):
    """Tuned: channels-last, with fused Adam."""
    import torch

    from benchmarks.peers import loops

    def batches():
        for x, y in workloads.shuffled_batches(*data, ROWS):
            yield (
                torch.from_numpy(x) if name == "BERT" else torch.from_numpy(x).movedim(-1, 1),
                torch.from_numpy(y),
            )

    data, net = data_for(name), torch_model(name).train().to(memory_format=torch.channels_last)
    net = torch.compile(net) if compiles else net
    return loops.plain(net, lambda net, batch: loss(net(batch[0]), batch[1]), batches, STEPS, fused=True)


def started(make):
    """The rounds, and the seconds that making them and their first round took."""
    start = time.perf_counter()
    (rounds := make())()
    return rounds, time.perf_counter() - start


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("name", ["ResNet-18", "ViT-Tiny", "BERT"])
def test_translated_step(record, name):
    for library in ("torch", "tensorflow", "timm", "transformers"):
        pytest.importorskip(library)
    makers = {
        "plain": lambda: translated(name, None),
        "XLA": lambda: translated(name, True),
        "tuned torch": lambda: on_torch(name, False),
        "Keras loop with XLA": lambda: on_tensorflow("loop with XLA", keras_model(name), data_for(name), ROWS),
        "torch.compile": lambda: on_torch(name, True),
    }
    sides = {side: started(make) for side, make in makers.items()}
    # All five take turns.
    rounds = [{side: run() for side, (run, _) in sides.items()} for _ in range(ROUNDS)]

    def compared(ours, theirs):
        return Comparison.of(*([times[side] for times in rounds] for side in (ours, theirs)))

    record(f"{name}, translated", "tuned torch", compared("plain", "tuned torch"), 1.25)
    for peer, target in (("tuned torch", 0.85), ("Keras loop with XLA", 1.05), ("torch.compile", None)):
        record(f"{name}, translated, XLA", peer, compared("XLA", peer), target)
    starts = Comparison.of([sides["XLA"][1]], [sides["torch.compile"][1]])
    record(f"{name}, translated, XLA, time to start", "torch.compile", starts, unit="s")
