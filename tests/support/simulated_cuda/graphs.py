"""CUDA graphs. A graph holds kernels with their addresses and numbers, and a replay runs no Python of the model's."""

import gc
import threading
import weakref
from itertools import count

import torch

from tests.support.simulated_cuda import devices, generators, launches, memory, streams
from tests.support.simulated_cuda.kernels import map_tensors, tensors_in, transfer, unobserved

_pools = weakref.WeakValueDictionary()
_pool_numbers = count(1)


def pool_handle():
    return 0, next(_pool_numbers)


class Capture:
    """Kernels run as they are recorded, to give their shapes. `undo` then leaves memory as if none had."""

    def __init__(self, stream, pool, mode, random_states):
        self.stream, self.pool, self.mode, self.thread = stream, pool, mode, threading.current_thread()
        self.is_spoilt, self.kernels, self.joined = False, [], []
        self.read, self.written = set(), set()
        """Weak references to the blocks from outside the pool, since a graph keeps none alive."""
        self._random_states, self._before, self._made = random_states, {}, {}
        self.join(stream)

    def join(self, stream):
        if stream.capture is None:
            stream.capture = self
            self.joined.append(stream)

    def depend(self, read, written):
        self.read.update(weakref.ref(block) for block in read if block.account is not self.pool)
        self.written.update(weakref.ref(block) for block in written if block.account is not self.pool)

    def record(self, kernel, args, kwargs, random_state, by_value, is_transfer):
        if random_state is not None and random_state not in self._random_states:
            raise RuntimeError(
                "Attempt to increase offset for a CUDA generator that the graph has not registered."
            )
        given = tensors_in((args, list(kwargs.values())))
        for storage in (tensor.untyped_storage() for tensor in given):
            if storage not in self._made and storage not in self._before:
                self._before[storage] = storage.clone()
        scalars = set(map(id, by_value))
        frozen = map_tensors(lambda tensor: tensor.clone() if id(tensor) in scalars else tensor, args)
        result = kernel.run(args, kwargs, random_state, advance=False)
        outputs = [None if any(tensor is t for t in given) else tensor for tensor in tensors_in(result)]
        self._made |= dict.fromkeys(output.untyped_storage() for output in outputs if output is not None)
        if not kernel.name.startswith(("empty", "resize_")):
            self.kernels.append((kernel, frozen, kwargs, random_state, outputs, is_transfer))
        return result

    def undo(self):
        for storage, content in self._before.items():
            if storage.nbytes() == content.nbytes():
                storage.copy_(content)
        for storage in self._made:
            storage.fill_(255)
        self._before = self._made = None


def _check_habits(stream, mode):
    """CUDA forgives these on most days. polytrain's own captures must not count on that."""
    assert stream.times[stream], "warm up on the capture's stream first"
    assert mode == "thread_local", "a loader's thread may pin memory meanwhile"
    assert not gc.isenabled(), "the collector may free another graph, which spoils this capture"


class CUDAGraph:
    def __init__(self, keep_graph=False):
        self._capture, self._is_ready, self._random_states = None, False, []

    def register_generator_state(self, generator):
        self._random_states.append(generators.state_for(generator, None))

    def capture_begin(self, pool=None, capture_error_mode="global"):
        stream = streams.current()
        if self._capture is not None:
            raise RuntimeError("This CUDAGraph instance already owns a captured graph.")
        if stream in streams.defaults:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        if stream.capture is not None:
            raise RuntimeError("CUDA error: the operation cannot be performed in the present state")
        if streams.caller().f_globals.get("__name__", "").startswith("polytrain"):
            _check_habits(stream, capture_error_mode)
        self._pool = pool or pool_handle()
        account = _pools.setdefault((self._pool, stream.device_index), memory.Account())
        memory.allocators[stream.device_index].pools.add(account)
        self._random_states.append(generators.state_for(None, stream.device_index))
        self._capture = Capture(stream, account, capture_error_mode, self._random_states)
        streams.captures.append(self._capture)

    def capture_end(self):
        capture = self._capture
        streams.captures.remove(capture)
        for stream in capture.joined:
            stream.capture = None
        with unobserved():
            capture.undo()
        if capture.is_spoilt:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        if any(stream.times[stream] > capture.stream.times.get(stream, 0) for stream in capture.joined):
            raise RuntimeError("CUDA error: capturing stream has unjoined work")
        self._is_ready = True

    def replay(self):
        if not self._is_ready:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        capture = self._capture
        read, written = ([block() for block in blocks] for blocks in (capture.read, capture.written))
        if None in read:
            raise RuntimeError(
                "The graph uses memory that has been freed, and that another tensor may have now."
            )
        stream = streams.on(capture.stream.device_index)
        stream.use(read, written, "a graph")
        launches["replay"] += 1
        with unobserved():
            for kernel, args, kwargs, random_state, outputs, is_transfer in capture.kernels:
                if is_transfer:
                    transfer(stream, *args[:2], to_host=args[0].is_pinned())
                    continue
                values = tensors_in(kernel.run(args, kwargs, random_state))
                for output, value in zip(outputs, values, strict=True):
                    if output is not None:
                        output.copy_(value)

    def pool(self):
        return self._pool

    def reset(self):
        self.__init__()


class graph:
    """As in torch, a spoilt capture raises on leaving, and its stream is then still the current one."""

    default_capture_stream = None

    def __init__(self, cuda_graph, pool=None, stream=None, capture_error_mode="global"):
        if stream is None:
            stream = graph.default_capture_stream = graph.default_capture_stream or streams.Stream()
        self._graph, self._options = cuda_graph, (pool, capture_error_mode)
        self._stream_context = torch.cuda.stream(stream)

    def __enter__(self):
        streams.synchronize()
        memory.empty_cache()
        self._stream_context.__enter__()
        self._graph.capture_begin(*self._options)

    def __exit__(self, *error):
        self._graph.capture_end()
        self._stream_context.__exit__(*error)


def is_capturing():
    return streams.on(devices.current()).capture is not None
