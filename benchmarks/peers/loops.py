"""Other ways to take the same steps on torch, each set up as its manual advises. Each gives seconds a step.

`loss(net, batch)` is the user's part, and `batches()` gives one epoch.
"""

import logging
import time
import warnings
from importlib.util import find_spec

import pytest
import torch

from benchmarks.timing import timed

LIGHTNING = next(filter(find_spec, ["lightning", "pytorch_lightning"]), None)
"""The name of the package, which is published under two."""


def plain(net, loss, batches, steps, **adam):
    optimizer = torch.optim.Adam([weight for weight in net.parameters() if weight.requires_grad], 1e-3, **adam)

    def epoch():
        for batch in batches():
            optimizer.zero_grad()
            loss(net, batch).backward()
            optimizer.step()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    return timed(epoch, steps)


def ignite(net, loss, batches, steps):
    optimizer = torch.optim.Adam(net.parameters(), 1e-3)
    engine = pytest.importorskip("ignite.engine").create_supervised_trainer(
        net, optimizer, torch.nn.CrossEntropyLoss()
    )
    return timed(lambda: engine.run(batches(), max_epochs=1, epoch_length=steps), steps)


def accelerate(net, loss, batches, steps):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    net, optimizer = accelerator.prepare(net, torch.optim.Adam(net.parameters(), 1e-3))

    def epoch():
        for batch in batches():
            optimizer.zero_grad()
            accelerator.backward(loss(net, batch))
            optimizer.step()

    return timed(epoch, steps)


def lightning(net, loss, batches, steps, device="cpu", precision="32-true", **adam):
    """Without its logger, checkpoints and bar, and timed from its first step to its last."""
    package = pytest.importorskip(LIGHTNING or "lightning")
    for name in ("lightning.pytorch", "pytorch_lightning"):
        logging.getLogger(name).setLevel(logging.ERROR)

    class Module(package.LightningModule):
        def training_step(self, batch):
            return loss(self.net, batch)

        def configure_optimizers(self):
            return torch.optim.Adam(
                [weight for weight in self.parameters() if weight.requires_grad], 1e-3, **adam
            )

        def on_train_start(self):
            self.started = time.perf_counter()

        def on_train_end(self):
            if device != "cpu":
                torch.cuda.synchronize()
            self.seconds = time.perf_counter() - self.started

    module = Module()
    module.net = net
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )

    def run():
        with warnings.catch_warnings(action="ignore"):
            package.Trainer(accelerator=device, devices=1, precision=precision, max_steps=steps, **quiet).fit(
                module, batches()
            )
        return module.seconds / steps

    return run
