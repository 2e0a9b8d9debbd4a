"""A step of the user's own, with the GAN of the examples."""

from functools import cache

import numpy as np
import pytest

from examples import gan
from polytrain import PolytrainError, Precision, Trainer, losses, nn, ops, optim
from tests.support.models import assert_close, assert_identical, rows


def fit(backend, steps=12, **options):
    trainer = gan.make_trainer(backend, progress=False, device="cpu", **options)
    result = trainer.fit(gan.NoiseAndDigits(), steps=steps, batch_size=9, resume="out" in options)
    return trainer.weights() | {key: value for key, value in result.history[-1].items() if "lr" in key}


def test_backends_agree_in_float64(both_backends):
    assert_close(fit("tf", precision="fp64"), fit("torch", precision="fp64"), 1e-9)


@cache
def in_full_precision(backend):
    return fit(backend)


@pytest.mark.parametrize("precision", ["bf16", Precision("fp16", initial_scale=256, growth_interval=4)])
def test_resume_is_exact_in_half_precision(backend, precision, tmp_path):
    fit(backend, 5, out=tmp_path, precision=precision)
    whole = fit(backend, precision=precision)
    assert_identical(fit(backend, out=tmp_path, precision=precision), whole)
    change = whole["critic.0.weight"] - in_full_precision(backend)["critic.0.weight"]
    assert 0 < np.abs(change).mean() < 2e-3


@pytest.mark.parametrize("compile", [None, False])
def test_accumulation_gives_the_updates_of_one_big_batch(backend, compile):
    def weights(accumulate):
        trainer = gan.make_trainer(
            backend, progress=False, precision="fp64", accumulate=accumulate, compile=compile
        )
        # The last batch has fewer rows than there are micro-batches.
        data = np.random.default_rng(0).normal(size=(16, gan.NOISE)), gan.NoiseAndDigits.images[:16]
        logged = trainer.fit(data, epochs=2, batch_size=7).metrics
        return trainer.weights() | {key: value for key, value in logged.items() if "loss" in key}

    assert_close(weights(3), weights(1), 1e-10)


def test_micro_batches_must_yield_alike(backend):
    def step(models, x, y):
        yield "a", ops.mean(models.a(x))
        if x.shape[0] == 3:
            yield "b", ops.mean(models.b(x))

    models, optimizers = {"a": nn.Linear(6, 1), "b": nn.Linear(6, 1)}, {"a": optim.SGD(), "b": optim.SGD()}
    trainer = Trainer(models, step=losses.Separable(step), optimizer=optimizers, accumulate=2, backend=backend)
    with pytest.raises(PolytrainError, match="same names in the same order"):
        trainer.fit(rows(5), steps=1, batch_size=5)


def _returns(models, x, y):
    return ops.mean(models.a(x))


def _misnames(models, x, y):
    yield "c", ops.mean(models.a(x))


def _crosses(models, x, y):
    yield "b", ops.mean(models.a(x))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (_returns, "must yield"),
        (_misnames, "Unknown optimizer in the step 'c'"),
        (_crosses, "depends on none"),
        (None, "goes with a dict"),
    ],
)
def test_mistakes_say_what_to_do(backend, step, message):
    models, optimizers = {"a": nn.Linear(6, 1), "b": nn.Linear(6, 1)}, {"a": optim.SGD(), "b": optim.SGD()}
    with pytest.raises(PolytrainError, match=message):
        Trainer(models, step=step, optimizer=optimizers, backend=backend, progress=False).fit(rows(), steps=1)
