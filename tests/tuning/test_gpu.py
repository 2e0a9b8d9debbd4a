"""`precision="auto"` and `tune` on a real GPU."""

import numpy as np
import pytest

from polytrain import Trainer, losses, nn, optim, tune

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]

DATA = np.random.default_rng(0).normal(size=(256, 1024)).astype(np.float32), np.arange(256)


def make(**options):
    return Trainer(nn.Linear(1024, 1024), loss=losses.CrossEntropy(), optimizer=optim.Adam(), **options)


def test_auto_is_bf16_on_a_gpu_that_has_it():
    trainer = make(backend="torch", precision="auto")
    assert (trainer.program.precision.name == "bf16") == (torch.cuda.get_device_capability() >= (8, 0))
    assert np.isfinite(trainer.fit(DATA, epochs=1).metrics["train/loss"])


def test_tune_tries_cuda_graphs():
    found = tune(make, DATA, backend="torch", precision="fp32", time_limit=45)
    assert [own.problem for own in found.trials if own.options.get("compile") == "cuda-graphs"] == [None]
