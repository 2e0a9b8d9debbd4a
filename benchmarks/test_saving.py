"""How long a checkpoint of ResNet-50 with Adam holds training up."""

import time

import pytest

from benchmarks import workloads
from benchmarks.timing import interleave, timed
from polytrain import Hook
from polytrain.families.backbones import ResNet


class Pause(Hook):
    """Asks for a checkpoint, and notes when, so that the time until the next step can be taken."""

    def __init__(self):
        self.paused_at = self.seconds = None

    def on_start(self, state):
        self._first = state.step + 1

    def after_step(self, state, report):
        if state.step == self._first:
            state.request_checkpoint()
            self.paused_at = time.perf_counter()


def test_saving_resnet50_with_adam(record, tmp_path):
    torch, torchvision = pytest.importorskip("torch"), pytest.importorskip("torchvision")
    data, pause = workloads.data(2, 2, 32, 32, 3), Pause()
    trainer = workloads.trainer(ResNet("resnet50", 1000), "torch", out=tmp_path / "run", hooks=[pause])
    take_step, last_step = trainer.strategy.train_step, 0

    def train_step(*arguments):
        if pause.paused_at is not None:
            pause.seconds, pause.paused_at = time.perf_counter() - pause.paused_at, None
        take_step(*arguments)

    def ours():
        nonlocal last_step
        last_step = trainer.fit(data, steps=last_step + 2, batch_size=2, checkpoint_every=None).step
        return pause.seconds

    trainer.strategy.train_step = train_step
    net = torchvision.models.resnet50()
    optimizer = torch.optim.Adam(net.parameters(), fused=True)
    net(torch.zeros(2, 3, 32, 32)).sum().backward()
    optimizer.step()

    def save():
        torch.save({"model": net.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "peer.pt")

    def peer():
        # A new file each time, as in a run: replacing one in place adds the time to free it.
        (tmp_path / "peer.pt").unlink(missing_ok=True)
        return timed(save)()

    record("pause to save ResNet-50, Adam", "torch.save", interleave(ours, peer, 9), 0.5)
