"""FSDP on four processes, for a transformer of 101 million parameters under AdamW."""

from pathlib import Path

import numpy as np
import pytest

from benchmarks.timing import Comparison, fit_rounds, interleave, megabytes, timed
from polytrain import Trainer, launch, optim

torch = pytest.importorskip("torch")

PROCESSES, WIDTH, LAYERS, BATCH, TOKENS, ROUNDS = 4, 1024, 8, 8, 32, 11


class Transformer(torch.nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.embedding, self.head = torch.nn.Embedding(256, width), torch.nn.Linear(width, 256)
        self.layers = torch.nn.ModuleList(
            torch.nn.TransformerEncoderLayer(width, 8, 4 * width, 0.0, batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        )

    def forward(self, x):
        x = self.embedding(x)
        for layer in self.layers:
            x = layer(x)
        return self.head(x).transpose(1, 2)


def _tokens():
    return tuple(np.random.default_rng(0).integers(256, size=(2, BATCH, TOKENS)))


def _trainer(strategy, out=None, width=WIDTH):
    with torch.device("meta" if strategy == "fsdp" else "cpu"):
        model = Transformer(width)
    options = {"strategy": strategy, "out": out, "device": "cpu", "progress": False}
    return Trainer(model, loss=torch.nn.CrossEntropyLoss(), optimizer=optim.AdamW(1e-4), **options)


def _peaks(strategy, out, steps):
    # A tiny model loads all the code, which belongs to the idle size.
    _trainer(strategy, f"{out}-tiny", width=8).fit(_tokens(), steps=steps, batch_size=BATCH, resume=True)
    Path("/proc/self/clear_refs").write_text("5")
    idle = megabytes("VmRSS")
    trainer = _trainer(strategy, out)
    trainer.fit(_tokens(), steps=steps, batch_size=BATCH, checkpoint_every=2, resume=True)
    return trainer.strategy.gather(megabytes("VmHWM") - idle)


def test_peak_memory_through_building_training_saving_and_resuming(record, tmp_path, monkeypatch):
    # Otherwise glibc keeps what was freed, for both sides.
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", str(2**20))
    ours, theirs = (
        np.max([launch(_peaks, name, str(tmp_path / name), steps, nproc=PROCESSES) for steps in (3, 6)], axis=0)
        for name in ("fsdp", "ddp")
    )
    worst = [np.argmax(ours / theirs)]
    record("FSDP, peak memory above idle", "DDP", Comparison.of(ours[worst], theirs[worst]), 0.45, unit="MB")


def _steps():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    trainer, model = _trainer("fsdp"), Transformer()
    mesh = init_device_mesh("cpu", (PROCESSES,))
    for unit in (*model.layers, model):
        fully_shard(unit, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    x, y = (torch.from_numpy(array[trainer.strategy.rank :: PROCESSES].copy()) for array in _tokens())

    def by_hand():
        for _ in range(2):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
        torch.distributed.barrier()

    return interleave(fit_rounds(trainer, _tokens(), BATCH, 2), timed(by_hand, 2), ROUNDS)


def test_step(record):
    record("FSDP step, 4 processes", "hand-written FSDP2 loop", launch(_steps, nproc=PROCESSES), 1.05)
