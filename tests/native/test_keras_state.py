"""A Keras model or `tf.Module` is its user's, and its loss and optimizer mean what they mean in Keras."""

import numpy as np
import pytest

from polytrain import PolytrainError, Trainer, hooks, losses, optim
from tests.support.models import At, assert_close, assert_identical, rows
from tests.support.processes import in_new_process

tf = pytest.importorskip("tensorflow")
keras = pytest.importorskip("keras")
layers = keras.layers

from tests.native.keras_runs import keras_model  # noqa: E402
from tests.native.test_keras_models import Affine, batches  # noqa: E402


def make(model, **options):
    options = {"loss": losses.CrossEntropy(), "optimizer": optim.SGD(0.1), "device": "cpu"} | options
    return Trainer(model, progress=False, **options)


def weights(model):
    return dict(enumerate(model.get_weights()))


def dense(**options):
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input((6,)), layers.Dense(3, **options)])


def regression():
    x = rows()[0].astype(np.float32)
    return x, x[:, :3]


@pytest.mark.parametrize(
    "loss",
    [
        lambda y_true, y_pred: tf.reduce_mean(y_pred - 2 * y_true, -1),
        lambda labels, logits: tf.reduce_mean(logits - 2 * labels),
        lambda outputs, targets: tf.reduce_mean(outputs - 2 * targets),
        lambda y_pred, y_true: tf.reduce_mean(y_pred - 2 * y_true),
    ],
)
def test_names_of_a_losss_arguments_decide_their_order(loss):
    model, (x, y) = dense(), regression()
    assert make(model, loss=loss).evaluate((x, y))["loss"] == pytest.approx(np.mean(model(x) - 2 * y), abs=1e-6)


def test_loss_with_names_that_do_not_tell_is_refused_if_their_order_matters():
    model, (x, y) = dense(), regression()
    with pytest.raises(PolytrainError, match=r"arguments swapped.*\(y_true, y_pred\)"):
        make(model, loss=lambda a, b: tf.reduce_mean(a - 2 * b)).evaluate((x, y))
    found = make(model, loss=lambda a, b: tf.square(a - b)).evaluate((x, y))["loss"]
    assert found == pytest.approx(np.mean(np.square(model(x) - y)), abs=1e-6)


def tagger():
    keras.utils.set_random_seed(0)
    return keras.Sequential(
        [keras.Input((5,), dtype="int64"), layers.Embedding(7, 4, mask_zero=True), layers.Dense(3)]
    )


def padded(count=12):
    rng = np.random.default_rng(0)
    tokens = rng.integers(1, 7, (count, 5)) * (np.arange(5) <= rng.integers(5, size=(count, 1)))
    return tokens, rng.integers(3, size=tokens.shape)


def test_masked_loss_is_kerass_however_the_batch_is_split():
    loss, twin = keras.losses.SparseCategoricalCrossentropy(from_logits=True), tagger()
    twin.compile(keras.optimizers.SGD(0.1), loss, run_eagerly=True)
    trainer = make(model := tagger(), loss=loss, accumulate=3)
    assert trainer.evaluate(padded(), batch_size=5)["loss"] == pytest.approx(
        twin.train_on_batch(*padded()), abs=1e-6
    )
    trainer.fit(padded(), steps=1, batch_size=12)
    assert_close(weights(model), weights(twin), 1e-6)


@pytest.mark.parametrize("compile", [None, False])
def test_function_that_broadcasts_is_refused(compile):
    def loss(outputs, targets):
        return tf.reduce_mean(tf.square(outputs[:, :1] - targets))

    with pytest.raises(PolytrainError, match="compares each row with every other"):
        make(dense(), loss=loss, compile=compile).fit((regression()[0], regression()[1][:, 0]), steps=1)


class Uncertain(layers.Layer):
    def __init__(self):
        super().__init__()
        self.log_variance = self.add_weight((), "zeros")

    def call(self, y_true, y_pred):
        return tf.square(y_pred - y_true) * tf.exp(-self.log_variance) + self.log_variance


def test_loss_that_is_a_layer_is_trained_and_resumed(tmp_path):
    twin, twins_loss, (x, y) = dense(), Uncertain(), regression()
    variables, optimizer = [*twin.trainable_variables, twins_loss.log_variance], keras.optimizers.Adam(0.05)
    for _ in range(4):
        with tf.GradientTape() as tape:
            value = tf.reduce_mean(twins_loss(y, twin(x)))
        optimizer.apply(tape.gradient(value, variables), variables)
    for steps in (2, 4):
        trainer = make(
            model := dense(), loss=(loss := Uncertain()), optimizer=keras.optimizers.Adam(0.05), out=tmp_path
        )
        trainer.fit((x, y), steps=steps, batch_size=len(x), resume=True)
    assert_close(
        weights(model) | {"loss": loss.log_variance.numpy()},
        weights(twin) | {"loss": twins_loss.log_variance.numpy()},
        1e-5,
    )


def set_trainable(model, trainable):
    for layer in model.layers[:2]:
        layer.trainable = trainable


