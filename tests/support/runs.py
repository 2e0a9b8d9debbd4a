"""A run with everything on that makes a resume hard."""

import os
import signal

from polytrain import hooks, optim
from tests.support.models import At, Noisy, changing_lr, convnet, images, make

STEPS_PER_EPOCH = 4


def hard_run(
    backend,
    out=None,
    *,
    steps=12,
    signal_at=None,
    dropout=0.3,
    precision="fp32",
    extra=(),
    checkpoint=None,
    **options,
):
    """Shuffling, augmentation, dropout, batch norm, accumulation, a short last batch and a moving average."""
    chosen = [hooks.MovingAverage(0.9), *extra]
    if signal_at is not None:
        chosen.append(At(signal_at, lambda state: os.kill(os.getpid(), signal.SIGTERM)))
    optimizer = optim.AdamW(changing_lr(0.02, 5000))
    given = {"precision": precision, "out": out, "checkpoint": checkpoint}
    trainer = make(backend, convnet(dropout), optimizer=optimizer, accumulate=2, hooks=chosen, **given)
    options = {"batch_size": 12, "log_every": 3, "resume": bool(out or checkpoint)} | options
    try:
        result = trainer.fit(Noisy(*images(43)), val=images(9, 1), steps=steps, **options)
    except SystemExit as stop:
        return stop.code
    return trainer.weights() | trainer.strategy.optimizer_state(), result
