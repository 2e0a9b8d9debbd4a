"""Starts a job on each engine, with the real library."""

import pickle
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest

from polytrain import backends
from polytrain.distributed import cluster, pickles
from tests.support.places import REPOSITORY, environment
from tests.support.processes import launch_forked

BACKENDS = {"ddp": "torch", "horovod": "torch", "mirrored": "tf", "multi-worker": "tf"}


def require(engine):
    if BACKENDS[engine] not in backends.installed():
        pytest.skip(f"the backend {BACKENDS[engine]} is not installed")
    if engine == "horovod" and not (find_spec("horovod") and shutil.which("horovodrun")):
        pytest.skip("Horovod is not installed; .ci/run builds it in an environment of its own")


def run_on(engine, replicas, function, folder):
    """`function(backend, strategy, folder)` on each process of the engine. Returns the results by rank.

    Whatever its replicas exchange must cross as data.
    """
    require(engine)
    strategy = f"mirrored:{replicas}" if engine == "mirrored" else "auto"
    (folder / "job").write_bytes(pickle.dumps((function, BACKENDS[engine], strategy)))
    processes = 1 if engine == "mirrored" else replicas
    if engine == "horovod":
        hosts = ["--network-interface", "lo", "-np", replicas, "-H", f"127.0.0.1:{replicas}"]
        command = ["horovodrun", "--gloo", *hosts, sys.executable, "-m", "tests.distributed.engines", folder]
        done = subprocess.run(
            list(map(str, command)),
            capture_output=True,
            text=True,
            timeout=360,
            cwd=REPOSITORY,
            env=environment(),
        )
        assert done.returncode == 0, done.stdout + done.stderr
    else:
        launch_forked(_job, folder, nproc=processes)
    return [pickle.loads((folder / f"result-{rank}").read_bytes()) for rank in range(processes)]


def _job(folder):
    function, backend, strategy = pickle.loads((folder / "job").read_bytes())
    with mock.patch.object(pickles, "seal", side_effect=AssertionError("a value did not cross as data")):
        result = function(backend, strategy, folder)
    (folder / f"result-{cluster.detect().rank}").write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    _job(Path(sys.argv[1]))
