"""What differs between the kinds of device that torch runs on."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property
from importlib import import_module
from pathlib import Path
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from polytrain.data.loading.batch import Opaque
from polytrain.distributed import cluster
from polytrain.errors import PolytrainError
from polytrain.step.options import Device, Precision
from polytrain_torch.step import autocasting


class CPU:
    collectives = "gloo"
    channels_last = True
    widest_type = torch.float64

    def __init__(self, options: Device, local_rank: int | None) -> None:
        self.device = torch.device("cpu")

    def current(self) -> AbstractContextManager[object]:
        """Inside, this is the one that torch takes where no number is given."""
        return nullcontext()

    def make_current(self) -> None:
        """For the whole process, as the libraries for collectives need."""

    def require(self, precision: Precision) -> None:
        """Raise if the device cannot run in `precision`."""

    def put(self, leaf: np.ndarray | Tensor | Opaque) -> Tensor:
        if isinstance(leaf, Tensor):
            return self._put(leaf.numpy()) if leaf.is_cpu else leaf.to(self.device)
        return leaf.value.to(self.device) if type(leaf) is Opaque else self._put(leaf)  # type: ignore[arg-type]

    def _put(self, array: np.ndarray) -> Tensor:
        # torch takes neither read-only arrays nor negative strides, and a user's loader may give both.
        return torch.from_numpy(array if array.flags.carray else array.copy())

    def widest(self, number: float | Tensor) -> Tensor:
        if isinstance(number, Tensor):
            return number.to(self.widest_type)
        return torch.full((), number, dtype=self.widest_type, device=self.device)

    def autocast(self, dtype: torch.dtype) -> AbstractContextManager[object]:
        # A cached cast would outlive a captured step.
        return torch.autocast(self.device.type, dtype, cache_enabled=False)

    def seed(self, seed: int) -> None:
        """On any device this seeds the CPU too, where a model may draw as well, as mixup's `randperm` does."""
        torch.default_generator.manual_seed(seed)

    def name(self) -> str:
        return self.device.type

    def peak_memory(self) -> int | None:
        return None

    @contextmanager
    def profile(self, folder: Path) -> Iterator[None]:
        with torch.profiler.profile(record_shapes=True) as profiler:
            yield
        profiler.export_chrome_trace(str(folder / "trace.pt.trace.json"))


class MPS(CPU):
    channels_last = False

    def __init__(self, options: Device, local_rank: int | None) -> None:
        if not torch.backends.mps.is_available():
            raise PolytrainError('The device "mps" needs a Mac with Apple silicon. Set device="auto".')
        if torch.__version__ < (2, 14):
            raise PolytrainError(
                f'The device "mps" needs torch 2.14 or later, as the optimizers of {torch.__version__} cannot skip a '
                'step there. Upgrade torch, or set device="cpu".'
            )
        self.device = torch.device("mps")

    def require(self, precision: Precision) -> None:
        if precision.name == "fp64":
            raise PolytrainError('The device "mps" has no float64. Set device="cpu".')

    def _put(self, array: np.ndarray) -> Tensor:
        return super()._put(array).to(self.device)

    def seed(self, seed: int) -> None:
        super().seed(seed)
        torch.mps.manual_seed(seed)


class _Numbered(CPU):
    """Devices with the API of `torch.cuda`. Without a number, a process takes the one that its launcher means for it."""

    def _select(self, api: ModuleType, kind: str, noun: str, options: Device, local_rank: int | None) -> None:
        if (given := cluster.local_device(api.device_count(), noun, local_rank)) is None:
            raise PolytrainError(f'Ray gave this process no {noun}. Ask Ray for one, or set device="cpu".')
        if (index := options.index(given)) >= api.device_count():
            raise PolytrainError(
                f"There is no {noun} {index}: torch sees {api.device_count()}. Start no more processes than there are "
                f'{noun}s, or set device="cpu".'
            )
        self._api, self.device = api, torch.device(kind, index)

    def make_current(self) -> None:
        self._api.set_device(self.device.index)

    def require(self, precision: Precision) -> None:
        if precision.name == "bf16" and not self._api.is_bf16_supported(including_emulation=False):
            raise PolytrainError(f'{self.name()} has no bfloat16. Set precision="fp16".')

    def seed(self, seed: int) -> None:
        super().seed(seed)
        self._api.manual_seed(seed)

    def name(self) -> str:
        return self._api.get_device_name(self.device)

    def peak_memory(self) -> int | None:
        return self._api.max_memory_allocated(self.device)


