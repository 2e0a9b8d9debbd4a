"""A compiled Keras model with two outputs and sample weights, trained by Keras's `fit` and by the Trainer."""

import keras
import numpy as np
from sklearn.datasets import load_digits

from polytrain import Trainer

digits = load_digits()
x = (digits.data / 16).astype("float32")
y = {"digit": digits.target, "odd": (digits.target[:, None] % 2).astype("float32")}
weights = np.where(digits.target == 8, 3.0, 1.0).astype("float32")


def compiled():
    keras.utils.set_random_seed(0)
    pixels = keras.Input((64,))
    hidden = keras.layers.Dense(32, "tanh")(pixels)
    outputs = {
        "digit": keras.layers.Dense(10, "softmax")(hidden),
        "odd": keras.layers.Dense(1, "sigmoid")(hidden),
    }
    model = keras.Model(pixels, outputs)
    model.compile(
        keras.optimizers.SGD(0.1, momentum=0.9),
        loss={"digit": "sparse_categorical_crossentropy", "odd": "binary_crossentropy"},
        loss_weights={"digit": 1.0, "odd": 0.5},
        metrics={"digit": ["accuracy"]},
    )
    return model


theirs, ours = compiled(), compiled()
theirs.fit(x, y, sample_weight=weights, epochs=3, batch_size=64, shuffle=False, verbose=0)
result = Trainer(ours).fit((x, y, weights), epochs=3, batch_size=64, shuffle=False)

difference = max(np.abs(a - b).max() for a, b in zip(ours.get_weights(), theirs.get_weights(), strict=True))
print(
    f"accuracy {result.metrics['train/digit_accuracy']:.3f}, largest difference from Keras's fit {difference:.1e}"
)
