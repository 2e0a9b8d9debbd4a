import gc
import os
import signal
import sys
import warnings
from fnmatch import fnmatchcase
from functools import cache

import pytest
from hypothesis import HealthCheck, settings

# Tests run side by side, and their models are too small to gain from threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
# No test may depend on what an earlier one has compiled.
os.environ.setdefault("TF_XLA_FLAGS", "--tf_xla_persistent_cache_directory=")
# On a GPU, Transformers would download kernels.
os.environ.setdefault("USE_HUB_KERNELS", "NO")
os.environ.pop("POLYTRAIN_BACKEND", None)

from polytrain import backends
from polytrain.errors import PolytrainWarning
from tests.support import simulated_cuda
from tests.support.drawing import leave_charts_blank
from tests.support.places import REPOSITORY, SHARED_DATA

pytest_plugins = ["tests.support.simulated_cuda.plugin"]

# A shell's background job ignores SIGINT, and nohup SIGHUP, and some tests send them.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
# With both frameworks loaded, frequent collections take a good part of the time that tracing does.
gc.set_threshold(50_000)
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

_ON_ANY_DEVICE = (
    *("hooks/*", "losses/*", "metrics/*", "native/test_lora.py", "native/test_torch_*"),
    *("loop/test_resume.py", "loop/test_auto_accumulate.py", "evaluation/*", "step/test_whole_batch.py"),
    *("loop/test_async_metrics.py", "step/test_own_step.py", "step/test_own_strategies.py"),
)


def _runs_on_tensorflow(item):
    cases = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return any(isinstance(case, str) and case in ("tf", "mirrored", "multi-worker") for case in cases)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if simulated_cuda.is_requested():
        # The simulated GPU is torch's alone.
        config.hook.pytest_deselected(items=list(filter(_runs_on_tensorflow, items)))
        items[:] = [item for item in items if not _runs_on_tensorflow(item)]
    for item in items:
        if any(fnmatchcase(str(item.path), f"{REPOSITORY}/tests/{pattern}") for pattern in _ON_ANY_DEVICE):
            item.add_marker("any_device")
        sample = item.get_closest_marker("sampled")
        if sample and not any(fnmatchcase(item.callspec.id, pattern) for pattern in sample.args):
            item.add_marker("exhaustive")


def _list_torchs_operators_once():
    """torch.export lists them anew for each namespace in each capture, which is a fifth of a small translation."""
    helpers = sys.modules.get("torch._export.utils")
    if hasattr(helpers, "_materialize_cpp_cia_ops"):
        helpers._materialize_cpp_cia_ops = cache(helpers._materialize_cpp_cia_ops)


def pytest_collection_finish():
    _list_torchs_operators_once()
    # What was imported lives to the end, and each full collection would search it again.
    gc.freeze()


@pytest.fixture
def charts():
    """A run's curves and confusion matrices are drawn. Without this fixture their files hold blank pictures."""


@pytest.fixture(autouse=True)
def _blank_charts(request, monkeypatch):
    if "charts" not in request.fixturenames:
        leave_charts_blank(monkeypatch.setattr)


@pytest.fixture(autouse=True)
def _no_waiting_for_the_disk(monkeypatch):
    """Just after an installation, one sync can take over a minute. No test cuts the power."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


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
        # A test that ignores warnings elsewhere may look for one in the command's output.
        with warnings.catch_warnings(action="default", category=PolytrainWarning):
            found = main([str(argument) for argument in arguments])
        output = capsys.readouterr()
        assert found == status, output
        return output

    return run


@pytest.fixture
def private_cache(tmp_path, monkeypatch):
    """Keeps decoded videos out of the user's cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
