"""Keras models whose losses couple rows. As a script, it checks them on the backend that KERAS_BACKEND names."""

from contextlib import contextmanager
from unittest import mock

import keras
import numpy as np
from keras import layers, ops
from keras.src import ops as inner_ops

from polytrain import Trainer
from tests.support.models import assert_close


class Spread(layers.Layer):
    def call(self, x, training=None):
        if training:
            self.add_loss(0.1 * ops.sum(ops.var(x, axis=0)) + 0.01 * ops.sum(x))
        return x


class Reconstructing(keras.Sequential):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return ops.sqrt(ops.sum(ops.square(y_pred - x)))


class Remembering(keras.Model):
    """It leaves a result in an attribute and a metric, and calls a layer in its loss."""

    def __init__(self):
        super().__init__()
        self.first, self.spread = layers.Dense(4, "tanh"), Spread()
        self.judge, self.last = layers.Dense(3), layers.Dense(3)
        self.judge.build((None, 4))
        self.size = keras.metrics.Mean(name="size")
        self(np.zeros((2, 3), "float32"))

    def call(self, x, training=None):
        self.hidden = self.spread(self.first(x))
        outputs = self.last(self.hidden)
        self.size.update_state(ops.abs(outputs))
        return outputs

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        again = self.judge(ops.flip(self.hidden, 0))
        return super().compute_loss(x, y, y_pred * again) + ops.mean(ops.square(self.hidden))


def _centred(y_true, y_pred):
    return ops.square(y_pred - ops.mean(y_pred, axis=0) - y_true)[..., 0]


def _of_library_losses(y_true, y_pred):
    """Under a distribution strategy, both would divide by the number of replicas."""
    loss = keras.losses.MeanSquaredError()(y_true, y_pred)
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        loss += tf.nn.compute_average_loss(y_pred[:, 0])
    return loss


def _dense(*more, kind=keras.Sequential, **options):
    return kind([keras.Input((3,)), layers.Dense(4, "tanh", **options), *more, layers.Dense(3, "sigmoid")])


def _tagger():
    return keras.Sequential([keras.Input((3,)), layers.Embedding(4, 3, mask_zero=True), layers.Dense(1)])


def _attending():
    spread = Spread()
    spread.supports_masking = True
    x = spread(layers.Embedding(4, 3, mask_zero=True)(tokens := keras.Input((3,))))
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(1, 2)(x, x))
    return keras.Model(tokens, layers.Dense(3)(layers.GlobalAveragePooling1D()(x)))


MODELS = {
    "dice": (_dense, "dice"),
    "function": (lambda: _dense(kernel_regularizer="l2"), _centred),
    "loss object": (_dense, _of_library_losses),
    "add_loss": (lambda: _dense(Spread(), activity_regularizer="l1"), "mse"),
    "compute_loss": (lambda: _dense(kind=Reconstructing), None),
    "attribute": (Remembering, "mse"),
    "masked layers": (_attending, "mse"),
    "masked": (_tagger, lambda y_true, y_pred: _centred(y_true, y_pred)),
}


@contextmanager
def _rows_of_calls(dense):
    """Collects the rows that the layer computes on, below whatever splits it."""
    rows, matmul = [], inner_ops.matmul

    def noting(x, kernel):
        if kernel is dense.kernel:
            rows.append(x.shape[0])
        return matmul(x, kernel)

    with mock.patch.object(inner_ops, "matmul", noting):
        yield rows
    assert rows


def check(name, **options):
    """Two steps that are split end where those of Keras's `fit` do."""
    rng = np.random.default_rng(0)
    x, y = rng.integers(0, 4, (14, 3)).astype("float32"), rng.random((14, 3), "float32")
    y = y[..., None] if name == "masked" else y
    build, loss = MODELS[name]
    model, twin = build(), build()
    twin.set_weights(model.get_weights())
    for net in (model, twin):
        net.compile(
            keras.optimizers.SGD(0.1), loss, metrics=["mae"], jit_compile=False, run_eagerly=net is twin
        )
    expected = twin.fit(x, y, batch_size=8, shuffle=False, verbose=0).history
    trainer = Trainer(model, progress=False, device="cpu", **{"accumulate": 3} | options)
    with _rows_of_calls(model.layers[-1]) as rows:
        found = trainer.fit((x, y), epochs=1, batch_size=8, shuffle=False).metrics
    assert_close(dict(enumerate(model.get_weights())), dict(enumerate(twin.get_weights())), 2e-6)
    assert_close(
        {key: found[f"train/{key}"] for key in expected}, {key: expected[key][0] for key in expected}, 1e-5
    )
    # A graph is pruned of the pass that finds the masks.
    assert (8 in rows) == (trainer.program.accumulate == 1) or name == "masked"
    np.testing.assert_allclose(
        trainer.evaluate((x, y), batch_size=8)["loss"], twin.evaluate(x, y, batch_size=8, verbose=0)[0], 1e-5
    )


def check_dropout(model, weight):
    """The loss is linear in the weight, so its gradient tells which inputs were kept."""
    before, x = np.array(weight().numpy()), np.random.default_rng(0).normal(size=(8, 16))
    trainer = Trainer(
        model, loss=lambda outputs, _: ops.sum(outputs), optimizer=keras.optimizers.SGD(1.0), accumulate=4
    )
    loss = trainer.fit((x, x), steps=1, batch_size=8).metrics["train/loss"]
    np.testing.assert_allclose(np.sum(before * (before - weight().numpy())), loss, atol=1e-4)
    assert not np.isclose(loss, np.sum(x @ before), atol=1e-3)


def check_keras_dropout():
    model = keras.Sequential([keras.Input((16,)), layers.Dropout(0.5), layers.Dense(1, use_bias=False)])
    check_dropout(model, lambda: model.weights[0])


if __name__ == "__main__":
    for name in MODELS:
        check(name)
    check_keras_dropout()
