"""What a step or a data set draws follows from the seed and the position."""

import random
import threading
from functools import partial

import numpy as np
import pytest

from polytrain import Trainer, losses, nn, optim
from polytrain.data import Loader
from polytrain.data.loading.global_draws import SeededStep
from polytrain.data.loading.source import Reading, ReplicaLayout
from polytrain.data.sources import open_source
from tests.data.iterables.test_user_data import Drawing, drawn
from tests.support.models import Reports, make, rows

ONES = np.ones((2, 1), np.float32)
RNG = np.random.default_rng(0)


def noisy_model(kind, draw):
    """Its output is the draw."""
    if kind == "portable":

        class Portable(nn.Module):
            def __init__(self):
                super().__init__()
                self.linear = nn.Linear(1, 1)

            def forward(self, x):
                return self.linear(x) * 0 + draw()

        return Portable()
    if kind == "keras":
        import keras

        class Model(keras.Model):
            def build(self, shape):
                self.weight = self.add_weight(shape=())

            def call(self, x):
                return x * self.weight * 0 + draw()

        return Model()
    import tensorflow as tf

    class Module(tf.Module):
        def __init__(self):
            self.weight = tf.Variable(1.0)

        def __call__(self, x):
            return x * self.weight * 0 + self.noise()

        noise = tf.function(lambda self: draw()) if kind == "function" else lambda self: draw()

    return Module()


def assert_seeded_and_resumed(make_model, out, **options):
    def draws(steps, out=None, seed=0):
        random.seed(), np.random.seed()
        trainer = Trainer(
            make_model(),
            loss=losses.MSE(),
            optimizer=optim.SGD(0.0),
            hooks=[reports := Reports()],
            out=out,
            seed=seed,
            progress=False,
            **options,
        )
        trainer.fit((ONES, ONES), steps=steps, resume=bool(out), checkpoint_every=None)
        return [report.loss for report in reports.seen]

    expected = draws(4)
    assert len({*expected, *draws(4, seed=1)}) == 8
    assert draws(2, out) + draws(4, out) == expected


@pytest.mark.filterwarnings("ignore:The model or the loss draws")
def test_draws_of_python_and_numpy_in_a_step(backend, tmp_path):
    def draw():
        return random.random() + np.random.normal()

    assert_seeded_and_resumed(partial(noisy_model, "portable", draw), tmp_path, backend=backend)


@pytest.mark.parametrize("kind", ["module", "function", "keras"])
def test_draws_of_tensorflow_in_a_step(kind, tmp_path):
    tf = pytest.importorskip("tensorflow")
    keras = pytest.importorskip("keras")

    def draw():
        first, second = tf.unstack(tf.map_fn(lambda _: tf.random.normal(()), tf.zeros(2)))
        tf.debugging.assert_none_equal(first, second)
        rest = [
            tf.random.uniform(()), tf.random.truncated_normal(()), tf.random.gamma((), 1.0), tf.random.poisson((), 9.0),
            tf.random.uniform((), 0, 9, tf.int32), tf.random.categorical([[0.0] * 9], 1)[0, 0],
            tf.random.shuffle(tf.range(9))[0], tf.random.get_global_generator().normal(()),
        ]  # fmt: skip
        return first + sum(tf.cast(value, tf.float32) for value in rest)

    if kind == "keras" and keras.backend.backend() != "tensorflow":
        pytest.skip("Keras runs on torch")
    assert_seeded_and_resumed(
        partial(noisy_model, kind, partial(keras.random.normal, ()) if kind == "keras" else draw), tmp_path
    )


@pytest.mark.parametrize("make_generator", [random.Random, np.random.default_rng])
def test_generator_that_the_model_holds_keeps_its_seed_and_is_saved(torch, make_generator, tmp_path):
    def draws(steps):
        rng = make_generator(3)
        model = noisy_model("portable", lambda: rng.random() if torch.is_grad_enabled() else 0)
        trainer = Trainer(
            model,
            loss=losses.L1(),
            optimizer=optim.SGD(0.0),
            hooks=[reports := Reports()],
            out=tmp_path,
            backend="torch",
            progress=False,
        )
        trainer.fit((ONES, ONES * 0), steps=steps, resume=True)
        return [report.loss for report in reports.seen]

    plain = make_generator(3)
    assert draws(2) + draws(4) == pytest.approx([plain.random() for _ in range(4)])


def test_numpy_function_in_a_graph_is_seeded(tmp_path):
    tf = pytest.importorskip("tensorflow")

    def draw():
        return tf.reshape(tf.numpy_function(lambda: np.float32(np.random.rand()), [], tf.float32), ())

    assert_seeded_and_resumed(partial(noisy_model, "module", draw), tmp_path)


@pytest.mark.parametrize("normals", [0, 1])
def test_step_leaves_the_generators_as_the_script_has_seeded_them(normals):
    def following(between):
        random.seed(1), np.random.seed(1), np.random.normal(size=normals)
        between()
        return random.random(), *np.random.normal(size=3)

    def step():
        with SeededStep(5):
            random.random(), np.random.normal()

    assert following(step) == following(lambda: None)


def test_seeded_steps_leave_the_reading_thread_at_work(torch):
    class Slow(Drawing):
        def __getitem__(self, index):
            threads.append(threading.current_thread())
            threading.Event().wait(0.001)
            return X[index], Y[index]

    (X, Y), threads = rows(12), []
    make("torch").fit(Slow(None), epochs=8, batch_size=2)
    assert len(threads) == 2 + 96 and threading.main_thread() not in threads[2:]


class Slotted:
    __slots__ = ("rng",)

    def __init__(self):
        self.rng = random.Random()

    def __call__(self):
        return self.rng.random()


class Shared:
    """As MONAI's transforms are."""

    R = np.random.RandomState()

    def __call__(self):
        return self.R.uniform()


def from_global():
    return RNG.random()


def in_closure():
    rng = np.random.default_rng()
    return lambda: rng.random()


def of_torch():
    torch = pytest.importorskip("torch")
    return partial(torch.rand, (), generator=torch.Generator())


@pytest.mark.parametrize("draw", [Slotted, Shared, lambda: from_global, in_closure, of_torch])
def test_generators_that_data_holds_follow_from_the_position(draw):
    expected = drawn(Drawing(draw()))
    assert len({*expected, *drawn(Drawing(draw()), seed=1)}) == 48
    assert drawn(Drawing(draw()), 2, start=(1, 1)) == expected[16:]
    assert drawn(Drawing(draw(), 9), shuffle=False)[9:12] == drawn(Drawing(draw()), shuffle=False)[9:12]
    evaluated = open_source(
        Drawing(draw()), Reading("data", ReplicaLayout(), 0, np.dtype(float), 12)
    ).eval_shards()
    assert set(next(evaluated)[1].inputs).isdisjoint(expected)
    evaluated.close()


def test_worker_processes_draw_as_one_thread_does():
    assert drawn(Loader(Drawing(Slotted()), workers=2, processes=True)) == drawn(Drawing(Slotted()))


def test_workers_of_a_data_loader_draw_apart_in_each_epoch(torch):
    assert len(set(drawn(torch.utils.data.DataLoader(Drawing(Slotted()), 4, num_workers=2)))) == 24
