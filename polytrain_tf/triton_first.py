"""Before 2.22, TensorFlow exposes its LLVM, and torch's triton crashes the process if it is loaded afterwards."""

from contextlib import suppress
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec

_BUILDS = ("tensorflow", "tensorflow-cpu", "tensorflow-tpu")


def import_triton_first() -> None:
    """torch would load it with its first optimizer or export."""
    if find_spec("triton") and any(map(_exposes_llvm, _BUILDS)):
        with suppress(ImportError):
            import_module("triton")


def _exposes_llvm(build: str) -> bool:
    try:
        return tuple(map(int, version(build).split(".")[:2])) < (2, 22)
    except PackageNotFoundError:
        return False
