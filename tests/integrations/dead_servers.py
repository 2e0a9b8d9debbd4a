"""A job whose real clients all find their server dead. Only `test_services.py` starts this, with no network.

The server is `lost` in step 2, or from the start is `silent` or `refusing`.
"""

import base64
import json
import os
import random
import signal
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from polytrain import trackers
from polytrain.integrations.trackers.relay import ServiceTracker
from tests.support.models import At, make, rows

CLAIMS = {"exp": 2**40, "api_version": "2.23", "server_version": "1.14.0"}
TOKEN = ".".join(
    base64.urlsafe_b64encode(json.dumps(part).encode()).decode().strip("=") for part in ({}, CLAIMS, 0)
)
TASK = {"id": "1", "name": "run", "status": "in_progress", "project": "1", "type": "training"}
TASK |= {key: {} for key in ("execution", "output", "script", "hyperparams", "configuration", "runtime")}
PROJECT = {"id": "1", "name": "polytrain", "entity": {"id": "1", "name": "team"}}
# One reply holds all that W&B and ClearML need to open a run.
REPLY = {
    "meta": {
        "endpoint": {"name": "", "requested_version": "2.23", "actual_version": "2.23"},
        "result_code": 200,
    }
    | {"id": "1", "trx": "1", "result_subcode": 0, "result_msg": "OK", "error_stack": ""},
    "data": {
        "token": TOKEN,
        "id": "1",
        "task": TASK,
        "tasks": [TASK],
        "project": PROJECT,
        "projects": [PROJECT],
    }
    | {"updated": 1, "user": {"id": "1"}, "viewer": {"id": "1", "entity": "team"}, "model": {"bucket": None}}
    | {"upsertBucket": {"bucket": {"id": "1", "name": "run", "project": PROJECT}, "inserted": True}}
    | {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []}},
}
is_silent = threading.Event()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if is_silent.is_set() or "mlflow" in self.path:
            threading.Event().wait()
        self.send_response_only(200)
        self.end_headers()
        self.wfile.write(json.dumps(REPLY).encode())

    do_POST = do_GET


def requeue(number, frame):
    assert random.random() == random.Random(5).random(), "a client drew from the global generator"
    print("requeued")


def lose_server(state):
    assert fate != "lost" or (wandb.run and clearml.task)
    is_silent.set()


if __name__ == "__main__":
    fate, server = sys.argv[1], ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    trackers.MLflow.start_seconds, ServiceTracker.start_seconds = 0.1, 120 if fate == "lost" else 1
    if fate == "lost":
        threading.Thread(target=server.serve_forever, daemon=True).start()
    elif fate == "refusing":
        server.server_close()
    addresses = (
        "CLEARML_API_HOST",
        "CLEARML_WEB_HOST",
        "CLEARML_FILES_HOST",
        "WANDB_BASE_URL",
        "MLFLOW_TRACKING_URI",
    )
    os.environ |= dict.fromkeys(addresses, f"http://127.0.0.1:{server.server_port}")
    os.environ |= dict.fromkeys(("CLEARML_API_ACCESS_KEY", "CLEARML_API_SECRET_KEY", "WANDB_API_KEY"), "a" * 40)
    signal.signal(signal.SIGUSR1, requeue)
    random.seed(5)
    wandb, clearml = trackers.WandB(), trackers.ClearML()
    preempt = At(5, lambda state: os.kill(os.getpid(), signal.SIGUSR1))
    trainer = make(None, out="run", hooks=[trackers.MLflow(), wandb, clearml, At(2, lose_server), preempt])
    trainer.fit(rows(), steps=9, batch_size=8, log_every=1, checkpoint_every=1)
