"""Chooses a device, and sets TensorFlow up for it."""

import os
from contextlib import suppress

import tensorflow as tf

from polytrain.errors import PolytrainError
from polytrain.hardware import Device


def configure(options: Device) -> None:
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
    gpus, index = len(tf.config.get_visible_devices("GPU")), options.index(local_rank)
    if options.kind == "cpu" or (options.kind == "auto" and not gpus):
        return "/device:CPU:0"
    if index >= gpus:
        raise PolytrainError(
            f'There is no GPU {index}: TensorFlow sees {gpus}. Choose another, or set device="cpu".'
        )
    return f"/device:GPU:{index}"
