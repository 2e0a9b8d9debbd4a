"""FSDP over NCCL, and recovery from a GPU's real lack of memory."""

import numpy as np
import pytest

from polytrain import Device, Trainer, launch, losses, nn, optim
from tests.sharding.jobs import fsdp, net, torch
from tests.support.models import assert_close, rows

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]


def _weights(strategy, device, out, steps, precision="fp64"):
    options = {"strategy": strategy, "device": device, "out": out, "precision": precision, "progress": False}
    trainer = Trainer(
        net(), loss=torch.nn.CrossEntropyLoss(), optimizer=optim.AdamW(0.01), clip_norm=1, **options
    )
    trainer.fit(rows(), val=rows(3), steps=steps, batch_size=16, resume=True)
    return trainer.weights()


def _sharded(folder, device):
    _weights("fsdp", device, folder / "run", 4)
    resumed = _weights(fsdp(activation_checkpointing=True), device, folder / "run", 8)
    return resumed, _weights("fsdp", device, folder / "half", 8, "bf16")


def test_fsdp_on_all_gpus_resumes_and_gives_the_cpus_numbers(tmp_path):
    exact, half = launch(
        _sharded, tmp_path, Device("cuda", tf32=False), nproc=min(torch.cuda.device_count(), 4)
    )
    assert_close(exact, expected := _weights("single", "cpu", tmp_path / "alone", 8), 1e-9)
    assert_close(half, expected, 0.05)


@pytest.mark.filterwarnings("ignore:Memory ran out")
def test_auto_accumulate_finishes_under_a_limit():
    x = np.random.default_rng(0).normal(size=(8192, 2))

    def fit(accumulate):
        model = nn.Sequential(nn.Linear(2, 8192), nn.Tanh(), nn.Linear(8192, 2))
        options = {"backend": "torch", "device": "cuda", "precision": "fp64", "progress": False}
        trainer = Trainer(model, loss=losses.MSE(), optimizer=optim.SGD(1e-4), accumulate=accumulate, **options)
        result = trainer.fit((x, x), val=(x, x), steps=2, batch_size=len(x))
        return trainer.weights(), result.metrics.get("train/micro_batch_size")

    expected, _ = fit(1)
    torch.cuda.empty_cache()
    # One layer's outputs take 512 MiB.
    limit = torch.cuda.memory_reserved() + 700 * 2**20
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.get_device_properties(0).total_memory)
    try:
        found, size = fit("auto")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert size < len(x)
    assert_close(found, expected, 1e-9)
