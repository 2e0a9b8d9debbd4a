"""pytest's option `--simulated-gpu`, and the fixtures `gpu` and `simulator`."""

import os
import sys

import pytest

from tests.support import simulated_cuda


def pytest_addoption(parser):
    parser.addoption("--simulated-gpu", action="store_true", help="give torch simulated CUDA devices")


def pytest_configure(config):
    if config.getoption("--simulated-gpu") or simulated_cuda.is_requested():
        os.environ.update(simulated_cuda.variables())
        # polytrain gives some of its processes this path as their PYTHONPATH.
        sys.path.insert(0, simulated_cuda.STARTUP)
        # An error here ends the run. xdist's controller runs no tests.
        if hasattr(config, "workerinput") or not config.getoption("numprocesses", None):
            simulated_cuda.install()


def pytest_itemcollected(item):
    if {"gpu", "simulator"} & set(getattr(item, "fixturenames", ())):
        item.add_marker("gpu")


@pytest.fixture
def gpu():
    """The name of a real or simulated GPU."""
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a CUDA GPU, or --simulated-gpu")
    return "cuda"


@pytest.fixture
def simulator():
    """The simulator, with its counts at zero."""
    if not simulated_cuda.is_installed():
        pytest.skip("needs --simulated-gpu")
    simulated_cuda.clear_counts()
    return simulated_cuda


@pytest.fixture(autouse=True)
def _idle_gpus():
    yield
    if simulated_cuda.is_installed():
        from tests.support.simulated_cuda import streams

        streams.reset()
