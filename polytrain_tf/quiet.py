"""Imports TensorFlow without the notes that would bury a run's own messages."""

import os
import re
import sys
import tempfile
from importlib import import_module

_NOTE = re.compile(rb"I\d{4} |WARNING: All log messages before absl")


def import_tensorflow() -> None:
    """Errors still show, and so does everything when the user has set TF_CPP_MIN_LOG_LEVEL to 0."""
    if "tensorflow" in sys.modules or os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2") == "0":
        return
    # The first notes come from native code, before it reads that variable.
    with tempfile.TemporaryFile() as captured:
        stderr = os.dup(2)
        os.dup2(captured.fileno(), 2)
        try:
            import_module("tensorflow")
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
            captured.seek(0)
            os.write(2, b"".join(line for line in captured if not _NOTE.match(line)))
