"""A user's script, which knows nothing of its launcher: `train.py BACKEND OUT STEPS [FAULT] [NPROC]`."""

import os
import signal
import sys
import time
from pathlib import Path

from polytrain import Hook, launch
from tests.distributed.scenarios import hard_fit, hard_trainer


class Fault(Hook):
    waits = False

    def __init__(self, kind, out):
        self.kind, self.out = kind, Path(out)

    def on_start(self, state):
        self.out.with_name(f"pid-{state.rank}").write_text(str(os.getpid()))

    def after_step(self, state, report):
        if self.kind == "slow":
            time.sleep(0.02)
        if state.step != 8 or state.rank != (self.kind != "kill-chief"):
            return
        if self.kind == "raise":
            raise KeyError("the first cause")
        if self.kind in ("kill", "kill-chief", "terminate"):
            os.kill(os.getpid(), signal.SIGTERM if self.kind == "terminate" else signal.SIGKILL)


def main(backend, out, steps, fault="none"):
    trainer = hard_trainer(backend, "auto", out=out, hooks=[Fault(fault, out)], progress=True)
    hard_fit(trainer, int(steps), resume=True)
    print(f"replica {trainer.strategy.rank} of {trainer.strategy.processes} is done", flush=True)


if __name__ == "__main__":
    launch(main, *sys.argv[1:5], nproc=int(sys.argv[5]) if sys.argv[5:] else 1)
