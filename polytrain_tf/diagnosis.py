"""What works on this machine under TensorFlow, for `polytrain doctor`.

It runs no operation, as that would take memory on each GPU and fix TensorFlow's settings. It looks for no TPU.
"""

from importlib.util import find_spec

import tensorflow as tf

from polytrain.backends import GPU_GUIDE, Finding
from polytrain.step.options import Device
from polytrain_tf import devices

_NO_GPU = (
    "Needs an NVIDIA GPU, its driver and `tensorflow[and-cuda]`. That overwrites libraries of PyPI's torch, so for "
    f"both backends see {GPU_GUIDE}."
)
_NO_TPU = (
    'On a TPU VM, run `pip install ".[tpu]"` in place of any other TensorFlow, for strategy="tpu:local". A remote TPU '
    'is "tpu:NAME".'
)


def diagnose() -> list[Finding]:
    gpus, default = len(devices.allowed_gpus()), "a GPU" if devices.uses_gpu(Device()) else "cpu"
    return [
        Finding("tensorflow", True, f"{tf.__version__}; device auto is {default}"),
        Finding.of("device cuda", gpus > 0, _NO_GPU, f"{gpus} GPUs"),
        Finding("precision fp16, bf16", True, ""),
        Finding.of("compile true", tf.test.is_built_with_xla(), "Needs a build of TensorFlow with XLA."),
        Finding(
            "strategy mirrored", True, "" if gpus > 1 else "on logical CPUs only, as there are not several GPUs"
        ),
        Finding("strategy multi-worker", True, ""),
        Finding.of("strategy tpu", bool(find_spec("libtpu")), _NO_TPU),
    ]
