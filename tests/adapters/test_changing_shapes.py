"""Batches of ever new shapes on TensorFlow, beside eager runs."""

import numpy as np
import pytest

from polytrain import Trainer, data, losses, metrics, nn, ops, optim
from polytrain.errors import PolytrainWarning
from tests.support.models import assert_close, assert_identical

tf = pytest.importorskip("tensorflow")
keras = pytest.importorskip("keras")


@pytest.fixture
def traces(monkeypatch):
    from polytrain_tf.step.tracing import Traced

    made, trace = [], Traced._trace
    monkeypatch.setattr(Traced, "_trace", lambda *arguments: made.append(1) or trace(*arguments))
    return made


def text(count, rows=lambda at: 3):
    rng, batches = np.random.default_rng(0), []
    for at in range(count):
        tokens = rng.integers(1, 9, (rows(at), at + 2))
        tokens[0, at // 2 + 1 :] = 0
        batches.append((tokens, tokens % 3))
    return data.Loader(batches, batched=True)


def images(count):
    rng = np.random.default_rng(0)
    batches = [(rng.normal(size=(2, 4 + at, 5 + at % 3, 2)), rng.integers(0, 3, 2)) for at in range(count)]
    return data.Loader(batches, batched=True)


def tagger():
    keras.utils.set_random_seed(0)
    stack = [keras.Input((None,), dtype="int32"), keras.layers.Embedding(9, 4, mask_zero=True)]
    model = keras.Sequential([*stack, keras.layers.Dense(3)])
    return {"model": model, "loss": keras.losses.SparseCategoricalCrossentropy(from_logits=True)}


def convolutional():
    stack = nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.MaxPool2d(2)
    return {"model": nn.Sequential(*stack, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3))}


class Table(tf.Module):
    def __init__(self):
        self.table = tf.Variable(np.linspace(-1, 1, 27, dtype=np.float32).reshape(9, 3))

    def __call__(self, x):
        return tf.gather(self.table, x) / tf.cast(tf.shape(x)[1], tf.float32)


class ReadsItsLength(nn.Module):
    """With an unknown length this would trace without an error, and give other numbers."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 3)

    def forward(self, x):
        return self.table(x) + ops.mean(self.table.weight[: x.shape[1]], 0)


def trainer(given, **options):
    given = {
        "loss": losses.CrossEntropy(class_axis=-1),
        "metrics": {"accuracy": metrics.Accuracy(class_axis=-1)},
    } | given
    return Trainer(**given, optimizer=optim.SGD(0.1), backend="tf", device="cpu", progress=False, **options)


def outcome(given, batches, **options):
    relaxed = trainer(given, **options)
    logged = relaxed.fit(batches, val=batches, epochs=1).metrics
    predicted = {f"row {at}": row for at, row in enumerate(relaxed.predict(batches))}
    return relaxed.weights() | predicted | {key: np.array(logged[key]) for key in ("val/loss", "val/accuracy")}


@pytest.mark.parametrize(
    ("make", "batches"),
    [
        (tagger, text(10)),
        (lambda: {"model": Table()}, text(10, rows=lambda at: at + 2)),
        pytest.param(convolutional, images(10), marks=pytest.mark.slow),
    ],
)
def test_training_evaluation_and_prediction_take_four_traces_each(make, batches, traces):
    found = outcome(make(), batches)
    assert len(traces) == 12
    assert_close(found, outcome(make(), batches, compile=False), 1e-5)


def test_a_model_that_reads_a_changing_size_runs_eagerly_after_its_first_shapes(traces):
    with pytest.warns(PolytrainWarning, match=r"more than 16 shapes.*test_changing_shapes.py, line"):
        found = trainer({"model": ReadsItsLength()}).evaluate(text(20))
    assert len(traces) == 16 + 1
    assert found == pytest.approx(trainer({"model": ReadsItsLength()}, compile=False).evaluate(text(20)))


@pytest.mark.slow
def test_a_resume_goes_on_with_the_same_graphs(tmp_path):
    whole = trainer(convolutional(), accumulate=2)
    whole.fit(images(12), epochs=2)
    trainer(convolutional(), accumulate=2, out=tmp_path).fit(images(12), epochs=1)
    resumed = trainer(convolutional(), accumulate=2, out=tmp_path)
    resumed.fit(images(12), epochs=2, resume=True)
    assert_identical(resumed.weights(), whole.weights())
    assert resumed.strategy.traced_shapes() == whole.strategy.traced_shapes()
