"""Prepares the worker processes of a user's loader: each gets its own random draws, and outlives a signal.

Schedulers and torchrun signal a whole process group. A replica whose loader died could not reach the step at which all
agree to stop, and nothing would be saved.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any

from polytrain.data.loading import generators
from polytrain.utils.signals import SIGNALS


class _Runs:
    """The number of runs that save on a signal. Once there are workers, it is in memory that they share."""

    count = 0
    shared: Any = None

    @classmethod
    def add(cls, change: int) -> None:
        cls.count += change
        if cls.shared is not None:
            cls.shared.value = cls.count


@contextmanager
def sheltering() -> Iterator[None]:
    """Meanwhile, the workers that `start_pass` has started ignore the signals that ask a job to end."""
    _Runs.add(1)
    try:
        yield
    finally:
        _Runs.add(-1)


def start_pass(loader: Any, rank: int) -> Iterator[Any]:
    """Starts the workers of a loader like torch's. It sets their handlers itself, and only then calls `worker_init_fn`."""
    if not getattr(loader, "num_workers", 0) or "worker_init_fn" not in getattr(loader, "__dict__", ()):
        return iter(loader)
    if _Runs.shared is None:
        from multiprocessing.sharedctypes import RawValue

        _Runs.shared = RawValue("i", _Runs.count)
    given = loader.worker_init_fn
    loader.worker_init_fn = partial(_start_worker, _Runs.shared, rank, given)
    try:
        return iter(loader)
    finally:
        loader.worker_init_fn = given


def _start_worker(runs: Any, rank: int, given: Callable[[int], None] | None, worker: int) -> None:
    def handle(number: int, frame: FrameType | None) -> None:
        if runs.value:
            return
        if number == signal.SIGINT:
            raise KeyboardInterrupt
        # Python ends the workers that are left with SIGTERM, and torch takes any status but 0 for a failure.
        os._exit(0 if number == signal.SIGTERM else 128 + number)

    # Some loaders run their workers as threads.
    for number in SIGNALS if threading.current_thread() is threading.main_thread() else ():
        if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler) or number == signal.SIGTERM:
            signal.signal(number, handle)
    for adapter in generators.loading_modules():
        if found := getattr(adapter, "worker_data", lambda: None)():
            generators.set_apart(generators.held_by(found[0]), (found[1], rank))
    if given is not None:
        given(worker)
