"""`find_lr` measures what a loop by hand would, and leaves no trace."""

import random
import signal
from functools import partial

import numpy as np
import pytest
from PIL import Image

from polytrain import PolytrainError, Trainer, hooks, losses, nn, optim
from polytrain.errors import PolytrainWarning
from polytrain.lr_finder.curve import LRCurve
from tests.distributed.engines import BACKENDS, run_on
from tests.distributed.scenarios import hard_fit, hard_trainer
from tests.support.models import At, assert_close, assert_identical, make, pixels, rows

X = np.random.default_rng(0).normal(size=(32, 3))
Y = X @ [[1.0], [-2.0], [3.0]] + 1
pytestmark = pytest.mark.filterwarnings("ignore:The loss did not clearly fall")


def _by_hand(weight, bias, rates, bias_scale):
    for lr in rates:
        errors = X @ weight + bias - Y
        yield np.mean(errors**2)
        weight, bias = weight - lr * 2 * X.T @ errors / len(X), bias - lr * bias_scale * 2 * errors.mean()


def test_curve_is_that_of_gradient_descent_by_hand_and_ends_once_it_explodes(backend):
    optimizer = optim.SGD(5.0, groups=[optim.Group("bias", lr_scale=0.5)], base_batch_size=16)
    trainer = Trainer(
        nn.Linear(3, 1), loss=losses.MSE(), optimizer=optimizer, backend=backend, precision="fp64"
    )
    start, curve = trainer.weights(), trainer.find_lr((X, Y), batch_size=32, max_lr=100)
    np.testing.assert_allclose(curve.rates, np.geomspace(1e-7, 100, 100)[: len(curve.rates)])
    expected = list(_by_hand(start["weight"].T, start["bias"], 2 * curve.rates, 0.5))
    np.testing.assert_allclose(curve.losses, expected, rtol=1e-5, atol=1e-12)
    assert len(curve.rates) < 100 and curve.losses[-1] > curve.losses[0]
    assert list(_by_hand(start["weight"].T, start["bias"], [2 * curve.suggestion] * 200, 0.5))[-1] < 0.01


def test_torch_optimizers_groups_keep_their_ratio_under_a_warm_up_from_zero(torch):
    model = torch.nn.Linear(3, 1).double()
    start = model.weight.detach().numpy().T.copy(), model.bias.item()
    optimizer = torch.optim.SGD([{"params": [model.weight]}, {"params": [model.bias], "lr": 0.1}], 0.4)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 10)
    trainer = Trainer(model, loss=losses.MSE(), optimizer=(optimizer, scheduler), precision="fp64")
    curve = trainer.find_lr((X, Y), min_lr=1e-3, max_lr=0.3, steps=20)
    np.testing.assert_allclose(curve.losses, list(_by_hand(*start, curve.rates, 0.25)))


def _fitted(backend, strategy, folder, finds=True):
    trainer = hard_trainer(backend, strategy, out=folder / str(finds), hooks=[hooks.MovingAverage(0.5)])
    found = {}
    for steps in (2, 4):
        if finds:
            found[f"losses {steps}"] = trainer.find_lr(pixels(21), batch_size=10, steps=10, max_lr=1).losses
            assert steps == 4 or not (folder / "True").exists()
        result = hard_fit(trainer, steps)
    return trainer.weights() | result.metrics, found


def test_fits_before_and_after_are_as_without_it(backend, tmp_path):
    assert_identical(_fitted(backend, "single", tmp_path)[0], _fitted(backend, "single", tmp_path, False)[0])


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["ddp", "mirrored"])
def test_replicas_find_one_devices_curve_and_leave_no_trace(engine, tmp_path):
    (fitted, found), *_ = run_on(engine, 2, _fitted, tmp_path)
    assert_identical(fitted, run_on(engine, 2, partial(_fitted, finds=False), tmp_path)[0][0])
    assert_close(found, _fitted(BACKENDS[engine], "single", tmp_path / "alone")[1], 1e-8)


