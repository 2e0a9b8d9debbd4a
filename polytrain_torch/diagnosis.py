"""What works on this machine under torch, for `polytrain doctor`.

It chooses no GPU, as that would take memory on it and make it the process's current one.
"""

import shutil
from collections.abc import Callable
from importlib.util import find_spec

import torch

from polytrain.backends import GPU_GUIDE, Finding
from polytrain.distributed import cluster
from polytrain.errors import PolytrainError
from polytrain.step.options import Device
from polytrain_torch import accelerators
from polytrain_torch.updates.apex import import_apex

_NO_GPU = f"Needs an NVIDIA GPU, and a build of torch for a CUDA that its driver has. See {GPU_GUIDE}."


def diagnose() -> list[Finding]:
    gpus = cluster.allowed_devices(torch.cuda.device_count()) if torch.cuda.is_available() else []
    default = torch.cuda.get_device_name(gpus[0]) if gpus else "cpu"
    has_bf16 = not gpus or torch.cuda.is_bf16_supported(including_emulation=False)
    collectives = (accelerators.CUDA if gpus else accelerators.CPU).collectives
    has_compiler = bool(shutil.which("c++") or shutil.which("cl"))
    has_engine = torch.distributed.is_available()
    return [
        Finding("torch", True, f"{torch.__version__}; device auto is {default}"),
        Finding.of("device cuda", bool(gpus), _NO_GPU, f"{len(gpus)} GPUs"),
        _attempt("device npu", _require_npu),
        _attempt("device mps", lambda: accelerators.choose(Device("mps"))),
        Finding("precision fp16", True, ""),
        Finding.of("precision bf16", has_bf16, f'{default} has no bfloat16. Set precision="fp16".'),
        _attempt("precision fp32:apex", lambda: import_apex("optimizers")),
        _attempt("precision fp16:apex-O1", lambda: import_apex("amp")),
        Finding.of("compile true", has_compiler, "torch.compile needs a C++ compiler. Install g++."),
        Finding.of("compile cuda-graphs", bool(gpus), "Needs the device cuda."),
        Finding.of("strategy ddp", has_engine, "Needs a build of torch with torch.distributed.", collectives),
        Finding.of(
            "strategy horovod", bool(find_spec("horovod")), "Run scripts/build-horovod in polytrain's folder."
        ),
    ]


def _require_npu() -> None:
    accelerators.import_torch_npu()
    if not torch.npu.device_count():
        raise PolytrainError("torch_npu sees no NPU.")


def _attempt(what: str, action: Callable[[], object]) -> Finding:
    try:
        action()
    except PolytrainError as error:
        return Finding(what, False, str(error))
    return Finding(what, True, "")
