"""Turns SIGTERM, SIGUSR1 and Ctrl-C into a saved run."""

import shlex
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from polytrain.state import RunState

SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]


class Interrupted(SystemExit):
    """Raised by `fit` once an interrupted run is saved. Uncaught, it ends the process with 128 + the signal."""

    on_all_replicas = True


@contextmanager
def interrupting(state: RunState) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def handle(number: int, frame: FrameType | None) -> None:
        state.requests.setdefault("interrupt", int(number))
        if number == signal.SIGINT:
            # The default action ends the process even inside a long native call, but would end a notebook too.
            is_interactive = hasattr(sys, "ps1") or "ipykernel" in sys.modules
            signal.signal(signal.SIGINT, signal.default_int_handler if is_interactive else signal.SIG_DFL)

    previous = {number: signal.signal(number, handle) for number in SIGNALS}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def announce(number: int, state: RunState, location: str) -> Interrupted:
    if state.is_chief:
        print(
            f"Stopped by {signal.Signals(number).name}; step {state.step} is saved. To go on, run the same command "
            f"with --out {shlex.quote(location)} --resume, or call fit(..., resume=True).",
            file=sys.stderr,
            flush=True,
        )
    return Interrupted(128 + number)