@pytest.mark.parametrize("kind", ["adam", "counting", "schedule-free"])
def test_torch_model_optimizer_scheduler_loader_and_generators_are_left_alone(torch, kind):
    class Counting(torch.optim.SGD):
        count = 0

        def step(self):
            self.count += 1
            self.param_groups[0]["weight_decay"] = 0.01 * self.count
            super().step()

    class Restless(torch.nn.Sequential):
        calls = 0

        def forward(self, x):
            self.calls += self.training
            return super().forward(x) * (
                1 + 0.01 * self.calls + self.training * random.random() * np.random.rand()
            )

    def fitted(finds):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        model = Restless(
            torch.nn.LazyLinear(4), torch.nn.BatchNorm1d(4), torch.nn.Dropout(), torch.nn.Linear(4, 1)
        )
        model.eval()(torch.zeros(2, 3))
        if kind == "schedule-free":
            optimizer = pytest.importorskip("schedulefree").AdamWScheduleFree(model.train().parameters())
        else:
            optimizer = (Counting if kind == "counting" else torch.optim.Adam)(model.train().parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 20)
        workers = {"num_workers": 1, "persistent_workers": True} if kind == "adam" else {}
        loader = torch.utils.data.DataLoader(list(zip(X, Y, strict=True)), 8, shuffle=True, **workers)
        trainer = Trainer(model, loss=losses.MSE(), optimizer=(optimizer, scheduler), progress=False)
        for epochs in (1, 3):
            if finds:
                trainer.find_lr(loader, steps=10)
            trainer.fit(loader, epochs=epochs)
        return trainer.weights() | {"draw": torch.rand(()).item()}

    assert_identical(fitted(True), fitted(False))


def test_keras_model_and_optimizer_are_left_alone():
    pytest.importorskip("tensorflow")
    import keras

    def fitted(finds, lr=0.01):
        keras.utils.set_random_seed(0)
        model = keras.Sequential(
            [keras.layers.Dropout(0.2), keras.layers.BatchNormalization(), keras.layers.Dense(1)]
        )
        optimizer = keras.optimizers.Adam(lr, use_ema=True, ema_momentum=0.5)
        trainer = Trainer(model, loss=losses.MSE(), optimizer=optimizer, progress=False)
        if finds:
            assert 0.01 < trainer.find_lr((X, Y), min_lr=1e-3, steps=30).suggestion < 3
        trainer.fit((X, Y), steps=3)
        return dict(enumerate(model.get_weights()))

    assert_identical(fitted(True), fitted(False))
    with pytest.raises(PolytrainError, match="is a schedule"):
        fitted(True, keras.optimizers.schedules.CosineDecay(0.1, 10))


@pytest.mark.parametrize("fault", [KeyboardInterrupt, KeyError])
def test_sweep_that_is_cut_short_is_undone(backend, fault):
    def batches():
        yield from [rows(8)] * 5
        signal.raise_signal(signal.SIGINT) if fault is KeyboardInterrupt else {}[0]
        yield from [rows(8)] * 5

    trainer, plain = (make(backend, optimizer=optim.Adam(0.1)) for _ in range(2))
    with pytest.warns(PolytrainWarning, match="is an iterator"), pytest.raises(fault):
        trainer.find_lr(batches(), min_lr=0.01)
    assert trainer.fit(rows(), steps=2).history == plain.fit(rows(), steps=2).history
    assert_identical(trainer.weights(), plain.weights())


def test_noise_suggests_nothing_and_a_noisy_fall_is_found():
    rates = np.geomspace(1e-7, 10, 100)
    fall = 1 / (1 + (rates / 1e-3) ** 2) + 10 * rates
    for seed in range(30):
        noise = np.random.default_rng(seed).normal(0, 0.1, 100)
        assert LRCurve(rates, 2 + noise).suggestion is None
        assert 2e-4 < LRCurve(rates, fall + noise - 3).suggestion < 3e-3


def test_what_cannot_be_swept_is_refused():
    with pytest.raises(PolytrainError, match="min_lr < max_lr"):
        make(None).find_lr(rows(), min_lr=1, max_lr=0.1)
    with pytest.raises(PolytrainError, match="needs a loss and an optimizer"):
        make(None, optimizer=None).find_lr(rows())
    with pytest.raises(PolytrainError, match="not finite before any update"):
        make(None).find_lr((rows()[0] * np.nan, rows()[1]))
    with pytest.raises(PolytrainError, match="in the middle of a fit"):
        make(None, hooks=[At(1, lambda state: state.trainer.find_lr(rows()))]).fit(rows(), steps=2)


@pytest.mark.slow
def test_command_draws_the_curve_and_writes_nothing_else(cli, tmp_path):
    assert "Suggested: lr=" in cli("find-lr", "digits").out
    cli("find-lr", "digits", "--steps", 10)
    assert [path.name for path in tmp_path.iterdir()] == ["digits-lr.png"]
    Image.new("RGB", (1, 1)).save("mine.png")
    assert "did not draw" in cli("find-lr", "digits", "--out", "mine.png", status=2).err
