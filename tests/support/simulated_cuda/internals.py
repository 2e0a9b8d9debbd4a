"""Changes to torch's C++ objects, where it would ask CUDA's driver. They rest on the Itanium ABI and on libstdc++."""

import ctypes
from ctypes import POINTER, c_void_p

import torch

_WORD = ctypes.sizeof(c_void_p)
# Places in the virtual table of AcceleratorHooksInterface, in the order of its header.
_IS_BUILT, _IS_AVAILABLE, _HAS_PRIMARY_CONTEXT, _INIT, _PINNED_ALLOCATOR = 2, 3, 4, 5, 12


def keep_forever(value):
    """C++ may use it after Python has ended."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


def _call(library, symbol):
    function = getattr(ctypes.CDLL(f"{torch.__path__[0]}/lib/{library}"), symbol)
    function.restype = c_void_p
    return function()


def _words(address):
    return ctypes.cast(address, POINTER(c_void_p))


_cpu_allocator = _call("libc10.so", "_ZN3c1022GetDefaultCPUAllocatorEv")
# The CPU's allocator has no state. A copy at another address tells pinned storage from the rest.
_pinned_allocator = keep_forever(c_void_p(_words(_cpu_allocator)[0]))
_sample = torch.UntypedStorage(1)
_ALLOCATOR_FIELD = _words(_sample._cdata)[:16].index(_cpu_allocator)


def is_pinned(tensor):
    return _words(tensor.untyped_storage()._cdata)[_ALLOCATOR_FIELD] == ctypes.addressof(_pinned_allocator)


def pretend_a_driver():
    """Autograd asks whether the GPU has a context, and `pin_memory=True` asks for an allocator."""
    torch._C._ensureCUDADeviceGuardSet()
    hooks = _words(_call("libtorch_cpu.so", "_ZN2at6detail12getCUDAHooksEv"))
    # Two words of type information precede a table.
    copy = keep_forever((c_void_p * 128)(*_words(hooks[0] - 2 * _WORD)[:128]))
    table = _words(ctypes.addressof(copy) + 2 * _WORD)
    table[_IS_AVAILABLE] = table[_HAS_PRIMARY_CONTEXT] = table[_INIT] = table[_IS_BUILT]
    allocator = keep_forever(ctypes.CFUNCTYPE(c_void_p)(lambda: ctypes.addressof(_pinned_allocator)))
    table[_PINNED_ALLOCATOR] = ctypes.cast(allocator, c_void_p)
    hooks[0] = ctypes.cast(table, c_void_p)


def time_ddp_on_the_host():
    """DDP's reducer times itself with CUDA's events. Its registry of timers, a map by device type, gets the CPU's twice."""
    creators = {}
    node = _words(_call("libtorch_cpu.so", "_ZN4c10d13TimerRegistryEv"))[2]
    while node:
        creators[ctypes.c_int8.from_address(node + _WORD).value] = node + 2 * _WORD
        node = _words(node)[0]
    cpu, cuda = 0, 1
    ctypes.memmove(creators[cuda], creators[cpu], 4 * _WORD)
