"""Keras models whose losses couple rows. As a script, it checks them on the backend that KERAS_BACKEND names."""

import keras
import numpy as np
from keras import layers, ops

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


def _centred(y_true, y_pred):
    return ops.square(y_pred - ops.mean(y_pred, axis=0) - y_true)[..., 0]


def _dense(*more, kind=keras.Sequential, **options):
    return kind([keras.Input((3,)), layers.Dense(4, "tanh", **options), *more, layers.Dense(3, "sigmoid")])


def _tagger():
    return keras.Sequential([keras.Input((3,)), layers.Embedding(4, 3, mask_zero=True), layers.Dense(1)])


MODELS = {
    "dice": (_dense, "dice"),
    "function": (lambda: _dense(kernel_regularizer="l2"), _centred),
    "add_loss": (lambda: _dense(Spread(), activity_regularizer="l1"), "mse"),
    "compute_loss": (lambda: _dense(kind=Reconstructing), None),
    "masked": (_tagger, lambda y_true, y_pred: _centred(y_true, y_pred)),
}


def check(name, **options):
    """Two steps that are split end where those of Keras's `fit` do."""
    rng = np.random.default_rng(0)
    x, y = rng.integers(0, 4, (14, 3)).astype("float32"), rng.random((14, 3), "float32")
    y = y[..., None] if name == "masked" else y
    build, loss = MODELS[name]
    model, twin = build(), build()
    twin.set_weights(model.get_weights())
    for each in (model, twin):
        each.compile(keras.optimizers.SGD(0.1), loss, metrics=["mae"], jit_compile=False)
    expected = twin.fit(x, y, batch_size=8, shuffle=False, verbose=0).history
    trainer = Trainer(model, progress=False, device="cpu", **{"accumulate": 3} | options)
    found = trainer.fit((x, y), epochs=1, batch_size=8, shuffle=False).metrics
    assert_close(dict(enumerate(model.get_weights())), dict(enumerate(twin.get_weights())), 2e-6)
    np.testing.assert_allclose(
        [found["train/loss"], found["train/mae"]], [*expected["loss"], *expected["mae"]], 1e-5
    )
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
