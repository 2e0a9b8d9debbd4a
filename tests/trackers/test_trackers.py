import csv
import hashlib
import json
import os
import pty
import re
import runpy
import subprocess
import sys
import time
from contextlib import redirect_stderr

import numpy as np
import pytest
import yaml
from PIL import Image

from polytrain import metrics, trackers
from polytrain.errors import PolytrainError, PolytrainWarning
from tests.support.isolation import isolated_python
from tests.support.models import At, make, read_log, rows

CLASSES = ["cat", "=dog()", "$\\café$"]


def test_every_file_holds_each_step_once_after_a_crash_and_a_resume(charts, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def fit(*extra):
        picture = At(2, lambda state: state.log_image("a/../b", np.full((4, 6, 3), 200, np.uint8)))
        chosen = {"m": metrics.ConfusionMatrix(CLASSES)}
        trainer = make(None, out=tmp_path, metrics=chosen, hooks=[trackers.CSV(), picture, *extra])
        trainer.fit(rows(), val=rows(), epochs=2, batch_size=8, log_every=1, resume=True)

    with pytest.raises(ZeroDivisionError):
        fit(At(8, lambda state: state.log({"x": 1 / 0})))
    with (tmp_path / "metrics.jsonl").open("a") as log:
        log.write('{"step": 8, "ep')
    fit(At(9, lambda state: state.log({"=cmd()": float("nan")})))

    log = read_log(tmp_path)
    losses = [line["train/loss"] for line in log]
    assert [line["step"] for line in log] == list(range(1, 11)) and log[8]["=cmd()"] is None
    table = list(csv.DictReader((tmp_path / "metrics.csv").read_text().splitlines()))
    assert [float(row["train/loss"]) for row in table] == losses
    assert (
        "'=cmd()" in table[0]
        and float(table[-1][f"val/m/iou/{CLASSES[2]}"]) == log[-1][f"val/m/iou/{CLASSES[2]}"]
    )
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == list(range(1, 11))
    np.testing.assert_allclose([event.value for event in events.Scalars("train/loss")], losses, rtol=1e-6)
    assert events.Images("a/../b")[0].width == 6 and events.Images("val/m/confusion")
    assert b"batch_size: 8" in events.Tensors("config")[0].tensor_proto.string_val[0]
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["classes"] == CLASSES
    assert "resumed at step 5" in (tmp_path / "train.log").read_text()
    assert np.asarray(Image.open(tmp_path / "curves.png")).std() > 10
    assert sorted(path.name for path in (tmp_path / "pictures").iterdir()) == [
        "a----b-00000002.png",
        "val-m-confusion.png",
    ]


def test_tracker_that_fails_warns_once_and_the_run_goes_on(tmp_path):
    class Broken(trackers.Tracker):
        def log_scalars(self, line):
            raise ConnectionError("no route")

    with pytest.warns(PolytrainWarning, match="Broken failed in log_scalars.*no route") as caught:
        make(None, out=tmp_path, hooks=[Broken(), trackers.CSV()]).fit(rows(), steps=3, log_every=1)
    assert len([warning for warning in caught if warning.category is PolytrainWarning]) == 1
    assert len((tmp_path / "metrics.csv").read_text().splitlines()) == 4


def test_run_records_its_script_command_commit_and_versions(backend, tmp_path, monkeypatch):
    script = tmp_path / "go.py"
    script.write_text(
        f"from tests.support.models import *\nmake({backend!r}, out='run').fit(rows(), steps=1)\n"
    )
    git = ["git", "-C", tmp_path, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Start"]):
        subprocess.run([*git, *command], check=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["go.py", "two words"])
    runpy.run_path("go.py", run_name="__main__")
    [start] = json.loads((tmp_path / "run/environment.json").read_text())
    assert start["git"] == {
        "commit": subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip(),
        "dirty": False,
    }
    assert start["command"].endswith("go.py ***") and start["numpy"] == np.__version__
    assert "cpu" in start["devices"][0].lower() and {"torch", "tensorflow"} & start.keys()
    assert start["program"]["sha256"] == hashlib.sha256(script.read_bytes()).hexdigest()


def test_terminal_gets_a_bar_with_rate_and_time_left(monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    screen, terminal = pty.openpty()
    with os.fdopen(screen, "rb", 0) as output, os.fdopen(terminal, "w") as stream, redirect_stderr(stream):
        make(None, progress=True, hooks=[At(2, lambda state: time.sleep(0.6))]).fit(
            rows(), val=rows(), epochs=2
        )
        shown = output.read(10**6).decode()
    assert re.search(r"█{10} {10} step 2/4 .* steps/s .* left", shown) and "val/accuracy" in shown


def test_run_without_the_optional_packages_trains_and_keeps_its_log(tmp_path, monkeypatch):
    for package in ("tensorboard", "matplotlib", "PIL", "rich"):
        monkeypatch.setitem(sys.modules, package, None)
    picture = At(1, lambda state: state.log_image("picture", np.zeros((4, 4, 3), np.uint8)))
    chosen = {"m": metrics.ConfusionMatrix(CLASSES)}
    result = make(None, out=tmp_path, metrics=chosen, hooks=[picture], progress=True).fit(
        rows(), val=rows(), epochs=1
    )
    assert len(read_log(tmp_path)) == len(result.history) == 1
    assert not {"tensorboard", "pictures", "curves.png"} & {path.name for path in tmp_path.iterdir()}
    with pytest.raises(PolytrainError, match=r'tensorboard.*"\.\[recipes\]"'):
        trackers.TensorBoard()


CLEARML_RUN = """
import socket
attempts = []
def refuse(*address, **options):
    attempts.append(address)
    raise OSError("this test has no network")
socket.getaddrinfo = socket.socket.connect = refuse

from polytrain import metrics, trackers
from tests.support.models import make, rows
chosen = {"m": metrics.ConfusionMatrix(["ant", "bee", "cow"])}
result = make(None, out="run", metrics=chosen, hooks=[trackers.ClearML("tests")]).fit(rows(), val=rows(), epochs=2)
print("loss", result.metrics["val/loss"])
assert not attempts, attempts
"""


@pytest.mark.slow
def test_clearml_offline_gets_scalars_matrix_configuration_and_checkpoint(tmp_path):
    pytest.importorskip("clearml")
    variables = {
        "CLEARML_OFFLINE_MODE": "1",
        "CLEARML_CACHE_DIR": str(tmp_path / "cache"),
        "HOME": str(tmp_path),
    }
    done = isolated_python("-c", CLEARML_RUN, cwd=tmp_path, **variables)
    assert "The tracker" not in done.stderr
    [folder] = [path for path in (tmp_path / "cache/offline").iterdir() if path.is_dir()]
    events = [
        event for line in (folder / "metrics.jsonl").read_text().splitlines() for event in json.loads(line)
    ]
    losses = {
        event["iter"]: event["value"]
        for event in events
        if (event["metric"], event["variant"]) == ("loss", "val")
    }
    assert list(losses) == [2, 4] and f"loss {losses[4]}" in done.stdout
    plot = json.loads(next(event["plot_str"] for event in events if event["metric"] == "val/m/confusion"))[
        "data"
    ][0]
    assert plot["x"] == ["ant", "bee", "cow"] and np.sum(plot["z"]) == 40
    task = json.loads((folder / "task.json").read_text())
    assert "batch_size" in task["configuration"]["polytrain"]["value"]
    assert [artifact["key"] for artifact in task["execution"]["artifacts"]] == ["checkpoint"]
    assert list((folder / "data").rglob("*step-00000004*"))