@pytest.fixture(scope="module")
def unfrozen_by_hand():
    twin, reference = keras_model(), keras.optimizers.SGD(0.1, 0.9)
    reference.build(twin.trainable_variables)
    for step, (x, y) in enumerate(batches().repeat(2)):
        set_trainable(twin, step >= 5)
        with tf.GradientTape() as tape:
            value = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, twin(x, training=True)))
            value += sum(twin.losses)
        reference.apply(tape.gradient(value, twin.trainable_variables), twin.trainable_variables)
    return weights(twin)


@pytest.mark.parametrize("by_hook", [False, True])
@pytest.mark.parametrize(
    "optimizer", [lambda: keras.optimizers.SGD(0.1, 0.9), lambda: optim.SGD(0.1, momentum=0.9)]
)
def test_layers_that_are_unfrozen_later_start_to_learn_and_the_others_keep_their_momentum(
    unfrozen_by_hand, optimizer, by_hook
):
    set_trainable(model := keras_model(), False)
    trainer = make(model, optimizer=optimizer(), hooks=[At(5, lambda _: set_trainable(model, by_hook))])
    if not by_hook:
        trainer.fit(batches(), epochs=1)
        set_trainable(model, True)
    trainer.fit(batches(), epochs=2)
    assert_close(weights(model), unfrozen_by_hand, 1e-5)


def test_resume_takes_a_new_lr(tmp_path):
    make(dense(), optimizer=keras.optimizers.Adam(0.1), out=tmp_path, compile=False).fit(batches(), epochs=1)
    trainer = make(dense(), optimizer=(optimizer := keras.optimizers.Adam(0.003)), out=tmp_path)
    assert trainer.fit(batches(), epochs=2, resume=True).metrics["lr"] == pytest.approx(0.003)
    assert optimizer.iterations == 10


def test_constraints_hold_under_polytrains_optimizers():
    make(model := dense(kernel_constraint="non_neg")).fit(batches(), epochs=1)
    assert model.get_weights()[0].min() == 0


class Counting(layers.Layer):
    def build(self, shape):
        self.calls = self.add_weight((), "zeros", trainable=False)
        self.mask = self.add_weight((), keras.initializers.Constant(-np.inf), trainable=False)

    def call(self, x):
        self.calls.assign_add(1)
        return x


class CountingModule(Affine):
    """Has two variables from the start, and makes the others at its first call."""

    def __init__(self):
        self.calls, self.scale = tf.Variable(0, trainable=False), tf.Variable(1.0)

    def __call__(self, x):
        self.calls.assign_add(1)
        return self.scale * super().__call__(x)


def test_only_the_passes_that_were_asked_for_change_a_variable(tmp_path):
    model = keras.Sequential([counting := Counting(), layers.Dense(3)])
    make(model, out=tmp_path).fit(batches(), val=rows(8), epochs=1)
    make(module := CountingModule()).fit(batches(), val=rows(8), epochs=1)
    assert counting.calls.numpy() == module.calls.numpy() == 5 + 1
    assert (module.layers[0].numpy() != 0.25).all()
    make(model, hooks=[hooks.MovingAverage()]).fit(batches(), epochs=1)
    assert counting.mask.numpy() == -np.inf


def test_keras_layer_inside_a_tf_module_is_refused_as_it_would_not_be_trained():
    (module := CountingModule()).head = dense()
    with pytest.raises(PolytrainError, match=r"head is a Keras layer.*from keras\.Model"):
        make(module)


class Branching(keras.Model):
    def __init__(self):
        super().__init__()
        self.left, self.right = dense(), dense()

    def call(self, x):
        return self.left(x) if tf.reduce_mean(x) > 0 else self.right(x)


def test_model_that_branches_in_python_runs_eagerly_with_a_warning():
    with pytest.warns(UserWarning, match="runs eagerly"):
        make(model := Branching()).fit(batches(), epochs=1)
    make(twin := Branching(), compile=False).fit(batches(), epochs=1)
    assert_identical(weights(model), weights(twin))


def _on_another_device():
    from polytrain_tf.step.local_replicas import LocalReplicas
    from polytrain_tf.strategies import SingleDevice

    class Second(SingleDevice):
        def _join(self, device):
            return LocalReplicas(self.program, ["/device:CPU:1"])

    parts = [tf.config.LogicalDeviceConfiguration()] * 2
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], parts)
    results = []
    for strategy, compile in ((SingleDevice(), None), (Second(), None), (Second(), True)):
        model, optimizer = dense(), keras.optimizers.Adam(0.05)
        model.predict(rows()[0], verbose=0)
        make(model, optimizer=optimizer, strategy=strategy, compile=compile).fit(
            batches(), val=rows(8), epochs=1
        )
        placed = {variable.value.device[-5:] for variable in (*model.weights, *optimizer.variables)}
        results.append((placed, {"outputs": model.predict(rows()[0], verbose=0)}))
    return results


@pytest.mark.processes
def test_model_and_optimizer_move_to_a_device_that_is_not_the_default_and_compile_there():
    (_, expected), *others = in_new_process(_on_another_device)
    for devices, outputs in others:
        assert devices == {"CPU:1"}
        assert_close(outputs, expected, 1e-5)
