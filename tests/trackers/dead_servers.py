"""A job whose real clients all find their server dead. Only `test_services.py` starts this, with no network."""

import os
import random
import signal
import socket
import sys

from polytrain import trackers
from polytrain.trackers.services import ServiceTracker
from tests.support.models import At, make, rows


def requeue(number, frame):
    assert random.random() == random.Random(5).random(), "a client drew from the global generator"
    print("requeued")


if __name__ == "__main__":
    server = socket.socket()
    server.bind(("127.0.0.1", 0))
    if sys.argv[1] == "silent":
        server.listen(100)
    address = f"http://127.0.0.1:{server.getsockname()[1]}"
    for name in ("API_HOST", "WEB_HOST", "FILES_HOST"):
        os.environ[f"CLEARML_{name}"] = address
    os.environ |= {"CLEARML_API_ACCESS_KEY": "a", "CLEARML_API_SECRET_KEY": "b", "WANDB_API_KEY": "c" * 40}
    os.environ |= {"WANDB_BASE_URL": address, "MLFLOW_TRACKING_URI": address}
    ServiceTracker._start_seconds = trackers.MLflow._start_seconds = 1
    signal.signal(signal.SIGUSR1, requeue)
    random.seed(5)
    services = [trackers.MLflow(), trackers.WandB(), trackers.ClearML()]
    preempt = At(5, lambda state: os.kill(os.getpid(), signal.SIGUSR1))
    make(None, out="run", hooks=[*services, preempt]).fit(rows(), steps=9, batch_size=8, log_every=1)
