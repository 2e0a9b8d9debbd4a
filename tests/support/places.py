import os
import subprocess
import sys
from pathlib import Path

from tests.support import simulated_cuda

REPOSITORY = Path(__file__).resolve().parents[2]
SHARED_DATA = REPOSITORY.parent / "shared" / "data"


def environment(**variables):
    paths = [REPOSITORY, *([simulated_cuda.STARTUP] if simulated_cuda.is_requested() else [])]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths)), **variables}


def python(*arguments, status=0, timeout=300, cwd=None, **variables):
    """Runs a new interpreter that can import the tests' own modules."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=timeout, cwd=cwd, env=environment(**variables)
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def start_python(*arguments, **variables):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment(**variables)
    )
