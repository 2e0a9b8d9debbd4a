"""Times polytrain beside a peer, in turns, so that a drifting machine slows both alike."""

import re
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np


class Comparison(NamedTuple):
    ours: float
    theirs: float
    ratio: float
    low: float
    high: float

    @staticmethod
    def of(ours, theirs):
        low, ratio, high = np.percentile(np.divide(ours, theirs), [25, 50, 75]).tolist()
        return Comparison(float(np.median(ours)), float(np.median(theirs)), ratio, low, high)


def timed(function, units=1):
    """Turns a function into one that returns its seconds for each of `units`."""

    def run():
        started = time.perf_counter()
        function()
        return (time.perf_counter() - started) / units

    return run


def interleave(ours, peer, rounds, warm_up=True):
    """Each function does one round of work and returns seconds. A first round of each is left out."""
    if warm_up:
        ours(), peer()
    pairs = [(ours(), peer()) if number % 2 else (peer(), ours())[::-1] for number in range(rounds)]
    return Comparison.of(*np.transpose(pairs))


def megabytes(field):
    """Of this process, such as its resident memory "VmRSS", or the peak of that, "VmHWM"."""
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def fit_rounds(trainer, data, batch_size, steps):
    """Each call takes `steps` more steps in `fit`, and gives the seconds a step, from the first step to the last.

    Batching, logging and the reads of the device count. What `fit` does once, before its first step, does not.
    """
    from polytrain.tuning.trial import Stopwatch

    # For a user's hook, a translated model's weights would be copied back to torch in every round.
    trainer.hooks.append(watch := Stopwatch())
    last_step = 0

    def run():
        nonlocal last_step
        last_step = trainer.fit(data, steps=last_step + steps, batch_size=batch_size).step
        return watch.step_seconds

    return run
