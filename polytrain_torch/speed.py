"""Which ways to run may be faster on torch."""

import torch

from polytrain.native.models import NativeModel
from polytrain.step.options import Device
from polytrain.step.program import CUDA_GRAPHS, Program
from polytrain_torch.accelerators import kind_of
from polytrain_torch.kernels import products
from polytrain_torch.native.models import TorchModel


def bf16_pays(device: Device) -> bool:
    """Without instructions of its own, bfloat16 is emulated, and is slower than float32."""
    if (kind := kind_of(device)) == "cuda":
        return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    return kind == "cpu" and torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


def ways_to_run(program: Program) -> list[dict[str, object]]:
    model, ways = program.model, list[dict[str, object]]()
    if isinstance(model, NativeModel) and any(len(entry.shape) == 4 for entry in program.entries.values()):
        ways.append({"channels_last": True})
    gains = products.CPU_GAINS and kind_of(program.device) == "cpu" and program.precision.name == "fp32"
    if gains and not program.compile and isinstance(model, TorchModel) and products.has_wide_layers(model.root):
        ways.append({"onednn_linear": True})
    if program.precision.name == "fp32" and bf16_pays(program.device):
        ways.append({"precision": "bf16"})
    if kind_of(program.device) == "cuda":
        ways.append({"compile": CUDA_GRAPHS})
    return [*ways, {"compile": True}]
