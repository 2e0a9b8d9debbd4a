"""The real ClearML, offline and with the network refused, leaves a run's seeds and signals alone, and shows its end."""

import json

import pytest

from tests.support.isolation import isolated_python

RUNS = """
import socket
attempts = []
def refuse(*address, **options):
    attempts.append(address)
    raise OSError("this test has no network")
socket.getaddrinfo = socket.socket.connect = refuse

import json, os, random, signal
from contextlib import suppress
import numpy as np
from clearml import Task
from polytrain import trackers
from tests.support.models import At, make, rows

# Offline, what would go to the server is dropped here.
statuses, send = {}, Task.send
def recording(task, request, *arguments, **options):
    if (name := type(request).__name__) in ("CompletedRequest", "FailedRequest", "StoppedRequest"):
        statuses[task.name] = name
    return send(task, request, *arguments, **options)
Task.send = recording

def run(name, action):
    with suppress(ZeroDivisionError, SystemExit):
        make(None, out=name, hooks=[trackers.ClearML("tests"), At(2, action)]).fit(rows(), steps=4, batch_size=8)

random.seed(5), np.random.seed(5)
run("finished", lambda state: None)
assert np.random.random() == np.random.RandomState(5).random_sample(), "the user's seed was lost"
run("failed", lambda state: 1 / 0)
run("interrupted", lambda state: os.kill(os.getpid(), signal.SIGTERM))
# An agent gives a task that is queued again an offset.
Task.set_random_seed(None)
task = Task.init("tests", "requeued", auto_connect_frameworks={"detect_repository": False}, auto_resource_monitoring=False)
task.set_initial_iteration(3)
make(None, out="interrupted", hooks=[trackers.ClearML()]).fit(rows(), steps=4, batch_size=8, log_every=1, resume=True)
task.close()
events = [event for line in (task.get_offline_mode_folder() / "metrics.jsonl").open() for event in json.loads(line)]
assert [event["iter"] for event in events if event["metric"] == "loss"] == [3, 4], events
assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL and not attempts, attempts
print(json.dumps(statuses))
"""


@pytest.mark.slow
def test_clearml_keeps_seeds_and_signals_and_marks_how_a_run_ended(tmp_path):
    pytest.importorskip("clearml")
    variables = {
        "CLEARML_OFFLINE_MODE": "1",
        "CLEARML_CACHE_DIR": str(tmp_path / "cache"),
        "HOME": str(tmp_path),
    }
    done = isolated_python("-c", RUNS, cwd=tmp_path, **variables)
    assert "The tracker" not in done.stderr
    statuses = json.loads(done.stdout.splitlines()[-1])
    assert statuses == {
        "finished": "CompletedRequest",
        "failed": "FailedRequest",
        "interrupted": "StoppedRequest",
        "requeued": "CompletedRequest",
    }
    # The interrupted run's checkpoint reached a task that was still open.
    saved = [path.name for path in (tmp_path / "cache/offline").glob("*/data/**/*step-*")]
    assert any("step-00000002" in name for name in saved)
