import gc
import os

import pytest
from hypothesis import HealthCheck, settings

# Tests run side by side, and their models are too small to gain from threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.pop("POLYTRAIN_BACKEND", None)

from polytrain import backends
from tests.support.places import SHARED_DATA

# With both frameworks loaded, frequent collections take a good part of the time that tracing does.
gc.set_threshold(50_000)
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(params=["torch", "tf"], scope="session")
def backend(request):
    if request.param not in backends.installed():
        pytest.skip(f"the backend {request.param} is not installed")
    return request.param


@pytest.fixture(scope="session")
def both_backends():
    if len(backends.installed()) < 2:
        pytest.skip("needs both backends")


@pytest.fixture(scope="session")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip(f"the real data sets are not at {SHARED_DATA}")
    return SHARED_DATA


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs the command in this process, in an empty folder, and checks its exit status."""
    from polytrain.cli import main

    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        capsys.readouterr()
        found = main([str(argument) for argument in arguments])
        output = capsys.readouterr()
        assert found == status, output
        return output

    return run
