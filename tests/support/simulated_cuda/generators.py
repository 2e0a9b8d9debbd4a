"""A GPU's random numbers. As with Philox, a draw depends on a seed and an offset alone, and advances the offset."""

import hashlib
import secrets
import struct
import weakref
from contextlib import contextmanager

import torch

from tests.support.simulated_cuda import devices, seedings, streams

_HostGenerator = torch.Generator
# A kernel is handed a new Python object for the generator, of the base class.
_by_address = weakref.WeakValueDictionary()


def _forbid_during_capture(call):
    if streams.on(devices.current()).capture is not None:
        raise RuntimeError(f"Cannot call CUDAGeneratorImpl::{call} during CUDA graph capture.")


class _State:
    def __init__(self, seed, offset=0):
        self.seed, self.offset = seed, offset


class CUDAGenerator(_HostGenerator):
    def __new__(cls, index):
        return super().__new__(cls)

    def __init__(self, index):
        self._index, self._state = index, _State(67280421310721)
        self.resets_rnn = True
        _by_address[self._cdata] = self

    @property
    def device(self):
        return devices.GPUS[self._index]

    def _set(self, seed, offset):
        if offset % 4:
            raise RuntimeError("offset must be a multiple of 4")
        self._state.seed, self._state.offset, self.resets_rnn = seed, offset, True
        seedings[self._index] += self is defaults[self._index]

    def manual_seed(self, seed):
        if not -(2**63) <= seed < 2**64:
            raise ValueError("Overflow when unpacking long long")
        if streams.on(devices.current()).capture is None:
            self._set(seed % 2**64, 0)
        elif seed % 2**64 != self._state.seed:
            raise RuntimeError(
                "CUDAGeneratorImpl::set_current_seed can be called during stream capture only if new seed is the same "
                "as the original seed."
            )
        return self

    def seed(self):
        _forbid_during_capture("seed")
        return self.manual_seed(secrets.randbits(53)).initial_seed()

    def initial_seed(self):
        return self._state.seed

    def get_offset(self):
        _forbid_during_capture("get_offset")
        return self._state.offset

    def set_offset(self, offset):
        _forbid_during_capture("set_offset")
        if not 0 <= offset < 2**64:
            raise ValueError("Overflow when unpacking long long")
        self._set(self._state.seed, offset)
        return self

    def get_state(self):
        _forbid_during_capture("current_seed")
        with torch._C._DisableTorchDispatch():
            packed = bytearray(struct.pack("QQ", self._state.seed, self._state.offset))
            return torch.frombuffer(packed, dtype=torch.uint8).clone()

    def set_state(self, state):
        _forbid_during_capture("set_state")
        if not state.is_cpu or state.dtype != torch.uint8:
            raise TypeError("RNG state must be a torch.ByteTensor")
        if state.numel() != 16:
            raise RuntimeError("RNG state is wrong size")
        with torch._C._DisableTorchDispatch():
            self._set(*struct.unpack("QQ", bytes(state.tolist())))
        return self

    def _with_state(self, state):
        generator = CUDAGenerator(self._index)
        generator._state = state
        return generator

    def clone_state(self):
        _forbid_during_capture("clone_impl")
        return self._with_state(_State(self._state.seed, self._state.offset))

    def graphsafe_get_state(self):
        return self._with_state(self._state)

    def graphsafe_set_state(self, generator):
        self._state = generator._state
        return self


defaults = [CUDAGenerator(index) for index in range(devices.MOST)]


def state_for(generator, index):
    """What a random kernel on GPU `index` draws from, given its argument `generator`."""
    if generator is None:
        return defaults[index]._state
    if generator._cdata not in _by_address:
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    return _by_address[generator._cdata]._state


@contextmanager
def drawing(state, advance=True):
    """Lends the CPU's default generator to one kernel, since some take no other."""
    host = torch.default_generator.get_state()
    digest = hashlib.blake2b(struct.pack("QQ", state.seed, state.offset), digest_size=8).digest()
    torch.default_generator.manual_seed(int.from_bytes(digest))
    state.offset += 4 * advance
    try:
        yield
    finally:
        torch.default_generator.set_state(host)


class _AnyGenerator(type):
    def __instancecheck__(cls, value):
        return isinstance(value, _HostGenerator)

    def __call__(cls, device="cpu"):
        if torch.device(device).type == "cuda":
            return CUDAGenerator(devices.index_of(device))
        return _HostGenerator(device)


class Generator(metaclass=_AnyGenerator):
    """Takes the place of `torch.Generator`."""
