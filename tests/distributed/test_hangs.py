"""A job that hangs is ended, with the name of the replica that holds it up. A slow one is left alone."""

import os
import signal
import time
from unittest import mock

import pytest

from polytrain import PolytrainError, hooks, nn
from polytrain.checkpoint import store
from polytrain.distributed import cluster, launcher, watchdog
from polytrain.distributed.stalls import Beat, StallDetector
from polytrain.errors import ReplicaFailed
from tests.support.models import At, assert_identical, make, mlp, read_summary, rows
from tests.support.processes import launch_forked


def _culprit(*beats, seconds=11):
    detector = StallDetector()
    for _ in range(seconds + 1):
        detector.passed(1)
        for rank, changes in enumerate(beats):
            detector.hear(rank, Beat(5, 0, False, True, True, "waiting")._replace(**changes))
    return detector.culprit(10, len(beats))


def test_blame_goes_to_the_one_that_is_behind_or_elsewhere():
    assert _culprit({}, {"marks": 4}, seconds=9) is None
    assert _culprit({"is_excused": True}, {"marks": 4})[0] == 1
    assert _culprit({}, {"marks": 4, "is_excused": True}) is None
    assert _culprit({}, {"marks": 4, "is_in_call": False}) is None
    assert _culprit({}, {"is_in_package": False})[0] == 1
    rank, cause = _culprit({}, {}, {"stack": "in a driver"})
    assert rank == 2
    assert cause.endswith("in a driver")


def _stuck_here(how):
    os.kill(os.getpid(), signal.SIGSTOP) if how == "stopped" else time.sleep(300)


def _fit(backend, folder, how, culprit):
    watchdog.GRACE_SECONDS = 0.5

    def hang(state):
        if state.rank == culprit and not (folder / "hung").exists():
            (folder / "hung").touch()
            _stuck_here(how)

    trainer = make(backend, out=folder / "run", hooks=[hooks.HangGuard("2s"), At(7, hang)])
    trainer.fit(rows(), steps=12, batch_size=8, resume=True)
    return trainer.weights()


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(watchdog, "GRACE_SECONDS", -3)


@pytest.mark.launchers
@pytest.mark.parametrize(("how", "culprit"), [("stopped", 1), ("stopped", 0), ("asleep", 1)])
def test_replica_that_hangs_is_named_with_its_stack(backend, how, culprit, quick, tmp_path):
    with pytest.raises(
        ReplicaFailed, match=f"^Replica {culprit} has (given no sign of life|stalled)"
    ) as raised:
        launch_forked(_fit, backend, tmp_path, how, culprit, nproc=2)
    assert "--resume (resume=True).\nTraceback (most recent call last):\n  File " in str(raised.value)
    assert how == "stopped" or "in _stuck_here" in str(raised.value)
    assert culprit == 0 or read_summary(tmp_path / "run")["status"] == "failed"


@pytest.mark.slow
def test_job_that_hung_is_started_again_and_ends_as_an_unbroken_one(torch, quick, tmp_path, capsys):
    (tmp_path / "unbroken").mkdir()
    found = launcher.with_restarts(lambda _: launch_forked(_fit, "torch", tmp_path, "stopped", 1, nproc=2), 1)
    assert "Replica 1 has given no sign of life for 2 seconds" in capsys.readouterr().err
    assert_identical(found, launch_forked(_fit, "torch", tmp_path / "unbroken", None, None, nproc=2))


class _SlowAtFirst(nn.Module):
    def forward(self, x):
        if self.training and cluster.detect().rank and not os.environ.get("WAS_SLOW"):
            os.environ["WAS_SLOW"] = "1"
            time.sleep(2.5)
        return x


def _slow(backend, folder):
    write = store._write

    def slowly(file, chunks):
        time.sleep(2.5 * (file.name == "manifest.json"))
        write(file, chunks)

    trainer = make(backend, nn.Sequential(mlp(), _SlowAtFirst()), out=folder, hooks=[hooks.HangGuard("1s")])
    with mock.patch.object(store, "_write", slowly):
        return trainer.fit(rows(), val=rows(), steps=3, batch_size=8).status


@pytest.mark.launchers
def test_long_first_step_and_long_save_are_no_hang(backend, tmp_path):
    assert launch_forked(_slow, backend, tmp_path, nproc=2) == "finished"


def test_timeout_must_be_a_time():
    with pytest.raises(PolytrainError, match="Give a time"):
        hooks.HangGuard(300)


def test_a_peer_is_not_silent_before_the_pause_that_it_announced_is_over():
    detector = StallDetector()
    detector.hear(1, Beat(0, 0, False, True, False, "", pause=5))
    detector.passed(5)
    assert detector.culprit(4, 2) is None
    detector.passed(11)
    assert detector.culprit(4, 2)[0] == 1
