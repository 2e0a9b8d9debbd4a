"""Lets XLA keep what it compiles for a CPU, so that a later start is shorter."""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path

import tensorflow as tf

from polytrain.storage.caches import cache_folder

_FLAGS = "TF_XLA_FLAGS"


def enable() -> None:
    """TensorFlow reads its flags once, so this has no effect after its first operation. The user's own flags stand."""
    given = os.environ.get(_FLAGS, "")
    # Without dashes, the variable names a file of flags.
    if "tf_xla_persistent_cache" in given or (not given.lstrip().startswith("--") and given.strip()):
        return
    with suppress(OSError):
        # The code is made for one set of instructions, and machines may share a home folder.
        instructions = re.findall(r"^(?:flags|Features)\s*:.*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
        folder = (
            cache_folder("xla")
            / f"{tf.__version__}-{hashlib.sha256(str(instructions[:1]).encode()).hexdigest()[:12]}"
        )
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if instructions and os.access(folder, os.W_OK) and "'" not in str(folder):
            cache_flags = (
                f"--tf_xla_persistent_cache_directory='{folder}' --tf_xla_persistent_cache_device_types=CPU"
            )
            os.environ[_FLAGS] = f"{given} {cache_flags}".strip()
