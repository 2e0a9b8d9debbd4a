import configparser
import re
from importlib import metadata

import pytest

from polytrain import PolytrainError, backends
from tests.support.places import REPOSITORY, python

STEP = """
import sys
from tests.support.models import make, rows
for backend in sys.argv[2:]:
    make(backend, out=f"{sys.argv[1]}/{backend}").fit(rows(), steps=1)
    print(sorted({"torch", "tensorflow"} & set(sys.modules)))
"""

WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(sys.argv[3:]))  # importing one of these now fails, as if it were not installed
import numpy as np
from polytrain import Trainer, hooks, losses, metrics, nn, optim

x = np.random.default_rng(0).normal(size=(64, 4))
data = x, x.argmax(1)
for epochs in (1, 2):
    trainer = Trainer(
        nn.Linear(4, 4), loss=losses.CrossEntropy(), optimizer=optim.Adam(), backend=sys.argv[2], out=sys.argv[1],
        metrics={"accuracy": metrics.Accuracy(), "": metrics.ConfusionMatrix(4)}, hooks=[hooks.MovingAverage(0.9)],
    )
    result = trainer.fit(data, val=data, epochs=epochs, resume=True)
trainer.export("safetensors", f"{sys.argv[1]}.safetensors")
print(result.step, trainer.predict(x).shape)

from polytrain.cli import main
sys.exit(main(["recipes"]))
"""


def package_names(requirements):
    return {re.match(r"[\w.-]+", line)[0].lower().replace("_", "-") for line in requirements}


def declared(section, key):
    settings = configparser.ConfigParser()
    settings.read(REPOSITORY / "setup.cfg")
    return package_names(settings[section][key].split())


def with_dependencies(names):
    needed = package_names(line for name in names for line in metadata.requires(name) or () if ";" not in line)
    return names | (with_dependencies(needed) if needed else set())


def test_plain_install_brings_at_most_eight_packages(backend):
    framework = metadata.packages_distributions()[backends.adapters()[backend].FRAMEWORK][0]
    present = package_names(line for line in metadata.requires(framework) if ";" not in line)
    assert len({"polytrain"} | with_dependencies(declared("options", "install_requires")) - present) <= 8


@pytest.mark.processes
def test_trainer_works_without_the_extras_and_the_command_names_them(torch, tmp_path):
    extras = declared("options.extras_require", "recipes")
    absent = [
        module
        for module, packages in metadata.packages_distributions().items()
        if package_names(packages) <= extras
    ]
    assert {"PIL", "matplotlib", "rich", "tensorboard"} <= set(absent)
    done = python("-c", WITHOUT_EXTRAS, tmp_path / "run", "torch", *absent, status=2)
    assert "4 (64, 4)" in done.stdout
    assert "Warning" not in done.stderr
    assert 'pip install ".[recipes]"' in done.stderr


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
