"""Keras models and `tf.Module`s, beside loops written by hand."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

from polytrain import PolytrainError, Trainer, losses, optim
from tests.native.keras_runs import all_runs, keras_model, keras_parts, with_polytrains_optimizer
from tests.support.models import assert_close, assert_identical, rows
from tests.support.places import REPOSITORY, environment, python

tf = pytest.importorskip("tensorflow")
keras = pytest.importorskip("keras")


def batches():
    x, y = rows()
    return tf.data.Dataset.from_tensor_slices((x.astype(np.float32), y)).batch(8)


@pytest.fixture(scope="module")
def by_hand():
    """The weights after two epochs, and the last loss."""
    twin, (loss, optimizer) = keras_model(), keras_parts().values()
    for x, y in batches().repeat(2):
        with tf.GradientTape() as tape:
            value = loss(y, twin(x, training=True)) + sum(twin.losses)
        optimizer.apply(tape.gradient(value, twin.trainable_variables), twin.trainable_variables)
    return twin.get_weights(), float(value)


@pytest.mark.parametrize(("compile", "has_length"), [(None, True), (True, False), (False, True)])
def test_keras_model_with_tf_data_ends_as_the_hand_written_loop(by_hand, compile, has_length):
    weights, loss = by_hand
    model = keras_model()
    trainer = Trainer(model, **keras_parts(), compile=compile, device="cpu", progress=False)
    result = trainer.fit(
        batches() if has_length else batches().filter(lambda x, y: True), epochs=2, log_every=1
    )
    assert (trainer.backend, trainer.native, result.step) == ("tf", model, 10)
    assert result.metrics["train/loss"] == pytest.approx(loss, abs=1e-5)
    assert_close(dict(enumerate(model.get_weights())), dict(enumerate(weights)), 1e-5)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return all_runs(tmp_path_factory.mktemp("keras"))


def check(runs):
    assert_identical(runs["resumed"], runs["whole"])
    assert_close(runs["bf16"], runs["keras optimizer"], 0.12)
    assert runs["bf16"]["val/loss"] != runs["keras optimizer"]["val/loss"] != runs["whole"]["val/loss"]


def test_resume_with_dropout_is_exact_and_bf16_is_close(runs):
    check(runs)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_one_keras_model_trains_alike_on_both_backends(runs, both_backends, tmp_path):
    command = [sys.executable, "-m", "tests.native.keras_runs", tmp_path]
    subprocess.run(command, check=True, cwd=REPOSITORY, env=environment() | {"KERAS_BACKEND": "torch"})
    check(on_torch := pickle.loads((tmp_path / "result").read_bytes()))
    assert_close(on_torch["keras optimizer"], runs["keras optimizer"], 1e-4)
    assert_close(on_torch["polytrain optimizer"], with_polytrains_optimizer(), 1e-4)


def test_keras_model_on_torch_resumes_exactly_on_a_gpu(simulator, tmp_path):
    python("-m", "tests.native.keras_runs", tmp_path, KERAS_BACKEND="torch")
    check(pickle.loads((tmp_path / "result").read_bytes()))


class Affine(tf.Module):
    """Makes its weights at its first call."""

    layers = None

    def __call__(self, x, training=False):
        if self.layers is None:
            self.layers = [tf.Variable(tf.ones((x.shape[1], 3)) / 4), tf.Variable(tf.range(3.0))]
        return x @ self.layers[0] + self.layers[1]


@pytest.mark.parametrize("optimizer", [lambda: optim.SGD(0.1), lambda: keras.optimizers.SGD(0.1)])
def test_tf_module_ends_as_the_hand_written_loop(optimizer):
    twin, model = Affine(), Affine()
    for x, y in batches():
        with tf.GradientTape() as tape:
            value = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, twin(x)))
        for variable, gradient in zip(twin.layers, tape.gradient(value, list(twin.layers)), strict=True):
            variable.assign_sub(0.1 * gradient)
    trainer = Trainer(model, loss=losses.CrossEntropy(), optimizer=optimizer(), progress=False)
    trainer.fit(batches(), epochs=1)
    assert_close(
        trainer.weights(),
        {f"layers.{number}": variable.numpy() for number, variable in enumerate(twin.layers)},
        1e-6,
    )


def test_own_step_trains_each_keras_model_by_its_own_loss():
    def step(models, x, y):
        yield "a", tf.reduce_mean(tf.square(models.a(x, training=True) - 1))
        yield "b", tf.reduce_mean(tf.square(models.b(x, training=True) + models.a(x)))

    models = {"a": keras_model(), "b": keras_model(0.1)}
    optimizers = {"a": keras.optimizers.Adam(0.05), "b": optim.Adam(0.05)}
    Trainer(models, step=step, optimizer=optimizers, progress=False).fit(batches(), epochs=30)
    means = [float(tf.reduce_mean(model(rows()[0]))) for model in models.values()]
    assert means == pytest.approx([1, -1], abs=0.1)


def test_keras_model_on_the_wrong_backend_says_how_to_move_it():
    with pytest.raises(PolytrainError, match="set KERAS_BACKEND=torch"):
        Trainer(keras_model(), backend="torch")
