"""A run that loses a process once, for Ray, submitit and elastic torchrun. `python -m` runs it under one of them."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np

from polytrain import Hook, hooks, optim
from polytrain.distributed import cluster
from tests.support.models import make, rows

STEPS = 24


class Mishaps(Hook):
    """`plan` has, by step, a rank and the signal that it gets there, once. Each start is noted."""

    def __init__(self, folder, plan):
        self.folder, self.plan = Path(folder), plan

    def on_start(self, state):
        if state.is_chief:
            with (self.folder / "starts").open("a") as starts:
                print(state.step, state.strategy.processes, file=starts)

    def after_step(self, state, report):
        rank, number = self.plan.get(state.step, (None, None))
        if rank == state.rank and not (sign := self.folder / f"mishap-{state.step}").exists():
            sign.touch()
            time.sleep(0.3)  # for the last save
            if number is None:
                os.kill(os.getppid(), signal.SIGKILL)
            os.kill(os.getpid(), number or signal.SIGKILL)
        # It waits there until another host has joined.
        if rank == "pause" and not (sign := self.folder / "paused").exists():
            time.sleep(0.5)
            sign.touch()
            while not state.requests.signal:
                time.sleep(0.05)


def train(folder, plan, backend="torch", strategy="auto", out=None, lr=0.05, more=(), **options):
    chosen = [Mishaps(folder, plan), *more]
    settings = {"precision": "fp64", "optimizer": optim.AdamW(lr), "strategy": strategy, "hooks": chosen}
    trainer = make(backend, out=out, **settings)
    trainer.fit(rows(36), val=rows(7), steps=STEPS, batch_size=9, **options)
    weights = trainer.weights()
    if trainer.strategy.rank == 0:
        np.savez(Path(folder, "weights.npz"), **weights)
    return weights


def starts(folder):
    return [tuple(map(int, line.split())) for line in Path(folder, "starts").read_text().splitlines()]


def _under_ray(folder):
    import ray
    from pyarrow import fs
    from ray import tune
    from ray.train import CheckpointConfig, FailureConfig, RunConfig, ScalingConfig
    from ray.train.torch import TorchConfig, TorchTrainer

    from tests.integrations import preemptible

    ray.init(
        num_cpus=3, num_gpus=2, include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=2**27
    )
    settings = RunConfig(
        name="train",
        storage_path=Path(folder).name,
        storage_filesystem=fs.SubTreeFileSystem(str(Path(folder).parent), fs.LocalFileSystem()),
        failure_config=FailureConfig(max_failures=1),
        checkpoint_config=CheckpointConfig(num_to_keep=2),
    )

    def worker():
        # Each has half of the same GPU, which exists only in Ray's books.
        assert cluster.local_device(2) == 0
        preemptible.train(folder, {10: (1, signal.SIGKILL)}, strategy="fsdp")

    halves = ScalingConfig(num_workers=2, use_gpu=True, resources_per_worker={"GPU": 0.5, "CPU": 1})
    result = TorchTrainer(
        worker, torch_config=TorchConfig("gloo"), scaling_config=halves, run_config=settings
    ).fit()

    def trial(config):
        assert cluster.local_device(2) is None
        Path(trial_folder := f"{folder}/{config['lr']}").mkdir(exist_ok=True)
        preemptible.train(trial_folder, {10: (0, signal.SIGKILL)}, lr=config["lr"], more=[hooks.RayReport()])

    best = tune.Tuner(
        trial,
        param_space={"lr": tune.grid_search([0.05])},
        tune_config=tune.TuneConfig(metric="val/loss", mode="min"),
        run_config=tune.RunConfig(name="tune", storage_path=folder, failure_config=tune.FailureConfig(1)),
    ).fit().get_best_result()  # fmt: skip
    found = [
        {"metrics": run.metrics, "checkpoint": str(Path(folder).parent / run.checkpoint.path)}
        for run in (result, best)
    ]
    Path(folder, "results.json").write_text(json.dumps(found, default=str))


if __name__ == "__main__":
    if sys.argv[1] == "ray":
        _under_ray(sys.argv[2])
    else:
        train(
            sys.argv[2],
            {10: (1, None), 18: ("pause", None)},
            strategy="fsdp",
            out=f"{sys.argv[2]}/run",
            resume=True,
        )
