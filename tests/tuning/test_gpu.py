"""`precision="auto"` and `tune` on a GPU."""

import numpy as np
import pytest

from polytrain import Trainer, losses, nn, optim, tune
from tests.support import simulated_cuda

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("gpu")

DATA = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32), np.arange(64)


def make(classes=64, **options):
    return Trainer(nn.Linear(64, classes), loss=losses.CrossEntropy(), optimizer=optim.Adam(), **options)


def test_auto_is_bf16_on_a_gpu_that_has_it():
    trainer = make(2**14, backend="torch", precision="auto")
    assert (trainer.program.precision.name == "bf16") == (torch.cuda.get_device_capability() >= (8, 0))
    assert np.isfinite(trainer.fit(DATA, epochs=1).metrics["train/loss"])


def test_tune_tries_cuda_graphs():
    pytest.importorskip("cloudpickle")
    # On a real GPU, torch.compile would take the rest of a longer limit.
    limit = 280 if simulated_cuda.is_installed() else 45
    found = tune(make, DATA, backend="torch", precision="fp32", steps=5, time_limit=limit)
    assert [trial.problem for trial in found.trials if trial.options.get("compile") == "cuda-graphs"] == [None]
