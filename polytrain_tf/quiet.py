"""Imports TensorFlow without the notes that would bury a run's own messages."""

import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from polytrain.distributed import cluster
from polytrain.utils.lazy import import_framework
from polytrain_tf.triton_first import import_triton_first

_LEVEL = "TF_CPP_MIN_LOG_LEVEL"
_NOTE = re.compile(rb"I\d{4} |WARNING: All log messages before absl")


def import_tensorflow() -> None:
    """Setting TF_CPP_MIN_LOG_LEVEL leaves TensorFlow's output as it is."""
    if "tensorflow" in sys.modules:
        return
    import_triton_first()
    if _LEVEL in os.environ:
        return
    # With several processes, each would log a lost peer, beside the one cause that is shown.
    os.environ[_LEVEL] = "3" if cluster.detect().size > 1 else "2"
    # The first notes come from native code, before it reads that variable.
    with tempfile.TemporaryFile() as captured:
        stderr = os.dup(2)
        os.dup2(captured.fileno(), 2)
        try:
            import_framework("tensorflow")
        finally:
            del os.environ[_LEVEL]
            os.dup2(stderr, 2)
            os.close(stderr)
            captured.seek(0)
            os.write(2, b"".join(line for line in captured if not _NOTE.match(line)))


@contextmanager
def muted() -> Iterator[None]:
    """For LiteRT's converter, whose native code logs whatever the level is."""
    sys.stderr.flush()
    stderr = os.dup(2)
    try:
        with tempfile.TemporaryFile() as captured:
            os.dup2(captured.fileno(), 2)
            yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
