"""Which ways to run may be faster on TensorFlow."""

from contextlib import suppress
from pathlib import Path

import tensorflow as tf

from polytrain.native.models import NativeModel
from polytrain.step.options import Device
from polytrain.step.program import Program
from polytrain_keras import is_a
from polytrain_tf import devices

_FIRST_GPU_WITH_BF16 = (8, 0)


def _gpus(device: Device) -> list[tf.config.PhysicalDevice]:
    visible = tf.config.get_visible_devices("GPU")
    return [visible[index] for index in devices.allowed_gpus()] if devices.uses_gpu(device) else []


def bf16_pays(device: Device, model: object) -> bool:
    """No gain has been measured on a CPU, where `tune` tries it. A Keras model has its own policy."""
    capabilities = [
        tf.config.experimental.get_device_details(gpu).get("compute_capability", ()) for gpu in _gpus(device)
    ]
    return not _is_keras(model) and min(capabilities, default=()) >= _FIRST_GPU_WITH_BF16


def _is_keras(model: object) -> bool:
    return isinstance(model, NativeModel) and is_a(model.root, "Layer")


def _cpu_has_bf16() -> bool:
    with suppress(OSError):
        return "_bf16" in Path("/proc/cpuinfo").read_text()
    return False


def ways_to_run(program: Program) -> list[dict[str, object]]:
    has_bf16 = bf16_pays(program.device, program.model) if _gpus(program.device) else _cpu_has_bf16()
    is_free = program.precision.name == "fp32" and not _is_keras(program.model)
    return [{"precision": "bf16"}, {"compile": True}] if has_bf16 and is_free else [{"compile": True}]
