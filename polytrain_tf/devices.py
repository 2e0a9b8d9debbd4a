"""Chooses a device, and sets TensorFlow up for it."""

import os
from contextlib import suppress

import tensorflow as tf

from polytrain.distributed import cluster
from polytrain.errors import PolytrainError, warn
from polytrain.step.options import Device


def configure(options: Device) -> None:
    if options.threads is not None:
        try:
            tf.config.threading.set_intra_op_parallelism_threads(options.threads)
        except RuntimeError:
            warn(
                f"TensorFlow has started already, so threads={options.threads} has no effect. Set the variable "
                "TF_NUM_INTRAOP_THREADS before Python starts."
            )
    tf.config.experimental.enable_tensor_float_32_execution(options.tf32)
    if options.deterministic:
        tf.config.experimental.enable_op_determinism()
    if not options.tune:
        os.environ["TF_CUDNN_USE_AUTOTUNE"] = "0"
    for gpu in tf.config.list_physical_devices("GPU"):
        # Without growth TensorFlow takes all of a GPU's memory. Once it has started, the user's own choice stands.
        with suppress(RuntimeError, ValueError):
            tf.config.experimental.set_memory_growth(gpu, True)


def choose(options: Device, local_rank: int = 0) -> str:
    """ "auto" is a GPU where there is one, and else the CPU."""
    if options.kind in ("npu", "mps"):
        raise PolytrainError(
            f"The device {options.name!r} belongs to torch. Use that backend, or another device."
        )
    if options.kind == "cpu" or (options.kind == "auto" and not tf.config.get_visible_devices("GPU")):
        return "/device:CPU:0"
    return f"/device:GPU:{gpu_index(options, local_rank)}"


def gpu_index(options: Device, local_rank: int) -> int:
    """Among the visible GPUs. Without a number, a process takes the one of its local rank."""
    gpus = len(tf.config.get_visible_devices("GPU"))
    if (index := options.index(cluster.device_index(local_rank, gpus))) >= gpus:
        raise PolytrainError(
            f'There is no GPU {index}: TensorFlow sees {gpus}. Choose another, or set device="cpu".'
        )
    return index
