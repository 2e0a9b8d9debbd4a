"""`deterministic=True` on a GPU, where torch raises for each gradient that it cannot repeat."""

import numpy as np
import pytest

from polytrain import Device, Trainer, losses, nn, ops, optim
from polytrain.families.assembly import Training
from tests.support import simulated_cuda
from tests.support.models import assert_close, assert_identical
from tests.support.recipes import SMALL_RECIPES, small_recipe


@pytest.fixture
def repeatable(gpu, torch):
    yield Device(gpu, deterministic=True, tf32=False)
    torch.use_deterministic_algorithms(False)


@pytest.fixture(autouse=True)
def _as_in_the_lowest_torch(monkeypatch):
    if simulated_cuda.is_installed():
        from tests.support.simulated_cuda import rules

        monkeypatch.setattr(rules, "_VARYING", rules._VARYING | {"max_pool3d_with_indices_backward"})


class _Resize(nn.Module):
    def __init__(self, *size):
        self.size = size

    def forward(self, x):
        return ops.resize(x, self.size)


@pytest.mark.parametrize(
    ("dims", "layer"),
    [
        (3, nn.MaxPool3d(3, 2, 1)),
        (3, nn.MaxPool3d((1, 2, 2), padding=(0, 1, 1))),
        (3, nn.AvgPool3d((2, 3, 3), (1, 2, 3), (0, 1, 1))),
        (3, nn.AdaptiveAvgPool3d((2, 3, 4))),
        (3, nn.AdaptiveAvgPool3d(1)),
        (2, nn.AdaptiveAvgPool2d((3, 8))),
        (1, _Resize(9)),
        (2, _Resize(9, 4)),
        (3, _Resize(9, 4, 7)),
    ],
)
def test_layer_gives_the_cpus_numbers(repeatable, dims, layer):
    x = np.random.default_rng(0).normal(size=(4, *(5, 6, 7)[:dims], 2))
    runs = []
    for device in ("cpu", repeatable):
        # The ReLU makes ties.
        model = nn.Sequential(nn.Linear(2, 3), nn.ReLU(), layer)
        trainer = Trainer(
            model, backend="torch", loss=losses.L1(), optimizer=optim.SGD(0.5), device=device, progress=False
        )
        trainer.fit((x, np.random.default_rng(1).normal(size=trainer.predict(x).shape)), steps=2)
        runs.append(trainer.weights())
    assert_close(*runs, 1e-5)


@pytest.mark.parametrize("name", SMALL_RECIPES)
def test_recipe_repeats_itself(repeatable, name):
    made_up = {} if name == "digits" else {"data__synthetic": 4, "batch_size": 2}
    training, runs = Training(small_recipe(name, **made_up)), []
    for _ in range(2):
        trainer = training.trainer(backend="torch", device=repeatable, progress=False)
        trainer.fit(training.data, steps=2, batch_size=2)
        runs.append(trainer.weights())
    assert_identical(*runs)
