"""A rule sees the weights of Keras's layers and of a `tf.Module` as it sees those of torch's."""

import numpy as np
import pytest

from polytrain import Trainer, nn, ops, optim
from tests.support.models import assert_close, images, make
from tests.support.places import python

MUON = optim.Muon(0.02, adjust_lr_fn="original")


def _portable():
    convolutions = [nn.Conv2d(2, 4, 3), nn.Conv2d(4, 8, 3, groups=4), nn.ConvTranspose2d(8, 3, 2)]
    return nn.Sequential(*convolutions, nn.Linear(3, 7), nn.Tanh(), nn.Linear(7, 4))


def _loss(outputs, targets):
    return ops.mean(ops.square(outputs - 1))


def _trained(trainer):
    trainer.fit(images(16), steps=5, batch_size=8)
    return trainer.weights()


def _in_keras_order(weights):
    def stored(name, weight):
        if name == "1.weight":
            return weight.reshape(4, 2, 3, 3).transpose(2, 3, 0, 1)
        return weight.transpose(2, 3, 1, 0) if weight.ndim == 4 else weight.T

    return [stored(name, weight) for name, weight in weights.items()]


def _compare_keras_with_portable(backend):
    import keras

    options = {"loss": _loss, "optimizer": MUON, "metrics": {}}
    portable, layers = make(backend, _portable(), **options), keras.layers
    model = keras.Sequential(
        [
            keras.Input((8, 8, 2)),
            layers.Conv2D(4, 3),
            layers.DepthwiseConv2D(3, depth_multiplier=2),
            layers.Conv2DTranspose(3, 2),
            layers.Dense(7, "tanh"),
            # As in attention, the kernel and the bias have two axes of outputs.
            layers.EinsumDense("abcd,def->abcef", (5, 5, 2, 2), bias_axes="ef"),
        ]
    )
    for variable, value in zip(model.weights, _in_keras_order(portable.weights()), strict=True):
        variable.assign(value.reshape(variable.shape))
    found = _trained(make(backend, model, **options))
    expected = zip(found, _in_keras_order(_trained(portable)), strict=True)
    assert_close(found, {name: value.reshape(found[name].shape) for name, value in expected}, 1e-4)


@pytest.mark.slow
def test_muon_trains_a_keras_model_as_it_trains_the_same_portable_one(backend):
    pytest.importorskip("tensorflow")
    if backend == "tf":
        return _compare_keras_with_portable(backend)
    # Keras fixes its backend at import.
    code = f"from {__name__} import _compare_keras_with_portable as compare; compare('torch')"
    python("-c", code, KERAS_BACKEND="torch")


def test_muon_trains_a_tf_module_as_it_trains_the_same_portable_one():
    tf = pytest.importorskip("tensorflow")
    options = {"loss": _loss, "optimizer": MUON, "precision": "fp64", "progress": False}
    portable = Trainer(nn.Conv2d(2, 4, 3, bias=False), backend="tf", **options)

    class Convolution(tf.Module):
        def __init__(self):
            self.kernel = tf.Variable(portable.weights()["weight"].transpose(2, 3, 1, 0))

        def __call__(self, x):
            return tf.nn.conv2d(x, self.kernel, 1, "VALID")

    found = _trained(Trainer(Convolution(), **options))["kernel"]
    np.testing.assert_allclose(found.transpose(3, 2, 0, 1), _trained(portable)["weight"], atol=1e-10)
