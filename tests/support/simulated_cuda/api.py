"""Points `torch.cuda` at the simulator."""

import os
from types import SimpleNamespace
from unittest import mock

import torch

from tests.support.simulated_cuda import (
    collectives,
    devices,
    generators,
    graphs,
    internals,
    kernels,
    memory,
    sparse,
    streams,
)


def _properties(device=None):
    devices.index_of(device)
    return SimpleNamespace(
        name="Simulated GPU", major=9, minor=0, total_memory=memory.capacity, multi_processor_count=132
    )


def _reset_peak(index):
    memory.of(index).peak = memory.of(index).allocated


def _patch_storages():
    """These do not go through the dispatcher."""
    new, resize = torch.UntypedStorage.__new__, torch.UntypedStorage.resize_

    def new_storage(cls, *args, **kwargs):
        if "device" not in kwargs or torch.device(kwargs["device"] or "cpu").type != "cuda":
            return new(cls, *args, **kwargs)
        return memory.storage_over(new(cls, *args), devices.index_of(kwargs["device"]))

    torch.UntypedStorage.__new__ = staticmethod(new_storage)
    # FSDP frees a gathered block by resizing its storage. Here the block stays.
    torch.UntypedStorage.resize_ = lambda storage, size: storage if storage.is_cuda else resize(storage, size)


def _compile_without_triton(compiler, graph, inputs, **options):
    """`torch.compile` traces as ever, and what it has traced runs on the simulator's kernels."""
    return graph.forward


def _after_fork():
    devices.is_in_bad_fork = any(allocator.peak for allocator in memory.allocators)


def install():
    if torch.version.cuda is None:
        raise RuntimeError(f"The simulated GPU needs a CUDA build of torch, and {torch.__version__} is none.")
    # CUDA counts its GPUs once.
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
        if torch._C._cuda_getDeviceCount():
            raise RuntimeError("The simulated GPU must be installed before torch looks for a real one.")
    # Without a driver, torch would only queue the calls to its generators.
    torch.cuda._initialized = True
    internals.pretend_a_driver()
    vars(torch._C).update(
        _cuda_getDeviceCount=devices.count,
        _cuda_getDevice=devices.current,
        _cuda_setDevice=devices.exchange,
        _accelerator_getStream=streams.current,
        _accelerator_setStream=streams.set_current,
        _accelerator_synchronizeDevice=streams.synchronize,
        _cuda_emptyCache=memory.empty_cache,
        _cuda_memoryStats=memory.statistics,
        _cuda_resetPeakMemoryStats=_reset_peak,
        _cuda_setMemoryFraction=lambda fraction, index: setattr(memory.of(index), "fraction", fraction),
        _cuda_set_sync_debug_mode=lambda mode: setattr(streams, "debug_mode", mode),
        _cuda_get_sync_debug_mode=lambda: streams.debug_mode,
    )
    replacements = {
        "device_count": devices.count,
        "_exchange_device": devices.exchange,
        # Dynamo wants two functions.
        "_maybe_exchange_device": lambda index: devices.exchange(index),
        "_is_in_bad_fork": lambda: devices.is_in_bad_fork,
        "get_device_properties": _properties,
        "mem_get_info": memory.free_and_total,
        "default_generators": tuple(generators.defaults[: max(devices.count(), 2)]),
        "Stream": streams.Stream,
        "Event": streams.Event,
        "current_stream": streams.current,
        "default_stream": lambda device=None: streams.defaults[devices.index_of(device)],
        "set_stream": streams.set_current,
        "synchronize": streams.synchronize,
        "CUDAGraph": graphs.CUDAGraph,
        "graph": graphs.graph,
        "graph_pool_handle": graphs.pool_handle,
        "is_current_stream_capturing": graphs.is_capturing,
    }
    vars(torch.cuda).update(replacements)
    torch.cuda.random.device_count = devices.count
    torch.Generator = generators.Generator
    torch.Tensor.record_stream = lambda tensor, stream: None
    torch._TorchCompileInductorWrapper.__call__ = _compile_without_triton
    os.register_at_fork(after_in_child=_after_fork)
    _patch_storages()
    kernels.install()
    sparse.install()
    collectives.install()
    # torch would hand convolutions and RNNs to these libraries directly.
    torch.backends.cudnn.enabled = torch.backends.mkldnn.enabled = False
    torch.autograd.set_multithreading_enabled(False)
