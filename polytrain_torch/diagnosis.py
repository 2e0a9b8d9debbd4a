"""What works on this machine under torch, for `polytrain doctor`."""

import shutil
from collections.abc import Callable
from importlib.util import find_spec

import torch

from polytrain.backends import Finding
from polytrain.errors import PolytrainError
from polytrain.step.options import Device, Precision
from polytrain_torch import accelerators
from polytrain_torch.updates.apex import import_apex


def diagnose() -> list[Finding]:
    default, has_gpu = accelerators.choose(Device()), torch.cuda.is_available()
    has_compiler = bool(shutil.which("c++") or shutil.which("cl"))
    has_engine = torch.distributed.is_available()
    return [
        Finding("torch", True, f"{torch.__version__}; device auto is {default.name()}"),
        Finding.of(
            "device cuda",
            has_gpu,
            "Needs an NVIDIA GPU, its driver and a CUDA build of torch.",
            f"{torch.cuda.device_count()} GPUs",
        ),
        _attempt("device npu", lambda: accelerators.choose(Device("npu"))),
        _attempt("device mps", lambda: accelerators.choose(Device("mps"))),
        _attempt("precision fp16", lambda: default.require(Precision("fp16"))),
        _attempt("precision bf16", lambda: default.require(Precision("bf16"))),
        _attempt("precision fp32:apex", lambda: import_apex("optimizers")),
        _attempt("precision fp16:apex-O1", lambda: import_apex("amp")),
        Finding.of("compile true", has_compiler, "torch.compile needs a C++ compiler. Install g++."),
        Finding.of("compile cuda-graphs", has_gpu, "Needs the device cuda."),
        Finding.of(
            "strategy ddp", has_engine, "Needs a build of torch with torch.distributed.", default.collectives
        ),
        Finding.of(
            "strategy horovod", bool(find_spec("horovod")), "Run scripts/build-horovod in polytrain's folder."
        ),
    ]


def _attempt(what: str, action: Callable[[], object]) -> Finding:
    try:
        action()
    except PolytrainError as error:
        return Finding(what, False, str(error))
    return Finding(what, True, "")