class CUDA(_Numbered):
    collectives = "nccl"

    def __init__(self, options: Device, local_rank: int | None) -> None:
        self._select(torch.cuda, "cuda", "GPU", options, local_rank)
        if options.tf32 is not None:
            _allow_tf32(options.tf32)
        if options.tune is not None or options.deterministic:
            torch.backends.cudnn.benchmark = bool(options.tune) and not options.deterministic

    @cached_property
    def memory(self) -> int:
        return torch.cuda.get_device_properties(self.device).total_memory

    @cached_property
    def _copies(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)

    def current(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self.device.index)

    def require(self, precision: Precision) -> None:
        with self.current():
            super().require(precision)

    def autocast(self, dtype: torch.dtype) -> AbstractContextManager[object]:
        return autocasting.on_cuda(dtype)

    def _put(self, array: np.ndarray) -> Tensor:
        """From pinned memory on a stream of its own, so that the copy overlaps the step before."""
        pinned, compute = super()._put(array).pin_memory(), torch.cuda.current_stream(self.device)
        with torch.cuda.stream(self._copies):
            tensor = pinned.to(self.device, non_blocking=True)
        compute.wait_stream(self._copies)
        tensor.record_stream(compute)
        return tensor


def _allow_tf32(allowed: bool) -> None:
    """torch has two sets of switches. The newer wins, and reading the older raises where they disagree."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    matmul.allow_tf32 = cudnn.allow_tf32 = allowed
    for kernels in (matmul, cudnn.conv, cudnn.rnn):
        kernels.fp32_precision = "tf32" if allowed else "ieee"


class NPU(_Numbered):
    collectives = "hccl"
    # Its fused optimizers pack contiguous tensors.
    channels_last = False
    widest_type = torch.float32

    def __init__(self, options: Device, local_rank: int | None) -> None:
        self.package = import_torch_npu()
        self._select(torch.npu, "npu", "NPU", options, local_rank)
        self.make_current()

    def current(self) -> AbstractContextManager[object]:
        self.make_current()
        return nullcontext()

    def require(self, precision: Precision) -> None:
        if precision.name == "fp64":
            raise PolytrainError('An NPU\'s optimizers have no float64. Set device="cpu".')
        super().require(precision)

    def _put(self, array: np.ndarray) -> Tensor:
        """A copy from unpinned memory waits for the steps before, so it serves only where none can be pinned."""
        tensor = super()._put(array)
        with suppress(RuntimeError):
            tensor = tensor.pin_memory()
        return tensor.to(self.device, non_blocking=True)

    def autocast(self, dtype: torch.dtype) -> AbstractContextManager[object]:
        return torch.npu.amp.autocast(dtype=dtype, cache_enabled=False)

    @contextmanager
    def profile(self, folder: Path) -> Iterator[None]:
        profiler = self.package.profiler
        with profiler.profile(
            on_trace_ready=profiler.tensorboard_trace_handler(str(folder)), record_shapes=True
        ):
            yield


def import_torch_npu() -> ModuleType:
    variable = "TORCH_DEVICE_BACKEND_AUTOLOAD"
    before = os.environ.get(variable)
    try:
        return import_module("torch_npu")
    except (ImportError, RuntimeError) as error:
        # A failed import leaves the variable changed, for child processes too.
        os.environ.pop(variable, None)
        os.environ.update({} if before is None else {variable: before})
        raise PolytrainError(
            f"torch_npu cannot be imported ({str(error).partition(chr(10))[0]}). Install Ascend's CANN toolkit, source "
            'its set_env.sh, and run `pip install ".[npu]"` beside the CPU build of torch.'
        ) from None


def choose(options: Device, local_rank: int | None = None) -> CPU:
    """`local_rank` is for a library that knows it better than the environment does."""
    if options.threads is not None:
        torch.set_num_threads(options.threads)
    if options.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    return {"cpu": CPU, "cuda": CUDA, "npu": NPU, "mps": MPS}[kind_of(options)](options, local_rank)


def kind_of(options: Device) -> str:
    """ "auto" is a CUDA GPU where there is one for this process, and else the CPU."""
    if options.kind != "auto":
        return options.kind
    has_gpu = torch.cuda.is_available() and cluster.local_device(torch.cuda.device_count()) is not None
    return "cuda" if has_gpu else "cpu"
