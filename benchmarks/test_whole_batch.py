"""What it costs to show a contrastive loss the whole batch, beside plain accumulation, which gives another update."""

from pathlib import Path

import numpy as np
import pytest

from benchmarks import workloads
from benchmarks.timing import fit_rounds, interleave, megabytes, timed
from polytrain import losses, nn, ops
from tests.support.processes import in_new_process

BATCH_SIZE, MICRO_BATCHES, STEPS = 256, 8, 2
TOKENS, WIDTH = 32, 128


class Tower(nn.Module):
    def __init__(self):
        self.blocks = nn.Sequential(
            *(nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0) for _ in range(4))
        )

    def forward(self, x):
        return ops.mean(self.blocks(x), 1)


class TwoTowers(nn.Module):
    def __init__(self):
        self.queries, self.answers = Tower(), Tower()

    def forward(self, x):
        return self.queries(x)


def contrastive(model, batch):
    scores = ops.matmul(model.queries(batch[0]), ops.moveaxis(model.answers(batch[1]), 0, 1))
    return ops.mean(
        ops.cross_entropy(scores, ops.asarray(np.arange(scores.shape[0]), like=scores, dtype="int64"))
    )


def pairs(rows):
    return tuple(np.random.default_rng(0).normal(size=(2, rows, TOKENS, WIDTH)).astype(np.float32))


def test_time(record, backend):
    def rounds(loss):
        trainer = workloads.trainer(TwoTowers(), backend, loss=loss, accumulate=MICRO_BATCHES)
        return fit_rounds(trainer, pairs(BATCH_SIZE * STEPS), BATCH_SIZE, STEPS)

    comparison = interleave(rounds(contrastive), rounds(losses.Separable(contrastive)), 9)
    record(f"Two towers in 8 micro-batches, {backend}", "plain accumulation", comparison, 1.45)


def test_time_beside_a_plain_loop(record):
    torch = pytest.importorskip("torch")
    data = pairs(BATCH_SIZE * STEPS)
    model = workloads.trainer(TwoTowers(), "torch").native.train()
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def by_hand():
        for batch in workloads.shuffled_batches(*data, BATCH_SIZE):
            optimizer.zero_grad()
            for part in zip(*(torch.from_numpy(side).chunk(MICRO_BATCHES) for side in batch), strict=True):
                (contrastive(model, part) / MICRO_BATCHES).backward()
            optimizer.step()

    trainer = workloads.trainer(TwoTowers(), "torch", loss=contrastive, accumulate=MICRO_BATCHES)
    comparison = interleave(fit_rounds(trainer, data, BATCH_SIZE, STEPS), timed(by_hand, STEPS), 9)
    record("Two towers in 8 micro-batches, torch", "plain accumulation by hand", comparison, 1.45)


def _peak_of_a_step(backend, accumulate):
    """Over what the process holds before it. A small step of another Trainer has loaded the libraries."""
    trainer = workloads.trainer(TwoTowers(), backend, loss=contrastive, accumulate=2)
    trainer.fit(pairs(16), steps=1, batch_size=16)
    data = pairs(4 * BATCH_SIZE)
    trainer = workloads.trainer(TwoTowers(), backend, loss=contrastive, accumulate=accumulate)
    Path("/proc/self/clear_refs").write_text("5")
    before = megabytes("VmRSS")
    trainer.fit(data, steps=1, batch_size=len(data[0]))
    return megabytes("VmHWM") - before


def test_memory(record, backend):
    peaks = interleave(
        lambda: in_new_process(_peak_of_a_step, backend, MICRO_BATCHES),
        lambda: in_new_process(_peak_of_a_step, backend, 1),
        1,
        warm_up=False,
    )
    record(f"Two towers in 8 micro-batches, {backend}", "the unsplit step", peaks, 0.35, unit="MB")


@pytest.fixture(params=["torch", "tf"])
def backend(request):
    pytest.importorskip({"tf": "tensorflow"}.get(request.param, request.param))
    return request.param
