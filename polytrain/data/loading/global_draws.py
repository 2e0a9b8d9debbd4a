"""Shares the global generators of Python and NumPy among steps, which seed them, and threads that read data."""

import ctypes
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache

import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from polytrain.data.loading import generators
from polytrain.data.loading.frameworks import UnseededDraw
from polytrain.data.loading.prefetch import Job, Output

_lock = threading.Lock()
_watchers = 0
_step: "SeededStep | None" = None
_drawing_steps = 0


@lru_cache(1)
def _memory(bits: np.random.BitGenerator) -> "ctypes.Array[ctypes.c_char] | None":
    """The Mersenne Twister's 624 words and its position. NumPy's own accessors take as long as a small step."""
    if type(bits) is np.random.MT19937:
        return (ctypes.c_char * (625 * 4)).from_address(bits.ctypes.state_address)
    return None


def _numpy_position() -> bytes | str:
    memory = _memory(bits := get_bit_generator())
    return repr(bits.state) if memory is None else memory.raw


def _saved_numpy() -> tuple[object, Callable[[], None]]:
    """Its position, and what brings it back there. It may be moved meanwhile."""
    if (memory := _memory(bits := get_bit_generator())) is None:
        state = np.random.get_state(legacy=False)
        return _numpy_position(), lambda: np.random.set_state(state)
    # Normal numbers are made in pairs. If one is left over, drawing it does not move the generator.
    position, normal = memory.raw, np.random.standard_normal()
    is_left_over = memory.raw == position

    def restore() -> None:
        set_bit_generator(bits)
        memory.raw = position
        if is_left_over:
            np.random.set_state({**bits.state, "has_gauss": 1, "gauss": normal})

    return position, restore


def position() -> tuple[object, object]:
    """Differs after any draw."""
    return random.getstate(), _numpy_position()


class SeededStep:
    """Inside, the generators start from `seed`. Afterwards they go on as if nothing had been drawn."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def __enter__(self) -> None:
        global _step
        with _lock:
            numpy, self._restore_numpy = _saved_numpy()
            self.outside = random.getstate(), numpy
            random.seed(self._seed)
            np.random.seed(self._seed % 2**32)
            self.start, _step = position() if _watchers else None, self

    def __exit__(self, *error: object) -> None:
        global _step, _drawing_steps
        with _lock:
            _drawing_steps += self.has_drawn()
            random.setstate(self.outside[0])
            self._restore_numpy()
            _step = None

    def has_drawn(self) -> bool:
        return self.start is not None and position() != self.start


@contextmanager
def watched() -> Iterator[None]:
    """Surrounds the life of threads that call `without_draws`."""
    global _watchers
    _watchers += 1
    try:
        yield
    finally:
        _watchers -= 1


def _mark() -> object:
    """The same for as long as nothing is drawn, however many steps have seeded the generators meanwhile."""
    with _lock:
        return (_drawing_steps + _step.has_drawn(), _step.outside) if _step else (_drawing_steps, position())


def without_draws(work: Callable[[Job], Output], job: Job) -> Output:
    """Raises `UnseededDraw` if the job may have drawn from a global generator."""
    before = _mark()
    with ExitStack() as stack:
        for source in generators.in_use().values():
            stack.enter_context(source.refusing())
        result = work(job)
    if _mark() != before:
        raise UnseededDraw
    return result
