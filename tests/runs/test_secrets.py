"""No secret reaches a run's folder, an export or a tracker."""

import json
import os
import sys
from importlib.util import find_spec

import pytest

from polytrain import PolytrainError, trackers
from polytrain.errors import without_credentials
from polytrain.runs.record import recorded
from tests.support.isolation import isolated_python
from tests.support.models import At, make, rows

ARGUMENTS = [
    "--hub-token",
    "made-up-1",
    "--db=postgresql://me:made-up-2@db.invalid/x",
    "made-up-3",
    "-pmade-up-4",
]


def leaks(folder):
    return [path for path in folder.rglob("*") if path.is_file() and b"made-up" in path.read_bytes()]


def test_failed_run_and_its_export_hold_no_secret(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", *ARGUMENTS])
    monkeypatch.setenv("SERVICE_API_KEY", "made-up-5")

    def fail(state):
        raise OSError(
            f"403 for https://store.invalid/a?sig=made-up-6 as {sys.argv} with {os.environ['SERVICE_API_KEY']}"
        )

    trainer = make(None, out=tmp_path, hooks=[At(3, fail), trackers.TensorBoard()])
    trainer.config = {
        "lr": 0.1,
        "login": "made-up-1",
        "hub": {"accessToken": "made-up-7"},
        "data": ["s3://KEY:made-up/8@bucket/set"],
        "options": "Namespace(password='made-up-9', depth=3)",
    }
    with pytest.raises(OSError, match="403"):
        trainer.fit(rows(), steps=4, batch_size=8, checkpoint_every=1)
    trainer.export("safetensors", tmp_path / "export", source="https://made-up-10@git.invalid/a")
    assert not leaks(tmp_path) and any(tmp_path.glob("checkpoints/step-*"))
    assert "403 for https://store.invalid/a" in json.loads((tmp_path / "summary.json").read_text())["error"]
    assert "s3://bucket/set" in (tmp_path / "config.yaml").read_text()
    assert "--hub-token *** --db=***" in (tmp_path / "environment.json").read_text()


def test_what_is_no_secret_stays():
    config = {
        "max_tokens": 512,
        "tokenizer": "bert-base-uncased",
        "pad_token": "<pad>",
        "label_key": "category",
        "classes": ["token", "password"],
        "paths": [
            "s3://bucket/part-?.tar",
            "hf://owner/name@main",
            "sftp://me@host/a",
            "http://host:80/a",
            "a@b",
        ],
    }
    assert recorded(config) == config


def test_errors_show_an_address_without_its_credentials():
    assert str(PolytrainError("Cannot open 'ftp://me:p@ss@host/a'.")) == "Cannot open 'ftp://host/a'."
    assert without_credentials("gs://b/a?X-Goog-Signature=1&b=2 is gone") == "gs://b/a is gone"


SCRIPT = """
import sys
from polytrain import trackers
from tests.support.models import *
TOKEN = "made-up-11"
def fail(state):
    print(TOKEN)
    raise ValueError(f"{TOKEN} is not valid")
services = [trackers.WandB(), trackers.MLflow(), trackers.ClearML()]
trainer = make(None, out="out/run", hooks=[*services, At(2, fail)])
trainer.config = {"arguments": sys.argv[1:4]}
trainer.fit(rows(), steps=3, batch_size=8, checkpoint_every=1)
"""


@pytest.mark.slow
def test_services_collect_no_secret(tmp_path):
    if not all(map(find_spec, ("wandb", "mlflow", "clearml"))):
        pytest.skip("a client is not installed")
    (tmp_path / "train.py").write_text(SCRIPT)
    (out := tmp_path / "out").mkdir()
    variables = {
        "HOME": str(out),
        "WANDB_DIR": str(out),
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_TRACKING_URI": (out / "mlflow").as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "CLEARML_OFFLINE_MODE": "1",
        "CLEARML_CACHE_DIR": str(out / "clearml"),
    }
    done = isolated_python("train.py", *ARGUMENTS, cwd=tmp_path, status=1, **variables)
    assert "The tracker" not in done.stderr
    assert all(
        any(out.glob(pattern))
        for pattern in ("wandb/*/*.wandb", "mlflow/*/*/params", "clearml/offline/*/task.json")
    )
    assert not leaks(out)
