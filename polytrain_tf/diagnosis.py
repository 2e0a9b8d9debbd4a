"""What works on this machine under TensorFlow, for `polytrain doctor`. It looks for no TPU."""

from importlib.util import find_spec

import tensorflow as tf

from polytrain.backends import Finding


def diagnose() -> list[Finding]:
    gpus = len(tf.config.list_physical_devices("GPU"))
    no_gpu = "Needs an NVIDIA GPU, its driver, and `pip install 'tensorflow[and-cuda]'`."
    no_tpu = 'Needs a TPU VM with libtpu, for strategy="tpu:local", or a remote TPU for "tpu:NAME".'
    return [
        Finding("tensorflow", True, f"{tf.__version__}; device auto is {'a GPU' if gpus else 'cpu'}"),
        Finding.of("device cuda", gpus > 0, no_gpu, f"{gpus} GPUs"),
        Finding("precision fp16, bf16", True, ""),
        Finding.of("compile true", _xla_runs(), "Needs a build of TensorFlow with XLA."),
        Finding(
            "strategy mirrored", True, "" if gpus > 1 else "on logical CPUs only, as there are not several GPUs"
        ),
        Finding("strategy multi-worker", True, ""),
        Finding.of("strategy tpu", bool(find_spec("libtpu")), no_tpu),
    ]


def _xla_runs() -> bool:
    try:
        tf.function(tf.square, jit_compile=True)(1.0)
    except tf.errors.OpError:
        return False
    return True
