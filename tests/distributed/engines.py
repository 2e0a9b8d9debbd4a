"""Starts a job on each engine, with the real library."""

import pickle
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from polytrain import backends, launch
from polytrain.distributed import cluster
from tests.support.places import REPOSITORY, environment

BACKENDS = {"ddp": "torch", "horovod": "torch", "mirrored": "tf", "multi-worker": "tf"}


def require(engine):
    if BACKENDS[engine] not in backends.installed():
        pytest.skip(f"the backend {BACKENDS[engine]} is not installed")
    if engine == "horovod" and not (find_spec("horovod") and shutil.which("horovodrun")):
        pytest.skip("Horovod is not installed; .ci/run builds it in an environment of its own")


def run_on(engine, replicas, function, folder):
    """`function(backend, strategy, folder)` on each process of the engine. Returns the results by rank."""
    require(engine)
    strategy = f"mirrored:{replicas}" if engine == "mirrored" else "auto"
    (folder / "job").write_bytes(pickle.dumps((function, BACKENDS[engine], strategy)))
    command = [sys.executable, "-m", "tests.distributed.engines", folder]
    if engine == "horovod":
        hosts = ["--network-interface", "lo", "-np", replicas, "-H", f"127.0.0.1:{replicas}"]
        command = ["horovodrun", "--gloo", *hosts, *command, 1]
    else:
        command.append(1 if engine == "mirrored" else replicas)
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=360, cwd=REPOSITORY, env=environment()
    )
    assert done.returncode == 0, done.stdout + done.stderr
    ranks = range(1 if engine == "mirrored" else replicas)
    return [pickle.loads((folder / f"result-{rank}").read_bytes()) for rank in ranks]


def _job(folder):
    function, backend, strategy = pickle.loads((folder / "job").read_bytes())
    result = function(backend, strategy, folder)
    (folder / f"result-{cluster.detect().rank}").write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    launch(_job, Path(sys.argv[1]), nproc=int(sys.argv[2]))
