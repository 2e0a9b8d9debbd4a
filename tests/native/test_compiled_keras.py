"""Compiled Keras models and Keras's metrics, beside Keras's own `fit`."""

import numpy as np
import pytest

from polytrain import PolytrainError, Trainer, nn, optim, pick
from tests.support.places import REPOSITORY, python

tf = pytest.importorskip("tensorflow")
keras = pytest.importorskip("keras")

from tests.native import compiled_models as models  # noqa: E402
from tests.native.compiled_models import BATCH, LABELS, VALUES, WEIGHTS, X  # noqa: E402

QUIET = {"device": "cpu", "progress": False}


@pytest.mark.parametrize(
    "kind",
    [
        kind if kind in ("two_heads", "tagger") else pytest.param(kind, marks=pytest.mark.slow)
        for kind in models.KINDS
    ],
)
def test_a_compiled_model_ends_where_its_own_fit_does_with_the_same_log(kind):
    models.compare([kind])


@pytest.mark.slow
def test_accumulation_changes_neither_weights_nor_log():
    models.compare(["classifier", "listed_heads", "tagger", "autoencoder"], accumulate=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("framework", "call"), [("torch", "compare(KINDS)"), ("tensorflow", "compare_replicas()")]
)
def test_keras_on_torch_and_replicas_end_there_too(framework, call, both_backends):
    python("-c", f"from tests.native.compiled_models import *; {call}", timeout=900, KERAS_BACKEND=framework)


@pytest.mark.slow
def test_the_example_ends_where_keras_does(tmp_path):
    assert float(python(REPOSITORY / "examples" / "compiled_keras.py", cwd=tmp_path).stdout.split()[-1]) < 1e-5


def small(kind=keras.Sequential, **compiled):
    keras.utils.set_random_seed(0)
    model = kind([keras.Input((4,)), keras.layers.Dense(2)])
    model.compile(**{"optimizer": "sgd", "loss": "mse", "metrics": ["mae"]} | compiled)
    return model


def test_a_resume_in_mid_epoch_logs_the_whole_epoch(tmp_path):
    batches = tf.data.Dataset.from_tensor_slices((X, VALUES, WEIGHTS)).batch(BATCH)
    expected = small().fit(batches, verbose=0, shuffle=False).history
    Trainer(small(), out=tmp_path, **QUIET).fit((X, VALUES, WEIGHTS), steps=2, batch_size=BATCH, shuffle=False)
    trainer = Trainer(small(), out=tmp_path, **QUIET)
    found = trainer.fit((X, VALUES, WEIGHTS), epochs=1, batch_size=BATCH, shuffle=False, resume=True).metrics
    assert [found["train/loss"], found["train/mae"]] == pytest.approx(expected["loss"] + expected["mae"])
    np.testing.assert_allclose(trainer.predict(batches), trainer.native(X), atol=1e-6)


def test_a_stateful_layer_carries_its_state_from_batch_to_batch_and_through_a_resume(tmp_path):
    def made():
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((2, 2), 4), keras.layers.SimpleRNN(2, stateful=True)])
        model.compile("sgd", "mse")
        return model

    pair, options = (X[:12].reshape(12, 2, 2), VALUES[:12]), {"batch_size": 4, "shuffle": False}
    (theirs := made()).fit(*pair, verbose=0, **options)
    for steps in (2, 3):
        Trainer(ours := made(), out=tmp_path, **QUIET).fit(pair, steps=steps, resume=True, **options)
    for found, expected in zip(ours.get_weights(), theirs.get_weights(), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-6)
    with pytest.raises(PolytrainError, match="stateful layer"):
        Trainer(made(), accumulate=2).fit(pair, steps=1)


def test_the_compiled_metrics_are_logged_after_the_lr_finder():
    trainer = Trainer(small(), **QUIET)
    trainer.find_lr((X, VALUES), steps=20, min_lr=1e-3)
    assert "train/mae" in trainer.fit((X, VALUES), steps=1).metrics


