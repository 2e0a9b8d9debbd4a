"""The real clients of W&B and MLflow, offline. This process never imports them."""

import json
import signal
from importlib.util import find_spec

import pytest

from polytrain import PolytrainError, trackers
from tests.support.isolation import isolated_python
from tests.support.models import read_log


@pytest.mark.slow
@pytest.mark.parametrize("service", ["wandb", "mlflow"])
def test_each_run_is_one_tracked_run_with_its_log_and_its_end(service, tmp_path):
    if find_spec(service) is None:
        pytest.skip(f"{service} is not installed")
    variables = {
        "HOME": str(tmp_path),
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_TRACKING_URI": (tmp_path / "store").as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",
    }
    script = ["-m", "tests.integrations.service_runs", service]
    isolated_python(*script, "killed", cwd=tmp_path, status=-signal.SIGKILL, **variables)
    found = json.loads(isolated_python(*script, "others", cwd=tmp_path, **variables).stdout.splitlines()[-1])
    assert sorted((run["name"], run["status"], run["end"], run["steps"]) for run in found) == [
        ("failed", "failed", "FAILED", "4"),
        ("finished", "finished", "FINISHED", "4"),
        ("interrupted", "interrupted", "KILLED", "4"),
        ("own", "finished", "FINISHED", "4"),
        ("recipe", "finished", "FINISHED", "3"),
        ("replaced", "finished", "FINISHED", "4"),
        ("resumed", "finished", "FINISHED", "8"),
        ("twice", "finished", "FINISHED", "2"),
    ]
    runs = {run["name"]: run for run in found}
    for name in ("finished", "resumed"):
        log, points = read_log(tmp_path / name), runs[name]["points"]
        assert len(points) == len({key for line in log for key in line}) - 1
        # W&B is sent again all that a killed client may have lost.
        losses = points["train/loss"] if service == "mlflow" else dict(points["train/loss"]).items()
        assert list(map(tuple, losses)) == [(line["step"], line["train/loss"]) for line in log]
    assert [step for step, _ in runs["twice"]["points"]["train/loss"]] == [1, 2]
    assert runs["finished"]["pictures"] == 1


@pytest.mark.parametrize("kind", [trackers.WandB, trackers.MLflow])
def test_missing_client_names_its_extra(kind, monkeypatch):
    monkeypatch.setattr("polytrain.errors.find_spec", lambda name: None)
    with pytest.raises(PolytrainError, match=rf"pip install \"\.\[{kind.__name__.lower()}\]"):
        kind()


@pytest.mark.slow
@pytest.mark.sampled("lost")
@pytest.mark.parametrize("server", ["lost", "silent", "refusing"])
def test_job_with_dead_servers_trains_is_requeued_and_exits(server, tmp_path):
    if not all(map(find_spec, ("wandb", "mlflow", "clearml"))):
        pytest.skip("a client is not installed")
    variables = {"HOME": str(tmp_path), "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    # A client that was waited for would outlast the test.
    variables |= {"WANDB_INIT_TIMEOUT": "3600"}
    script = ["-m", "tests.integrations.dead_servers", server]
    done = isolated_python(*script, cwd=tmp_path, status=128 + signal.SIGUSR1, **variables)
    assert "requeued" in done.stdout and done.stderr.count("did not finish in time") == 3
    assert read_log(tmp_path / "run")[-1]["step"] == 5
