"""Stands in for torch_npu. Install it only in a process of the test's own."""

import sys
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch
from torch import distributed
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tests.adapters.stand_ins import npu_device
from tests.adapters.stand_ins.packing import OPTIMIZERS

events = []


def device_count():
    return 2


def set_device(device):
    events.append("set_device")


def get_device_name(device_name=None):
    return "Ascend stand-in"


def max_memory_allocated(device=None):
    return 2**20


def manual_seed(seed):
    """Seeds the device's generator alone, and not the CPU's."""


def is_bf16_supported(including_emulation=False):
    return False


def autocast(enabled=True, dtype=torch.float16, cache_enabled=True):
    assert dtype == torch.float16, "this chip has no bfloat16"
    return _InHalfPrecision()


class _InHalfPrecision(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (functional.linear, functional.conv2d):
            args = [
                value.half() if isinstance(value, torch.Tensor) and value.is_npu else value for value in args
            ]
        return func(*args, **kwargs or {})


class GradScaler:
    def __init__(
        self,
        init_scale=2.0**16,
        growth_factor=2.0,
        backoff_factor=0.5,
        growth_interval=2000,
        dynamic=True,
        enabled=True,
    ):
        self._scale, self._interval, self._dynamic, self._enabled = (
            init_scale,
            growth_interval,
            dynamic,
            enabled,
        )
        self._good, self._unscaled, self._overflow = 0, False, False

    def get_scale(self):
        return self._scale if self._enabled else 1.0

    def scale(self, outputs):
        assert outputs.is_npu, "Device type of outputs should be npu"
        return outputs * self.get_scale()

    def unscale_(self, optimizer):
        if self._unscaled:
            raise RuntimeError("unscale_() has already been called on this optimizer since the last update()")
        self._unscaled = True
        optimizer.pack()
        for gradient in optimizer.packed.values():
            self._overflow |= self._enabled and self._dynamic and not gradient.isfinite().all()
            gradient /= self.get_scale()

    def step(self, optimizer, *args, **kwargs):
        if getattr(optimizer, "_step_supports_amp_scaling", False):
            return optimizer.step(*args, **kwargs, grad_scaler=self)
        return None if self._overflow else optimizer.step(*args, **kwargs)

    def update(self, new_scale=None):
        if self._enabled and self._dynamic:
            self._good = 0 if self._overflow else self._good + 1
            self._scale *= 0.5 if self._overflow else 2 if self._good == self._interval else 1
            self._good %= self._interval
        self._unscaled = self._overflow = False

    def state_dict(self):
        return (
            {"scale": self._scale, "_growth_tracker": self._good, "dynamic": self._dynamic}
            if self._enabled
            else {}
        )

    def load_state_dict(self, state_dict):
        if not state_dict:
            raise RuntimeError("The source state dict is empty")
        self._scale, self._good, self._dynamic = (
            state_dict[key] for key in ("scale", "_growth_tracker", "dynamic")
        )


def tensorboard_trace_handler(dir_name=None, worker_name=None):
    return lambda profiler: (Path(dir_name) / "ascend-trace").touch()


@contextmanager
def profile(*, activities=None, schedule=None, on_trace_ready=None, record_shapes=False):
    yield
    on_trace_ready(None)


class _OneNPU(TorchFunctionMode):
    """The tensors of any NPU are on the first, which is all that torch offers to a backend in Python."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.pin_memory:
            pinned = args[0].clone()
            pinned.was_pinned = True
            return pinned
        if func is torch.Tensor.to and (kwargs or {}).get("non_blocking") and args[0].is_cpu:
            assert hasattr(args[0], "was_pinned"), "a copy from unpinned memory waits for the stream"
        if func is torch.device and args[:1] == ("npu",) and args[1:]:
            events.append(f"npu:{args[1]}")
            return func("npu:0")
        return func(*args, **kwargs or {})


def _hccl(store, rank, size, timeout):
    assert events[:2] == [f"npu:{rank}", "set_device"], f"the device is set before the group is made: {events}"
    events.append("hccl")
    return distributed.ProcessGroupGloo(store, rank, size, timeout)


def install():
    functions = [
        device_count,
        set_device,
        get_device_name,
        max_memory_allocated,
        manual_seed,
        is_bf16_supported,
    ]
    amp = SimpleNamespace(autocast=autocast, GradScaler=GradScaler)
    vars(npu_device.install()).update(amp=amp, **{function.__name__: function for function in functions})
    profiler = SimpleNamespace(profile=profile, tensorboard_trace_handler=tensorboard_trace_handler)
    package = sys.modules["torch_npu"] = ModuleType("torch_npu")
    vars(package).update(
        optim=SimpleNamespace(**OPTIMIZERS), profiler=profiler, __spec__=ModuleSpec("torch_npu", None)
    )
    distributed.Backend.register_backend("hccl", _hccl, devices=["npu"])
    _OneNPU().__enter__()


# Where each name is in the real wheel.
SOURCES = {
    "npu/__init__.py": [device_count, get_device_name],
    "npu/utils.py": [set_device, is_bf16_supported],
    "npu/memory.py": [max_memory_allocated],
    "npu/random.py": [manual_seed],
    "npu/amp/autocast_mode.py": [autocast],
    "npu/amp/grad_scaler.py": [GradScaler],
    "profiler/profiler.py": [profile, tensorboard_trace_handler],
    **{f"optim/npu_fused_{name[8:].lower()}.py": [kind] for name, kind in OPTIMIZERS.items()},
}
