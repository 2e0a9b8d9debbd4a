"""Keras's layers take their state as under `load_weights`, and adapted ones keep what they had learnt."""

import numpy as np
import pytest

from polytrain import Trainer

pytest.importorskip("tensorflow")
keras = pytest.importorskip("keras")

X = np.random.default_rng(0).integers(50, 60, (16, 2)).astype("float32")


class Shift(keras.layers.Layer):
    """Its state is no variable."""

    shift = 0.0

    def adapt(self, x):
        self.shift = float(x.mean())

    def call(self, x):
        return x - self.shift

    def save_own_variables(self, store):
        store["shift"] = self.shift

    def load_own_variables(self, store):
        self.shift = float(store["shift"][...])


LAYERS = {
    "normalization": keras.layers.Normalization,
    "bins": lambda: keras.layers.Discretization(num_bins=3),
    "lookup": lambda: keras.layers.IntegerLookup(max_tokens=6),
    "own": Shift,
}


def model_for(kind, data):
    (layer := LAYERS[kind]()).adapt(data.astype("int64") if kind == "lookup" else data)
    inputs = keras.Input((2,))
    features = layer(keras.ops.cast(inputs, "int64") if kind == "lookup" else inputs)
    model = keras.Model(inputs, keras.layers.Dense(1)(keras.ops.cast(features, "float32")))
    model.compile(keras.optimizers.SGD(0.01), "mse")
    return model


@pytest.mark.parametrize("kind", LAYERS)
def test_loaded_and_resumed_model_preprocesses_as_the_trained_one(kind, tmp_path):
    trained, data = model_for(kind, X), (X, X[:, :1] - 55)
    trainer = Trainer(trained, out=tmp_path, progress=False)
    trainer.fit(data, steps=1)
    served = Trainer(model_for(kind, X - 40), progress=False)
    served.predict(X)
    served.load(tmp_path)
    np.testing.assert_allclose(served.predict(X), trained(X), atol=1e-5)
    Trainer(resumed := model_for(kind, X - 40), progress=False).fit(data, steps=2, resume=tmp_path)
    trainer.fit(data, steps=2)
    np.testing.assert_allclose(resumed(X), trained(X), atol=1e-5)
