"""Strict CUDA devices on the CPU, for a CUDA build of torch on a machine without a GPU.

Their tensors are plain tensors on "cuda:N" whose memory is the host's. Each CUDA kernel is replaced by one that checks
its arguments as CUDA does, and then runs the CPU's kernel on the same memory. Autograd, autocast and `Module.to` are
torch's own.
"""

import os
from collections import Counter
from importlib import import_module
from pathlib import Path

VARIABLE = "POLYTRAIN_SIMULATED_GPU"
STARTUP = str(Path(__file__).parent / "startup")

waits = Counter()
"""Each time that the host waits for a GPU, by (cause, the line of Python behind it)."""
launches = Counter()
"""The kernels and collectives by name. A graph's replay counts once, as "replay"."""
seedings = Counter()
"""By GPU, the calls that set its generator's seed, offset or state. Each makes cuDNN rebuild an RNN's dropout state."""

_installed = False


def is_installed():
    return _installed


def is_requested():
    """In a child process it is installed only once torch is imported."""
    return _installed or os.environ.get(VARIABLE) == "1"


def install():
    """For the whole process, and for good."""
    global _installed
    # In a child process, this import calls `install` itself.
    import_module("torch")
    if not _installed:
        from tests.support.simulated_cuda import api

        api.install()
        _installed = True


def variables():
    """The environment in which each new interpreter gets the simulator as it imports torch."""
    paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path not in ("", STARTUP)]
    # On a GPU, Transformers would download compiled kernels.
    return {VARIABLE: "1", "USE_HUB_KERNELS": "NO", "PYTHONPATH": os.pathsep.join([STARTUP, *paths])}


def clear_counts():
    for counter in (waits, launches, seedings):
        counter.clear()


def memory_limit(size):
    """A context in which each GPU has `size` bytes in all, including what is taken already."""
    from tests.support.simulated_cuda import memory

    return memory.limited_to(size)
