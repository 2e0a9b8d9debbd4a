"""Installs the simulator when torch has been imported, so that a process which needs no torch starts as quickly as ever."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path


class _AfterTorch:
    def find_spec(self, name, path=None, target=None):
        if name != "torch" or self not in sys.meta_path:
            return None
        sys.meta_path.remove(self)
        try:
            spec = find_spec(name)
        finally:
            # Libraries look for torch without importing it.
            sys.meta_path.insert(0, self)
        if spec is not None:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), _install())
        return spec


def _install():
    repository = str(Path(__file__).resolve().parents[4])
    sys.path.insert(0, repository)
    try:
        from tests.support import simulated_cuda
    finally:
        sys.path.remove(repository)
    simulated_cuda.install()


if os.environ.get("POLYTRAIN_SIMULATED_GPU") == "1":
    sys.meta_path.insert(0, _AfterTorch())
