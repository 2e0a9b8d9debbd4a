"""The signals that ask a job to end."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from polytrain.utils.origins import package_of


def known(*names: str) -> list[signal.Signals]:
    return [getattr(signal, name) for name in names if hasattr(signal, name)]


ALWAYS_END = known("SIGINT", "SIGTERM", "SIGUSR1")
SIGNALS = ALWAYS_END + known("SIGHUP", "SIGQUIT", "SIGUSR2", "SIGXCPU", "SIGALRM", "SIGPWR", "SIGBREAK")


class Interrupted(SystemExit):
    """Raised by `fit` once an interrupted run is saved. Uncaught, it ends the process with 128 + the signal."""


def is_submitits(handler: object) -> bool:
    return package_of(handler) == "submitit"


@contextmanager
def handling(request_end: Callable[[int], None], request_save: Callable[[], object] = bool) -> Iterator[None]:
    """Call `request_end` with the number of each signal that asks the job to end.

    An ignored signal stays ignored, but for SIGINT, which a script's shell ignores for every background job unasked.
    A program's own handler for SIGHUP and the like may mean something else, so it decides, by exiting or not.

    submitit requeues a job at a signal of its own, which must wait for the save. It needs the job to outlive SIGTERM,
    which Slurm sends first, so that one only saves.
    """
    is_main = threading.current_thread() is threading.main_thread()
    found = {number: signal.getsignal(number) for number in SIGNALS if is_main}
    previous: dict[int, Any] = {
        number: handler
        for number, handler in found.items()
        if number == signal.SIGINT
        or (handler != signal.SIG_IGN and (handler is not None or number in ALWAYS_END))
    }

    def handle(number: int, frame: FrameType | None) -> None:
        if is_submitits(previous[number]) and number == signal.SIGTERM:
            request_save()
            return None
        if number in ALWAYS_END or is_submitits(previous[number]) or not callable(previous[number]):
            return request_end(number)
        try:
            previous[number](number, frame)
        except (SystemExit, KeyboardInterrupt):
            request_end(number)

    for number in previous:
        signal.signal(number, handle)
    try:
        yield
    finally:
        for number, handler in previous.items():
            # One that the program has set meanwhile stays.
            if number == signal.SIGINT or signal.getsignal(number) is handle:
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
