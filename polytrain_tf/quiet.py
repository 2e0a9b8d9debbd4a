"""Imports TensorFlow without the notes that would bury a run's own messages."""

import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.util import find_spec
from typing import IO

from polytrain.distributed import cluster
from polytrain.utils.lazy import import_framework

_LEVEL = "TF_CPP_MIN_LOG_LEVEL"
_BUILDS = ("tensorflow", "tensorflow-cpu", "tensorflow-tpu")
_NOTE = re.compile(rb"I\d{4} |WARNING: All log messages before absl")


def import_tensorflow() -> None:
    """Setting TF_CPP_MIN_LOG_LEVEL leaves TensorFlow's output as it is."""
    if "tensorflow" in sys.modules:
        return
    _import_triton_first()
    if _LEVEL in os.environ:
        return
    # With several processes, each would log a lost peer, beside the one cause that is shown.
    os.environ[_LEVEL] = "3" if cluster.detect().size > 1 else "2"
    # The first notes come from native code, before it reads that variable.
    with tempfile.TemporaryFile() as captured:
        try:
            with _stderr_to(captured):
                import_framework("tensorflow")
        finally:
            del os.environ[_LEVEL]
            captured.seek(0)
            os.write(2, b"".join(line for line in captured if not _NOTE.match(line)))


def _import_triton_first() -> None:
    """Before 2.22, TensorFlow exposes its LLVM, and torch's triton crashes the process if it is loaded afterwards."""
    from importlib.metadata import version

    for build in _BUILDS if find_spec("triton") else ():
        with suppress(ImportError):  # a build that is not installed raises one too
            if tuple(map(int, version(build).split(".")[:2])) < (2, 22):
                import_module("triton")
                return


@contextmanager
def muted() -> Iterator[None]:
    """For LiteRT's converter, whose native code logs whatever the level is."""
    with tempfile.TemporaryFile() as captured, _stderr_to(captured):
        yield


@contextmanager
def _stderr_to(file: IO[bytes]) -> Iterator[None]:
    sys.stderr.flush()
    stderr = os.dup(2)
    try:
        os.dup2(file.fileno(), 2)
        yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
