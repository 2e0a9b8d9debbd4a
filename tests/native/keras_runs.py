"""Runs of Keras models. Keras fixes its backend at import, so each backend runs these in a process of its own."""

import pickle
import sys
from pathlib import Path

import numpy as np

from polytrain import Trainer, metrics, optim
from tests.support.models import DEVICE, rows


def keras_model(dropout=0.0, norm=True):
    import keras

    layers = keras.layers
    first = layers.Dense(8, "tanh", kernel_regularizer=keras.regularizers.L2(0.01))
    middle = [*([layers.BatchNormalization()] if norm else []), layers.Dropout(dropout)]
    model, rng = (
        keras.Sequential([keras.Input((6,)), first, *middle, layers.Dense(3, name="head")]),
        np.random.default_rng(0),
    )
    for variable in model.trainable_variables:
        variable.assign(rng.normal(0.1, 0.4, variable.shape))
    return model


def keras_parts():
    import keras

    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.02, 20))
    return {"loss": keras.losses.SparseCategoricalCrossentropy(from_logits=True), "optimizer": optimizer}


def fit(steps=10, model=None, **options):
    model = model or keras_model()
    trainer = Trainer(
        model,
        metrics={"accuracy": metrics.Accuracy()},
        progress=False,
        **keras_parts() | {"device": DEVICE} | options,
    )
    result = trainer.fit(rows(), val=rows(9), steps=steps, batch_size=8, resume="out" in options)
    import keras

    held = {
        f"held {number}": keras.ops.convert_to_numpy(variable) for number, variable in enumerate(model.weights)
    }
    return (
        trainer.weights() | held | {key: value for key, value in result.metrics.items() if "train/" not in key}
    )


def with_polytrains_optimizer():
    return fit(optimizer=optim.AdamW(0.02, groups=[optim.Group("head.*", lr_scale=2)]))


def all_runs(folder):
    fit(4, keras_model(0.3), out=folder / "parts")
    return {
        "keras optimizer": fit(),
        "bf16": fit(precision="bf16"),
        "resumed": fit(model=keras_model(0.3), out=folder / "parts"),
        "whole": fit(model=keras_model(0.3)),
    }


if __name__ == "__main__":
    runs = all_runs(Path(sys.argv[1])) | {"polytrain optimizer": with_polytrains_optimizer()}
    Path(sys.argv[1], "result").write_bytes(pickle.dumps(runs))
