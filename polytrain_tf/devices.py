"""Chooses a device, and sets TensorFlow up for it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import tensorflow as tf
from tensorflow.python.eager import context

from polytrain.distributed import cluster
from polytrain.errors import PolytrainError, warn
from polytrain.step.options import Device

CPU = "/device:CPU:0"
GROWTH_VARIABLE = "TF_FORCE_GPU_ALLOW_GROWTH"


def configure(options: Device) -> None:
    """A setting that `options` leaves open stays as the user has it."""
    if options.threads is not None:
        try:
            tf.config.threading.set_intra_op_parallelism_threads(options.threads)
        except RuntimeError:
            warn(
                f"TensorFlow has started already, so threads={options.threads} has no effect. Set the variable "
                "TF_NUM_INTRAOP_THREADS before Python starts."
            )
    if options.tf32 is not None:
        tf.config.experimental.enable_tensor_float_32_execution(options.tf32)
    if options.deterministic:
        tf.config.experimental.enable_op_determinism()
    if options.tune is not None:
        os.environ["TF_CUDNN_USE_AUTOTUNE"] = str(int(options.tune))
    if context.context()._context_handle is None:
        _prepare_start()


def _prepare_start() -> None:
    """TensorFlow's first operation fixes how it takes memory, and takes some on each GPU that it sees."""
    gpus = tf.config.list_physical_devices("GPU")
    if any(tf.config.experimental.get_memory_growth(gpu) is False for gpu in gpus):
        # The variable would overrule the user's call.
        os.environ.pop(GROWTH_VARIABLE, None)
    elif os.environ.get(GROWTH_VARIABLE) == "true":
        # TensorFlow warns if its own setting differs from the variable. A GPU with a memory limit has no such setting.
        for gpu in gpus:
            if tf.config.get_logical_device_configuration(gpu) is None:
                tf.config.experimental.set_memory_growth(gpu, True)
    if gpus and not allowed_gpus():
        tf.config.set_visible_devices([], "GPU")


def choose(options: Device) -> str:
    return f"/device:GPU:{gpu_index(options)}" if uses_gpu(options) else CPU


def uses_gpu(options: Device) -> bool:
    """ "auto" is a GPU where this process may use one, and else the CPU."""
    if options.kind in ("npu", "mps"):
        raise PolytrainError(
            f"The device {options.name!r} belongs to torch. Use that backend, or another device."
        )
    return options.kind == "cuda" or (options.kind == "auto" and bool(allowed_gpus()))


def allowed_gpus() -> list[int]:
    """Among the visible GPUs, those that the launcher lets this process use."""
    count = len(tf.config.get_visible_devices("GPU"))
    allowed = cluster.allowed_devices(count)
    return [0] if allowed and _has_picked_one() else [index for index in allowed if index < count]


def gpu_index(options: Device) -> int:
    """Among the visible GPUs. Without a number, a process takes the one that its launcher gave it."""
    count = len(tf.config.get_visible_devices("GPU"))
    if (local := cluster.local_device(count)) is None:
        raise PolytrainError('Ray gave this worker no GPU. Ask Ray for one, or set device="cpu".')
    if (index := options.index(0 if _has_picked_one() else local)) >= count:
        raise PolytrainError(
            f'There is no GPU {index}: TensorFlow sees {count}. Choose another, or set device="cpu".'
        )
    return index


def _has_picked_one() -> bool:
    """Whether the user or MultiWorker has hidden all other GPUs from TensorFlow, which numbers the last one 0."""
    return len(tf.config.get_visible_devices("GPU")) == 1 < len(tf.config.list_physical_devices("GPU"))


def is_accelerator(device: str) -> bool:
    return "CPU" not in device


@contextmanager
def without_tf32() -> Iterator[None]:
    before = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(before)
