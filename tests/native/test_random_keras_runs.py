"""Random Keras models, losses, optimizers, freezing and data, beside Keras's own `fit`."""

import tempfile
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest

from polytrain import Trainer
from polytrain.utils import seeding
from tests.native.random_runs import assert_equal_or_refused

tf = pytest.importorskip("tensorflow")
keras = pytest.importorskip("keras")
layers, optimizers = keras.layers, keras.optimizers

WIDTH, ROWS, LENGTH, BATCH = 4, 10, 3, 4
REASONS = ("compares each row with every other", "no parameter to train")


class Penalised(layers.Layer):
    supports_masking = True

    def call(self, x):
        self.add_loss(0.1 * keras.ops.mean(x**2))
        return x


BLOCKS = {
    "dense": lambda: layers.Dense(WIDTH, "tanh"),
    "regularised": lambda: layers.Dense(WIDTH, kernel_regularizer="l1", bias_regularizer="l2"),
    "active": lambda: layers.Dense(WIDTH, activity_regularizer="l2"),
    "constrained": lambda: layers.Dense(WIDTH, kernel_constraint="non_neg"),
    "batch norm": lambda: layers.BatchNormalization(momentum=0.7, epsilon=0.1),
    "layer norm": lambda: layers.LayerNormalization(epsilon=0.1),
    "spectral norm": lambda: layers.SpectralNormalization(layers.Dense(WIDTH)),
    "dropout": lambda: layers.Dropout(0.3),
    "penalised": Penalised,
}


class Lopsided(keras.Loss):
    def call(self, y_true, y_pred):
        return keras.ops.mean(keras.ops.relu(y_true - y_pred) + 0.1 * y_pred**2, -1)


def lopsided(y_true, y_pred):
    return Lopsided().call(y_true, y_pred)


sparse = partial(keras.losses.SparseCategoricalCrossentropy, from_logits=True)

# The kind of targets, and what makes the loss.
LOSSES = {
    "sparse": ("labels", sparse),
    "ignoring": ("labels", partial(sparse, ignore_class=2)),
    "summed": ("labels", partial(sparse, reduction="sum")),
    "by weights": ("labels", partial(sparse, reduction="mean_with_sample_weight")),
    "smoothed": ("shares", partial(keras.losses.CategoricalCrossentropy, True, 0.1)),
    "focal": ("shares", partial(keras.losses.BinaryFocalCrossentropy, from_logits=True)),
    "unreduced": ("shares", partial(keras.losses.Huber, reduction=None)),
    "keras function": ("shares", lambda: keras.losses.mean_squared_error),
    "subclass": ("shares", Lopsided),
    "function": ("shares", lambda: lopsided),
    "column": ("values", keras.losses.MeanSquaredError),
    "column function": ("values", lambda: lopsided),
}

OPTIMIZERS = {
    "sgd": lambda: optimizers.SGD(0.03, 0.9, nesterov=True),
    "scheduled": lambda: optimizers.Adam(optimizers.schedules.CosineDecay(0.03, 6), epsilon=1e-2),
    "decaying": lambda: optimizers.AdamW(0.02, 0.1, epsilon=1e-2),
    "clipping": lambda: optimizers.RMSprop(0.01, epsilon=1e-3, global_clipnorm=0.5),
    "averaging": lambda: optimizers.SGD(0.05, use_ema=True, ema_momentum=0.5),
    "accumulating": lambda: optimizers.SGD(0.05, gradient_accumulation_steps=2),
    "scaling": lambda: optimizers.LossScaleOptimizer(optimizers.SGD(0.05), initial_scale=8),
}


class Plan(NamedTuple):
    has_tokens: bool
    """Whether the inputs are padded sequences, which an embedding masks."""
    blocks: list
    frozen: list
    loss: str
    optimizer: str
    data: str
    compile: bool | None
    restarts: bool
    """Whether the second epoch is a resume, with all objects made again."""


def draw_plan(rng):
    has_tokens, blocks = rng.random() < 0.5, rng.choices(list(BLOCKS), k=rng.randint(1, 3))
    # Keras's own fit fails on these.
    unfit = {
        "column": has_tokens,
        "column function": has_tokens,
        "unreduced": bool({"regularised", "active", "penalised"} & set(blocks)),
    }
    return Plan(
        has_tokens,
        blocks,
        [rng.random() < 0.3 for _ in blocks],
        rng.choice([name for name in LOSSES if not unfit.get(name)]),
        rng.choice(list(OPTIMIZERS)),
        rng.choice(["arrays", "tf.data"]),
        rng.choice([None, False]),
        rng.random() < 0.5,
    )


def make_parts(plan):
    keras.utils.set_random_seed(0)
    kind, make_loss = LOSSES[plan.loss]
    blocks = [BLOCKS[name]() for name in plan.blocks]
    start = [keras.Input((WIDTH,))]
    if plan.has_tokens:
        start = [keras.Input((LENGTH,), dtype="int64"), layers.Embedding(5, WIDTH, mask_zero=True)]
    model = keras.Sequential([*start, *blocks, layers.Dense(1 if kind == "values" else 3)])
    for block, is_frozen in zip(blocks, plan.frozen, strict=True):
        block.trainable = not is_frozen
    return model, make_loss(), OPTIMIZERS[plan.optimizer]()


def make_data(plan):
    rng = np.random.default_rng(0)
    shape = (ROWS, LENGTH) if plan.has_tokens else (ROWS,)
    x = rng.integers(5, size=shape) if plan.has_tokens else rng.normal(size=(ROWS, WIDTH)).astype(np.float32)
    targets = {
        "labels": rng.integers(3, size=shape),
        "shares": rng.dirichlet(np.ones(3), shape).astype(np.float32),
        "values": rng.normal(size=shape).astype(np.float32),
    }
    return x, targets[LOSSES[plan.loss][0]]


def as_dataset(arrays):
    return tf.data.Dataset.from_tensor_slices(arrays).batch(BATCH)


def by_trainer(plan):
    arrays = make_data(plan)
    data, options = (arrays, {"batch_size": BATCH, "shuffle": False})
    if plan.data == "tf.data":
        data, options = as_dataset(arrays), {}
    with tempfile.TemporaryDirectory() as out:
        for epochs in (1, 2) if plan.restarts else (2,):
            model, loss, optimizer = make_parts(plan)
            parts = {"loss": loss, "optimizer": optimizer, "out": out if plan.restarts else None}
            trainer = Trainer(model, **parts, compile=plan.compile, device="cpu", progress=False)
            trainer.fit(data, epochs=epochs, resume=plan.restarts, **options)
    return dict(enumerate(model.get_weights()))


class SeedingAlike(keras.callbacks.Callback):
    step = 0

    def on_train_batch_begin(self, batch, logs=None):
        seed = seeding.model_seed(0, self.step, 0, 0)
        drawing = [layer for layer in self.model.layers if hasattr(layer, "seed_generator")]
        for number, layer in enumerate(drawing):
            layer.seed_generator.state.assign([seed >> 32, (seed & (2**30 - 1)) + (1 << 20) + (number << 10)])
        self.step += 1


def by_keras(plan):
    model, loss, optimizer = make_parts(plan)
    model.compile(optimizer, loss, run_eagerly=True)
    model.fit(as_dataset(make_data(plan)), epochs=2, callbacks=[SeedingAlike()], verbose=0)
    return dict(enumerate(model.get_weights()))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_each_run_ends_as_under_keras_fit_or_is_refused():
    assert_equal_or_refused(draw_plan, by_trainer, by_keras, REASONS, examples=20, tolerance=2e-5)
