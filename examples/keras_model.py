"""A Keras 3 model, on the framework that KERAS_BACKEND names: `KERAS_BACKEND=torch python examples/keras_model.py`."""

import keras
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from polytrain import Trainer, metrics

digits = load_digits()
x, x_val, y, y_val = train_test_split(digits.data / 16, digits.target, random_state=0)

keras.utils.set_random_seed(0)
model = keras.Sequential([keras.layers.Dense(64, "relu"), keras.layers.Dropout(0.1), keras.layers.Dense(10)])
trainer = Trainer(
    model,
    loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    optimizer=keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.02, 200)),
    metrics={"accuracy": metrics.Accuracy()},
    out=f"runs/keras-{keras.backend.backend()}",
)
result = trainer.fit((x, y), val=(x_val, y_val), epochs=4, resume=True)
print(f"accuracy {result.metrics['val/accuracy']:.3f}")