def test_the_trainers_arguments_win():
    model = small()
    start = model.get_weights()[0]
    trainer = Trainer(model, loss=keras.losses.Huber(), optimizer=optim.SGD(0.0), metrics={}, **QUIET)
    found = trainer.fit((X, VALUES), steps=1).metrics
    assert found["train/loss"] == pytest.approx(float(keras.losses.Huber()(VALUES, model(X))))
    assert "train/mae" not in found
    np.testing.assert_array_equal(model.get_weights()[0], start)


@pytest.mark.slow
def test_a_float16_model_has_its_loss_scaled():
    def tiny(y_true, y_pred):
        return 1e-9 * keras.ops.square(y_pred - y_true)

    def made():
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, dtype="mixed_float16")])
        model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1e8)), tiny)
        return model

    theirs, ours, start = made(), made(), made().get_weights()[0]
    theirs.fit(X, VALUES, shuffle=False, verbose=0)
    Trainer(ours, **QUIET).fit((X, VALUES), epochs=1, shuffle=False)
    assert np.abs(theirs.get_weights()[0] - start).max() > 0.01
    np.testing.assert_allclose(ours.get_weights()[0], theirs.get_weights()[0], atol=1e-3)


@pytest.mark.parametrize("method", ["train_step", "test_step", "compute_metrics"])
def test_a_method_that_cannot_be_followed_is_refused(method):
    model = small(type("Own", (keras.Sequential,), {method: lambda self, *arguments: None}))
    trainer = Trainer(model, accumulate=2, **QUIET)
    with pytest.raises(PolytrainError, match=f"Own overrides {method}"):
        trainer.fit((X, VALUES), val=(X, VALUES), epochs=1)


def test_an_overridden_step_is_replaced_only_by_a_loss_of_the_model_and_the_batch():
    model = small(
        type("Own", (keras.Sequential,), dict.fromkeys(["train_step", "predict_step"], lambda *_: None))
    )
    with pytest.raises(PolytrainError, match="Own overrides train_step"):
        Trainer(model, loss=keras.losses.MeanSquaredError(), **QUIET).fit((X, VALUES), epochs=1)
    trainer = Trainer(model, loss=lambda model, batch: keras.ops.mean(model(batch[0]) ** 2), **QUIET)
    trainer.fit((X, VALUES), steps=1)
    with pytest.raises(PolytrainError, match="Own overrides predict_step"):
        trainer.predict(X)


def test_a_loss_with_a_stray_trainable_variable_is_refused():
    weight = keras.Variable(1.0)
    with pytest.raises(PolytrainError, match="'weight' would be neither trained nor saved"):
        Trainer(small(), loss=lambda y_true, y_pred: weight * keras.ops.mean(y_pred), **QUIET)


def test_compiling_again_needs_a_new_trainer():
    trainer = Trainer(model := small(), **QUIET)
    model.compile("adam", "mae")
    with pytest.raises(PolytrainError, match="compiled again"):
        trainer.fit((X, VALUES), epochs=1)


class Largest(keras.metrics.Metric):
    def __init__(self):
        super().__init__(name="largest")
        self.value = self.add_variable((), "zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.value.assign(keras.ops.maximum(self.value, keras.ops.max(y_pred)))

    def result(self):
        return self.value


def test_keras_metrics_score_any_model_as_they_score_all_rows_at_once(backend):
    scores, hot = keras.ops.convert_to_numpy(keras.ops.softmax(X[:, :3])), np.eye(3, dtype="float32")[LABELS]
    given = {"auc": keras.metrics.AUC(), "f1": keras.metrics.F1Score(), "largest": Largest()}
    picked = {name: pick(metric, target="hot") for name, metric in given.items()}
    trainer = Trainer(nn.Identity(), metrics=picked, backend=backend, **QUIET)
    found = trainer.evaluate((scores, {"hot": hot}, WEIGHTS), batch_size=5)
    expected = {name: np.array(metric(hot, scores, sample_weight=WEIGHTS)) for name, metric in given.items()}
    expected |= {f"f1/{at}": score for at, score in enumerate(expected.pop("f1"))}
    assert found == pytest.approx({name: float(score) for name, score in expected.items()}, rel=1e-5)
