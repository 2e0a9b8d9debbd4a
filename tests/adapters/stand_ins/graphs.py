"""Stands in for CUDA graphs on the CPU: a capture records operations and runs none, and a replay runs no Python of the
model's. It has the part of `torch.cuda` that polytrain uses.
"""

import gc
import weakref
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

replays = []
capacity = 2**40
_graphs = weakref.WeakSet()


def mem_get_info():
    return capacity - sum(graph.pool_bytes for graph in _graphs), capacity


def empty_cache():
    pass


class Stream:
    def __init__(self):
        self.waited_for = set()

    def wait_stream(self, other):
        self.waited_for.add(other)


_streams = [Stream()]


def current_stream():
    return _streams[-1]


@contextmanager
def stream(side):
    assert current_stream() in side.waited_for, "a side stream must first wait for the current one"
    if mem_get_info()[0] < max((graph.pool_bytes for graph in _graphs), default=0) / 2:
        raise torch.OutOfMemoryError("an eager step cannot use a graph's pool")
    side.is_warm = True
    _streams.append(side)
    try:
        yield
    finally:
        _streams.pop()


def _memory(tensor):
    return tensor.untyped_storage().data_ptr()


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations, self.before, self.made = [], {}, {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags):
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        for tensor in given:
            if _memory(tensor) not in self.before and _memory(tensor) not in self.made:
                self.before[_memory(tensor)] = tensor.untyped_storage(), tensor.untyped_storage().clone()
        # A graph keeps addresses and numbers, and not the tensors that had them.
        frozen = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}))
        result = func(*args, **kwargs or {})
        inputs = set(map(_memory, given))
        outputs = [
            out.detach() if isinstance(out, torch.Tensor) and _memory(out) not in inputs else None
            for out in tree_leaves(result)
        ]
        self.made |= {_memory(out): out for out in outputs if out is not None}
        if torch.Tag.inplace_view not in func.tags:
            self.operations.append((func, *frozen, outputs))
        return result


class CUDAGraph:
    def replay(self):
        replays.append(self)
        with torch.no_grad():
            for func, args, kwargs, outputs in self.operations:
                for output, value in zip(outputs, tree_leaves(func(*args, **kwargs)), strict=True):
                    if output is not None:
                        output.copy_(value)


@contextmanager
def graph(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
    assert getattr(stream, "is_warm", False), "warm up on a side stream first"
    assert capture_error_mode == "thread_local", "a loader's thread may pin memory meanwhile"
    assert not gc.isenabled(), "the collector may free another graph, which spoils this capture"
    random_state = torch.get_rng_state()
    with _Recorder() as recorder:
        yield
    cuda_graph.operations = recorder.operations
    cuda_graph.pool_bytes = sum(output.untyped_storage().nbytes() for output in recorder.made.values())
    _graphs.add(cuda_graph)
    torch.set_rng_state(random_state)
    for storage, content in recorder.before.values():
        storage.copy_(content)
    for output in recorder.made.values():
        output.untyped_storage().fill_(255)
