"""Lets the worker processes of a user's loader outlive a signal.

Schedulers and torchrun signal a whole process group. A replica whose loader died could not reach the step at which all
agree to stop, and nothing would be saved.
"""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_int
from functools import cache
from types import FrameType

from polytrain.utils.signals import SIGNALS

_saving_runs = c_int(0)


@contextmanager
def ignoring_signals() -> Iterator[None]:
    """Meanwhile, the workers that have called `handle_signals` ignore those that ask a job to end."""
    _saving_runs.value += 1
    try:
        yield
    finally:
        _saving_runs.value -= 1


@cache
def shared_count() -> c_int:
    """The number of runs that save on a signal, which from now on is in memory that workers can share."""
    from multiprocessing.sharedctypes import RawValue

    global _saving_runs
    _saving_runs = RawValue(c_int, _saving_runs.value)
    return _saving_runs


def handle_signals(saving_runs: c_int) -> None:
    """In a worker, with what `shared_count` gave its parent."""

    def handle(number: int, frame: FrameType | None) -> None:
        if saving_runs.value:
            return
        if number == signal.SIGINT:
            raise KeyboardInterrupt
        # Python ends the workers that are left with SIGTERM, and torch takes any status but 0 for a failure.
        os._exit(0 if number == signal.SIGTERM else 128 + number)

    # Some loaders run their workers as threads.
    for number in SIGNALS if threading.current_thread() is threading.main_thread() else ():
        if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler) or number == signal.SIGTERM:
            signal.signal(number, handle)
