"""FSDP over NCCL."""

import pytest

from polytrain import Device, Trainer, optim
from tests.sharding.jobs import fsdp, net, torch
from tests.support.models import assert_close, rows
from tests.support.processes import launch_forked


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


def test_fsdp_on_all_gpus_resumes_and_gives_the_cpus_numbers(gpu, tmp_path):
    pytest.importorskip("google_crc32c")
    exact, half = launch_forked(
        _sharded, tmp_path, Device(gpu, tf32=False), nproc=min(torch.cuda.device_count(), 4)
    )
    assert_close(exact, expected := _weights("single", "cpu", tmp_path / "alone", 8), 1e-8)
    assert_close(half, expected, 0.08)
