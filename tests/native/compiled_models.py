"""Compiled Keras models of different kinds, each with data and the arguments of `fit`."""

import keras
import numpy as np
from keras import layers, ops

from polytrain import Trainer

ROWS, BATCH = 20, 8
rng = np.random.default_rng(0)
X, WEIGHTS = rng.normal(size=(ROWS, 4)).astype("float32"), rng.uniform(0, 2, ROWS).astype("float32")
LABELS, VALUES = rng.integers(0, 3, ROWS), rng.normal(size=(ROWS, 2)).astype("float32")
TOKENS = rng.integers(1, 9, (ROWS, 5)) * (np.arange(5) < rng.integers(1, 6, (ROWS, 1)))


class Batches(keras.utils.PyDataset):
    def __init__(self, *parts):
        super().__init__()
        self.parts = parts

    def __len__(self):
        return -(-ROWS // BATCH)

    def __getitem__(self, index):
        return keras.tree.map_structure(lambda array: array[index * BATCH : (index + 1) * BATCH], self.parts)


def classifier():
    """Arrays, class weights, a regulariser, and metrics by name."""
    model = keras.Sequential([keras.Input((4,)), layers.Dense(3, "softmax", kernel_regularizer="l2")])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["acc"], weighted_metrics=["acc"])
    return model, (X, LABELS), {"class_weight": {0: 3.0, 2: 0.5}}


def two_heads():
    """Named inputs and outputs, loss weights, and sample weights for each output."""
    a, b = keras.Input((4,), name="a"), keras.Input((2,), name="b")
    hidden = layers.Dense(4, "tanh")(layers.Concatenate()([a, b]))
    outputs = {"value": layers.Dense(2)(hidden), "flag": layers.Dense(1, "sigmoid")(hidden)}
    model = keras.Model({"a": a, "b": b}, outputs)
    model.compile(
        keras.optimizers.SGD(0.1, momentum=0.9),
        {"value": keras.losses.Huber(reduction="mean_with_sample_weight"), "flag": "binary_crossentropy"},
        loss_weights={"value": 0.3, "flag": 2.0},
        metrics={"value": ["mae", keras.metrics.R2Score()]},
        weighted_metrics={"flag": [keras.metrics.AUC(name="auc")]},
    )
    targets = {"value": VALUES, "flag": (LABELS[:, None] > 0).astype("float32")}
    return model, Batches({"a": X, "b": -VALUES}, targets, {"value": WEIGHTS, "flag": 2 - WEIGHTS}), {}


def listed_heads():
    """Lists of outputs and losses, one of which has no weight, and an optimizer that accumulates."""
    inputs = keras.Input((4,))
    model = keras.Model(inputs, [layers.Dense(2, name="first")(inputs), layers.Dense(3, name="second")(inputs)])
    model.compile(
        keras.optimizers.RMSprop(0.01, gradient_accumulation_steps=2),
        ["mse", keras.losses.SparseCategoricalCrossentropy(from_logits=True)],
        loss_weights=[0.0, 1.0],
        metrics=[["mae"], ["accuracy"]],
    )
    return model, (X, [VALUES, LABELS], [WEIGHTS, 2 - WEIGHTS]), {}


def tagger():
    """Padded text with a mask, and a weight for each token."""
    stack = [keras.Input((None,), dtype="int32"), layers.Embedding(9, 4, mask_zero=True), layers.Dense(3)]
    model, loss = keras.Sequential(stack), keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.5), loss, metrics=["accuracy"], weighted_metrics=["accuracy"])
    return model, (TOKENS, TOKENS % 3, (1 + TOKENS % 2).astype("float32")), {}


class Reconstruct(layers.Layer):
    def __init__(self):
        super().__init__()
        self.code, self.decode = layers.Dense(2, "tanh"), layers.Dense(4)
        self.size = keras.metrics.Mean(name="size")

    def call(self, x):
        code = self.code(x)
        self.size.update_state(ops.abs(code))
        self.add_loss(ops.mean(ops.square(self.decode(code) - x)))
        return code


def autoencoder():
    """No targets: the only loss is added by a layer, which has a metric of its own."""
    model = keras.Sequential([keras.Input((4,)), Reconstruct()])
    model.compile(keras.optimizers.AdamW(keras.optimizers.schedules.CosineDecay(0.05, 6)))
    return model, X, {}


class WithTerm(keras.Sequential):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return super().compute_loss(x, y, y_pred, sample_weight) + ops.mean(
            y_pred * x[:, :2] * sample_weight[:, None]
        )


def own_loss():
    """The model overrides `compute_loss`."""
    model = WithTerm(
        [keras.Input((4,)), layers.Dense(2, activity_regularizer="l1"), layers.BatchNormalization()]
    )
    model.compile("sgd", "mse", metrics=["mae"])
    return model, (X, VALUES, WEIGHTS), {}


KINDS = {kind.__name__: kind for kind in (classifier, two_heads, listed_heads, tagger, autoencoder, own_loss)}


def made(kind):
    keras.utils.set_random_seed(0)
    return KINDS[kind]()


def by_keras(kind):
    """The weights after two epochs of Keras's own `fit`, and what it logged, under polytrain's keys."""
    model, data, options = made(kind)
    if isinstance(data, Batches):
        options |= {"x": data, "validation_data": data}
    elif isinstance(data, tuple):
        options |= dict(
            zip(("x", "y", "sample_weight"), data, strict=False), validation_data=data, batch_size=BATCH
        )
    else:
        options |= {"x": data, "validation_data": (data,), "batch_size": BATCH}
    # In a graph, Keras weighs a batch in an output's loss by its rows only if it was traced for that size.
    model.run_eagerly = True
    history = model.fit(**options, epochs=2, shuffle=False, verbose=0).history
    names = {
        key: key.replace("val_", "val/", 1) if key.startswith("val_") else f"train/{key}" for key in history
    }
    return model.get_weights(), [
        {names[key]: values[epoch] for key, values in history.items()} for epoch in range(2)
    ]


def by_polytrain(kind, **settings):
    model, data, options = made(kind)
    trainer = Trainer(model, device="cpu", progress=False, **settings)
    history = trainer.fit(data, val=data, epochs=2, batch_size=BATCH, shuffle=False, **options).history
    return model.get_weights(), history


def assert_same(found, expected):
    for ours, theirs in zip(found[0], expected[0], strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5)
    for ours, theirs in zip(found[1], expected[1], strict=True):
        for key, value in theirs.items():
            np.testing.assert_allclose(ours[key], value, rtol=1e-5, atol=1e-5, err_msg=key)


def compare(kinds, **settings):
    for kind in kinds:
        assert_same(by_polytrain(kind, **settings), by_keras(kind))


def compare_replicas():
    """In a process that has not used TensorFlow yet, so that its CPU can be split."""
    import tensorflow as tf

    from polytrain_tf.strategies import Mirrored

    halves = [tf.config.LogicalDeviceConfiguration()] * 2
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], halves)
    for kind in ("listed_heads", "tagger", "autoencoder"):
        assert_same(by_polytrain(kind, strategy=Mirrored(2)), by_keras(kind))
