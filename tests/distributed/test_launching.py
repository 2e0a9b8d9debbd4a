"""Launchers, and what becomes of a job when one of its processes or links fails."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from polytrain import PolytrainError, Trainer, launch
from polytrain.distributed import cluster
from polytrain.distributed.network import ports
from tests.distributed.launchers import finish, slurm, started, tf_config, under
from tests.distributed.scenarios import hard_fit, hard_trainer
from tests.support.models import assert_close, read_log, read_summary, saved_steps
from tests.support.places import python

pytestmark = pytest.mark.launchers

SCRIPT = ["-m", "tests.distributed.train"]
FOREVER = 10**6


def wait_for_a_checkpoint(run, processes):
    while not saved_steps(run):
        assert all(process.poll() is None for process in processes), finish(processes)
        time.sleep(0.2)


def assert_like_one_device(backend, run, steps):
    expected, found = hard_trainer(backend, "single"), hard_trainer(backend, "single")
    hard_fit(expected, steps)
    found.load(run)
    assert_close(found.weights(), expected.weights(), 1e-9)


def assert_resumes(backend, run):
    steps = max(saved_steps(run)) + 4
    hard_fit(hard_trainer(backend, "single", out=run), steps, resume=True)
    assert_like_one_device(backend, run, steps)


def assert_no_process_is_left(folder):
    pids = [int(path.read_text()) for path in folder.glob("pid-*")]
    assert len(pids) == 2 and not any(Path(f"/proc/{pid}/fd/1").exists() for pid in pids)


@pytest.mark.parametrize("launcher", ["torchrun", "slurm", "tf_config", "horovodrun"])
@pytest.mark.sampled("torch-torchrun", "torch-slurm", "tf-tf_config")
def test_script_needs_no_change_under_a_launcher(backend, launcher, tmp_path):
    with started(under(launcher, [*SCRIPT, backend, tmp_path / "run", 7])) as processes:
        statuses, outputs = finish(processes)
    output = "".join(outputs)
    assert not any(statuses) and "replica 1 of 2 is done" in output and output.count("step 7/7") == 1, output
    assert len(list((tmp_path / "run/tensorboard").iterdir())) == 1
    assert_like_one_device(backend, tmp_path / "run", 7)


@pytest.mark.sampled("torch")
def test_nproc_gives_the_commands_numbers_on_one_device(backend, cli, tmp_path):
    options = ["precision=fp64", "steps=6", "batch_size=9", "pictures.count=2", "--backend", backend]
    cli("train", "digits", *options, "--out", "one")
    done = python("-m", "polytrain", "train", "digits", *options, "--out", "two", "--nproc", 2, cwd=tmp_path)
    assert done.stdout.count("Finished") == 1
    assert_close(Trainer.from_run("two").weights(), Trainer.from_run("one").weights(), 1e-9)
    scores = json.loads(python("-m", "polytrain", "eval", "two", "--nproc", 2, "--json", cwd=tmp_path).stdout)
    assert_close(scores, {key: read_log(tmp_path / "one")[-1][key] for key in scores}, 1e-9)


def test_mistake_under_nproc_is_shown_once_with_status_2(tmp_path):
    done = python(
        "-m", "polytrain", "train", "segmentation", "--data", "nowhere", "--nproc", 2, cwd=tmp_path, status=2
    )
    assert done.stderr.count("\n") == 1 and "nowhere does not exist" in done.stderr
    with pytest.raises(PolytrainError, match="top of a module"):
        launch(lambda: None, nproc=2)


@pytest.mark.parametrize(
    ("backend", "fault", "cause"),
    [
        ("torch", "raise", "KeyError: 'the first cause'"),
        ("torch", "kill", "Replica 1 was killed by SIGKILL"),
        ("torch", "kill-chief", "Replica 0 was killed"),
        ("tf", "kill", "Replica 1 was killed by SIGKILL"),
    ],
    indirect=["backend"],
)
def test_all_exit_when_one_fails_and_the_run_resumes(backend, fault, cause, tmp_path):
    with started([([sys.executable, *SCRIPT, backend, tmp_path / "run", FOREVER, fault, 2], {})]) as processes:
        wait_for_a_checkpoint(tmp_path / "run", processes)
        [status], [output] = finish(processes, timeout=60)
    assert status == 1 and output.count(cause) == 1 and "Connection" not in output, output
    assert_no_process_is_left(tmp_path)
    assert fault == "kill-chief" or read_summary(tmp_path / "run")["status"] == "failed"
    assert_resumes(backend, tmp_path / "run")


@pytest.mark.sampled("torch")
def test_without_a_supervisor_the_others_exit_too(backend, tmp_path):
    command, port = [sys.executable, *SCRIPT, backend, tmp_path / "run", FOREVER, "raise"], ports.reserve(2)
    with started([(command, slurm(rank, port)) for rank in range(2)]) as processes:
        wait_for_a_checkpoint(tmp_path / "run", processes)
        statuses, outputs = finish(processes, timeout=60)
    assert statuses == [1, 1] and "".join(outputs).count("KeyError: 'the first cause'") == 1, outputs
    assert_resumes(backend, tmp_path / "run")


@pytest.mark.sampled("tf")
def test_sigterm_to_one_replica_saves_one_checkpoint_for_all(backend, tmp_path):
    done = python(*SCRIPT, backend, tmp_path / "run", FOREVER, "terminate", 2, status=128 + signal.SIGTERM)
    summary = read_summary(tmp_path / "run")
    assert summary["status"] == "interrupted" and summary["step"] == saved_steps(tmp_path / "run")[-1] >= 8
    assert done.stderr.count("resume=True") == 1
    assert_resumes(backend, tmp_path / "run")


@pytest.mark.parametrize("is_ignored", [False, True])
def test_launcher_passes_a_hangup_on_unless_it_is_ignored(torch, is_ignored, tmp_path):
    command = [*["nohup"] * is_ignored, sys.executable, *SCRIPT, "torch", tmp_path / "run", FOREVER, "slow", 2]
    with started([(command, {})]) as processes:
        wait_for_a_checkpoint(tmp_path / "run", processes)
        processes[0].send_signal(signal.SIGHUP)
        if is_ignored:
            processes[0].send_signal(signal.SIGUSR2)
        [status], [output] = finish(processes, timeout=60)
    cause = signal.SIGUSR2 if is_ignored else signal.SIGHUP
    assert status == 128 + cause and f"Stopped by {cause.name}" in output, output
    assert read_summary(tmp_path / "run")["status"] == "interrupted"


def test_replicas_end_with_a_killed_launcher(torch, tmp_path):
    with started([([sys.executable, *SCRIPT, "torch", tmp_path / "run", FOREVER, "slow", 2], {})]) as processes:
        wait_for_a_checkpoint(tmp_path / "run", processes)
        processes[0].kill()
        finish(processes, timeout=60)
    assert_no_process_is_left(tmp_path)


@pytest.fixture
def hosts():
    """Two network namespaces joined by a cable, and a function that sets the cable up or down."""
    if not (hasattr(os, "geteuid") and os.geteuid() == 0 and shutil.which("ip")):
        pytest.skip("making network namespaces needs root and iproute2")
    names = [f"polytrain-{os.getpid()}-{number}" for number in range(2)]

    def ip(*arguments):
        subprocess.run(["ip", *arguments], check=True, capture_output=True)

    with ExitStack() as stack:
        for name in names:
            try:
                ip("netns", "add", name)
            except subprocess.CalledProcessError as error:
                pytest.skip(f"this system does not allow network namespaces: {error.stderr.decode()}")
            stack.callback(ip, "netns", "delete", name)
        ip("-n", names[0], "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", names[1])
        for number, name in enumerate(names, 1):
            ip("-n", name, "address", "add", f"10.77.0.{number}/24", "dev", "cable")
            ip("-n", name, "link", "set", "cable", "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield names, lambda state: ip("-n", names[1], "link", "set", "cable", state)


@pytest.mark.hosts
@pytest.mark.sampled("torch")
def test_two_hosts_exit_when_their_link_is_cut_and_then_resume(backend, hosts, tmp_path):
    """The hosts share no folder."""
    names, set_cable = hosts

    def on_hosts(steps, port):
        for rank, name in enumerate(names):
            variables = {
                "RANK": str(rank),
                "WORLD_SIZE": "2",
                "MASTER_ADDR": "10.77.0.1",
                "MASTER_PORT": str(port),
            }
            if backend == "tf":
                variables = tf_config(rank, [f"10.77.0.{number}:{port}" for number in (1, 2)])
            command = [
                "ip",
                "netns",
                "exec",
                name,
                sys.executable,
                *SCRIPT,
                backend,
                tmp_path / f"run-{rank}",
                steps,
                "slow",
            ]
            yield command, variables | {"GLOO_SOCKET_IFNAME": "cable", "no_proxy": "10.77.0.1,10.77.0.2"}

    with started(on_hosts(FOREVER, 29500)) as processes:
        wait_for_a_checkpoint(tmp_path / "run-0", processes)
        set_cable("down")
        statuses, outputs = finish(processes, timeout=60)
    assert statuses == [1, 1] and all(
        "has lost contact" in output and "--resume" in output for output in outputs
    ), outputs
    set_cable("up")
    steps = saved_steps(tmp_path / "run-0")[-1] + 5
    with started(on_hosts(steps, 29600)) as processes:
        statuses, outputs = finish(processes)
    assert statuses == [0, 0] and not (tmp_path / "run-1").exists(), outputs
    assert_like_one_device(backend, tmp_path / "run-0", steps)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"SLURM_NTASKS": "8", "SLURM_PROCID": "0"}, (None, 0, 1)),
        (
            slurm(1, 9) | {"SLURM_STEP_NODELIST": "rack[2-3]-gpu[07-09,12],cpu1"},
            ("slurm", 1, 2, 1, "rack2-gpu07", 9),
        ),
        (slurm(1, 9) | {"RANK": "5", "WORLD_SIZE": "8", "MASTER_ADDR": "a"}, ("torchrun", 5, 8, 0, "a", 9)),
        (tf_config(1, ["a:1", "b:2"]), ("tf_config", 1, 2, 0, "a", 1)),
    ],
)
def test_place_in_the_job_is_read_from_the_innermost_launcher(variables, expected):
    assert cluster.detect(variables)[: len(expected)] == expected


def test_malformed_environment_is_named():
    with pytest.raises(PolytrainError, match="MASTER_ADDR"):
        cluster.detect({"RANK": "0", "WORLD_SIZE": "2"})
