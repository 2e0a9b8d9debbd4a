"""Streams and events. Kernels run at once, but each stream knows which work of the others it has waited for."""

import sys
import threading
import time
from pathlib import Path

import torch

from tests.support.simulated_cuda import devices, waits

debug_mode = 0
"""As `torch.cuda.set_sync_debug_mode` sets it: 2 makes a wait an error."""
captures = []
"""Those that are under way."""

_LIBRARIES = (f"{torch.__path__[0]}/", f"{Path(__file__).parent}/", "<frozen")
_finished = {}
"""For each stream, the time up to which the host has waited for it."""
_downloads = []
"""Copies to pinned memory as (stream, time, destination, values). The values arrive when the host waits."""
_lock = threading.Lock()
_streams = []


def caller():
    """The nearest frame outside torch and the simulator."""
    frame = sys._getframe()
    while frame.f_back and (
        frame.f_code.co_filename.startswith(_LIBRARIES) or frame.f_globals.get("__name__") == "contextlib"
    ):
        frame = frame.f_back
    return frame


def forbid_during_capture(cause):
    """CUDA fails the call, and the capture with it."""
    for capture in captures:
        if capture.thread is threading.current_thread() or capture.mode == "global":
            capture.is_spoilt = True
            raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({cause})")


def wait(cause, times):
    """The host waits until each stream has reached its time in `times`."""
    forbid_during_capture(cause)
    if debug_mode == 2:
        raise RuntimeError(f"called a synchronizing CUDA operation ({cause})")
    frame = caller()
    waits[cause, f"{'/'.join(frame.f_code.co_filename.split('/')[-3:])}:{frame.f_lineno}"] += 1
    _finish(times)


def _merge(times, others):
    for stream, moment in list(others.items()):
        times[stream] = max(times.get(stream, 0), moment)


def _finish(times):
    _merge(_finished, times)
    deliver(_finished)


def download(stream, destination, values):
    with _lock:
        _downloads.append((stream, stream.times[stream], destination, values))


def deliver(times):
    with _lock:
        pending, _downloads[:] = list(_downloads), []
        for stream, moment, destination, values in pending:
            if moment > times.get(stream, 0):
                _downloads.append((stream, moment, destination, values))
                continue
            with torch._C._DisableTorchDispatch(), torch.inference_mode():
                destination.data.copy_(values)


class Stream:
    device_type = 1

    def __init__(self, device=None, priority=0):
        self._start(devices.index_of(device))

    def _start(self, index):
        self.device_index, self.device = index, devices.GPUS[index]
        self.cuda_stream = self.stream_id = len(_streams)
        self.times = {self: 0}
        """For each stream, the time up to which its work precedes what this one is given next."""
        self.capture = None
        _streams.append(self)
        return self

    def use(self, read, written, name):
        """Launch a kernel on these blocks, which no other stream may still be working on."""
        for block in read:
            if block.written and block.written[0] is not self:
                self._require(block.written, name)
        for block in written:
            if block.read and block.read[0] is not self:
                self._require(block.read, name)
        self.times[self] += 1
        now = self, self.times[self]
        for block in read:
            block.read = now
        for block in written:
            block.written = now

    def _require(self, use, name):
        other, moment = use
        if moment > max(self.times.get(other, 0), _finished.get(other, 0)):
            raise RuntimeError(
                f"A race: {name} on stream {self.stream_id} uses a tensor that stream {other.stream_id} may still be "
                "working on. A stream must first wait for the other."
            )

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def is_capturing(self):
        return self.capture is not None

    def query(self):
        return self.record_event().query()

    def synchronize(self):
        wait("synchronize", self.times)

    def __enter__(self):
        self._context = torch.cuda.stream(self)
        self._context.__enter__()
        return self

    def __exit__(self, *error):
        self._context.__exit__(*error)


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False, external=False):
        self._times, self._capture, self._clock = {}, None, None

    def record(self, stream=None):
        stream = stream or current()
        self._times, self._capture, self._clock = dict(stream.times), stream.capture, time.perf_counter()

    def wait(self, stream=None):
        stream = stream or current()
        if self._capture in captures:
            self._capture.join(stream)
        elif stream.capture is not None and self._times:
            stream.capture.is_spoilt = True
            raise RuntimeError("CUDA error: dependency created on uncaptured work in another stream")
        _merge(stream.times, self._times)

    def query(self):
        """The simulated GPU is never behind."""
        forbid_during_capture("query")
        _finish(self._times)
        return True

    def synchronize(self):
        wait("synchronize", self._times)

    def elapsed_time(self, end):
        return 1e3 * (end._clock - self._clock)


defaults = [Stream.__new__(Stream)._start(index) for index in range(devices.MOST)]


class _Current(threading.local):
    def __init__(self):
        self.streams = list(defaults)


_current = _Current()


def on(index):
    return _current.streams[index]


def current(device=None):
    return on(devices.index_of(device))


def set_current(stream):
    if stream is not None:
        devices.exchange(stream.device_index)
        _current.streams[stream.device_index] = stream


def synchronize(device=None):
    index = devices.index_of(device)
    wait("synchronize", {stream: stream.times[stream] for stream in _streams if stream.device_index == index})


def reset():
    """Between tests: all work has ended, and the first GPU's default stream is the current one."""
    global debug_mode
    debug_mode, _current.streams = 0, list(defaults)
    torch._C._accelerator_exchangeDevice(0)
    _finish({stream: stream.times[stream] for stream in _streams})
    for stream in _streams:
        stream.times = {stream: stream.times[stream]}
