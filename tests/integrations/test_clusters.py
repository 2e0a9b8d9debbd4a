"""Jobs that lose a process end with the weights of an unbroken run."""

import json
import os
import random
import signal
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from importlib import import_module

import numpy as np
import pytest

import polytrain
from polytrain import Hook, PolytrainError, hooks, nn, optim
from polytrain.checkpoint import shards, store
from polytrain.distributed.network import ports
from tests.distributed.launchers import started
from tests.integrations import preemptible
from tests.support.isolation import isolated_python
from tests.support.models import Noisy, assert_close, assert_identical, make, read_log, read_summary, rows
from tests.support.places import REPOSITORY
from tests.support.processes import launch_forked

# Its import closes every logging handler. Under `capsys`, TensorFlow's would take pytest's own stream with it.
with suppress(ImportError):
    import_module("submitit")


@pytest.fixture(scope="module")
def unbroken(torch, tmp_path_factory):
    return preemptible.train(tmp_path_factory.mktemp("unbroken"), {})


def _weights(folder):
    with np.load(folder / "weights.npz") as saved:
        return dict(saved)


@pytest.mark.launchers
def test_ray_train_and_ray_tune_get_reports_and_resume(unbroken, tmp_path):
    pytest.importorskip("ray.train")
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2"}
    isolated_python("-m", "tests.integrations.preemptible", "ray", tmp_path, cwd=REPOSITORY, **quiet)
    results = json.loads((tmp_path / "results.json").read_text())
    for folder, size, result in zip((tmp_path, tmp_path / "0.05"), (2, 1), results, strict=True):
        assert preemptible.starts(folder) == [(0, size), (8, size)]
        assert_close(_weights(folder), unbroken, 1e-9)
        (loaded := make("torch", precision="fp64")).load(result["checkpoint"])
        assert_close(loaded.weights(), unbroken, 1e-9)
        assert result["metrics"]["val/loss"] == pytest.approx(loaded.evaluate(rows(7))["loss"])


def test_ray_report_outside_ray_is_refused():
    with pytest.raises(PolytrainError, match="works in a Ray Train worker"):
        make(None, hooks=[hooks.RayReport()]).fit(rows(), steps=1)


@pytest.mark.launchers
def test_submitit_job_outlives_sigterm_and_is_requeued_after_preemption_and_after_a_kill(
    unbroken, tmp_path, monkeypatch
):
    pytest.importorskip("submitit")
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY))
    plan = {2: (1, signal.SIGTERM), 6: (1, signal.SIGUSR2), 18: (0, signal.SIGKILL)}
    train = partial(preemptible.train, strategy="fsdp", out=tmp_path / "run", resume=True)
    job = polytrain.submit(train, tmp_path, plan, logs=tmp_path / "logs", nproc=2, local=True)
    for weights in job.results():
        assert_close(weights, unbroken, 1e-9)
    assert preemptible.starts(tmp_path) == [(0, 2), (6, 2), (16, 2)]


@pytest.mark.launchers
@pytest.mark.parametrize(
    ("visible", "gpus", "expected"), [(None, None, None), ("2,3", None, "2,3"), ("2,3", 1, "2")]
)
def test_local_job_sees_the_gpus_of_its_submitter(visible, gpus, expected, tmp_path, monkeypatch):
    pytest.importorskip("submitit")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
    if visible is None:
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    job = polytrain.submit(os.getenv, "CUDA_VISIBLE_DEVICES", logs=tmp_path, local=True, gpus_per_node=gpus)
    assert job.result() == expected


@pytest.mark.launchers
def test_submit_command_trains_a_recipe(cli, tmp_path, monkeypatch):
    pytest.importorskip("submitit")
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY))
    assert "has finished" in cli("submit", "digits", "steps=3", "--out", "run", "--local", "--wait").out
    assert read_summary(tmp_path / "run")["step"] == 3
    assert "already holds a run" in cli("submit", "digits", "--out", "run", "--local", status=2).err


