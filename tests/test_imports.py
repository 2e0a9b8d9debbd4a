import pytest

from polytrain import PolytrainError, backends
from tests.support.places import python

STEP = """
import sys
from tests.support.models import make, rows
for backend in sys.argv[2:]:
    make(backend, out=f"{sys.argv[1]}/{backend}").fit(rows(), steps=1)
    print(sorted({"torch", "tensorflow"} & set(sys.modules)))
"""


def test_importing_polytrain_loads_no_framework():
    code = "import sys; from polytrain import *; import polytrain.cli.training; print(*sys.modules)"
    assert not {"torch", "tensorflow", "keras"} & set(python("-c", code).stdout.split())


def test_trainer_needs_none_of_the_command_lines_packages():
    loaded = python("-c", "import sys; from polytrain import Trainer; print(*sys.modules)").stdout.split()
    assert not {"pydantic", "cyclopts", "rich", "PIL", "cv2", "matplotlib", "fsspec", "yaml"} & set(loaded)


@pytest.mark.slow
def test_each_adapter_loads_only_its_own_framework_and_the_other_trains_after_it(backend, tmp_path):
    others = [name for name in backends.installed() if name != backend]
    alone, *together = python("-c", STEP, tmp_path, backend, *others).stdout.splitlines()
    assert alone == str([backends.adapters()[backend].FRAMEWORK])
    assert together == ["['tensorflow', 'torch']"] * len(others)


def test_backend_comes_from_the_variable_then_from_what_is_installed(monkeypatch):
    monkeypatch.setattr(backends, "installed", lambda: ["tf", "torch"])
    assert backends.choose(None) == "torch"
    monkeypatch.setenv("POLYTRAIN_BACKEND", "tf")
    assert (backends.choose(None), backends.choose("torch")) == ("tf", "torch")
    monkeypatch.delenv("POLYTRAIN_BACKEND")
    monkeypatch.setattr(backends, "installed", lambda: ["tf"])
    assert backends.choose(None) == "tf"
    with pytest.raises(PolytrainError, match=r"needs torch, which is not installed.*\[torch\]"):
        backends.choose("torch")