def test_submit_command_writes_its_options_for_sbatch(cli, tmp_path, monkeypatch):
    pytest.importorskip("submitit")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "no sbatch" in cli("submit", "digits", "--out", "run", status=2).err
    for name in ("sbatch", "srun"):
        (tmp_path / name).write_text('#!/bin/sh\necho "Submitted batch job 41"\n')
        (tmp_path / name).chmod(0o755)
    options = "--nodes 2 --nproc 4 --gpus 4 --time-limit 2h --partition long --sbatch account=vision --sbatch exclusive"
    assert "Submitted job 41" in cli("submit", "digits", "--out", "run", *options.split()).out
    lines = (tmp_path / "run/slurm/41_submission.sh").read_text().splitlines()
    wanted = "nodes=2 ntasks-per-node=4 gpus-per-node=4 time=120 partition=long account=vision exclusive signal=USR2@90"
    assert {f"#SBATCH --{option}" for option in wanted.split()} <= set(lines)


def _agent(port, folder, is_host):
    rendezvous = f"is_host={is_host},last_call_timeout=8,keep_alive_interval=1,keep_alive_max_attempt=5"
    options = ["--nnodes", "1:2", "--nproc-per-node", 1, "--max-restarts", 3, "--monitor-interval", 0.1]
    options += ["--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{port}", "--rdzv-conf", rendezvous]
    script = ["--local-addr", "127.0.0.1", "-m", "tests.integrations.preemptible", "torchrun", folder]
    return [
        (
            [sys.executable, "-m", "torch.distributed.run", *options, *script],
            {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"},
        )
    ]


@pytest.mark.launchers
@pytest.mark.exhaustive
def test_elastic_torchrun_goes_on_as_a_host_leaves_and_another_joins(unbroken, tmp_path):
    port = ports.reserve()
    with started(_agent(port, tmp_path, 1) + _agent(port, tmp_path, 0)) as (first, _):
        deadline = time.monotonic() + 200
        while not (tmp_path / "paused").exists() and first.poll() is None and time.monotonic() < deadline:
            time.sleep(0.1)
        with started(_agent(port, tmp_path, 0)):
            output = first.communicate(timeout=120)[0]
    assert first.returncode == 0, output
    assert [size for _, size in preemptible.starts(tmp_path)] == [2, 1, 2]
    assert_close(_weights(tmp_path), unbroken, 1e-9)


class _Killer(Hook):
    """Kills one process after a random time, or in the middle of a file of a save."""

    def __init__(self, number):
        self.rng = random.Random(number)

    def on_start(self, state):
        rank, in_save, delay, files = (self.rng.randrange(bound) for bound in (2, 2, 200, 6))
        if state.rank != rank:
            return
        kill = partial(os.kill, os.getpid(), signal.SIGKILL)
        if not in_save:
            return threading.Timer(delay / 1000, kill).start()
        counts = iter(range(files, -99, -1))

        def cut_short(chunks):
            for chunk in chunks:
                yield chunk
                if next(counts) == 0:
                    kill()

        checksummed, write = shards.checksummed, store._write
        shards.checksummed = lambda *arguments: cut_short(checksummed(*arguments))
        store._write = lambda file, chunks: write(file, cut_short(chunks))


def _killed_run(out, steps, number):
    model = nn.Sequential(nn.Linear(6, 13), nn.BatchNorm1d(13, sync=True), nn.Dropout(0.2), nn.Linear(13, 3))
    chosen = [hooks.MovingAverage(0.9), *([] if number is None else [_Killer(number)])]
    trainer = make("torch", model, strategy="fsdp", optimizer=optim.AdamW(0.01), out=out, hooks=chosen)
    trainer.fit(
        Noisy(*rows()), val=rows(7), steps=steps, batch_size=8, checkpoint_every=2, log_every=5, resume=True
    )
    return trainer.weights()


@pytest.mark.launchers
@pytest.mark.exhaustive
def test_twenty_kills_of_a_sharded_run_change_no_bit(torch, tmp_path):
    for number in range(20):
        with pytest.raises(PolytrainError, match="killed by SIGKILL"):
            launch_forked(_killed_run, tmp_path / "killed", 10**6, number, nproc=2)
    reached = store.FolderStore(store.AnyPath(str(tmp_path / "killed/checkpoints"))).steps()[-1]
    assert reached > 20
    found, expected = (
        launch_forked(_killed_run, tmp_path / name, reached + 7, None, nproc=2)
        for name in ("killed", "unbroken")
    )
    assert_identical(found, expected)
    assert read_log(tmp_path / "killed") == read_log(tmp_path / "unbroken")
