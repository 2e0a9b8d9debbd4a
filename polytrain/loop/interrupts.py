"""Turns a signal that asks a job to end into a run that is saved, or that can go on."""

import inspect
import shlex
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import FrameType

from polytrain.errors import printable
from polytrain.state import RunState
from polytrain.utils.background import in_thread
from polytrain.utils.signals import ALWAYS_END, Interrupted, handling, is_submitits, known
from polytrain.utils.streams import is_interactive, surviving_closed_output

_FINISHING = "Finishing this step. Another interrupt stops at once, and may leave the step half applied."


class CtrlC:
    """Holds a KeyboardInterrupt back until a step is whole, so that the Trainer can go on after it.

    It surrounds one call of the Trainer. It does nothing for several processes, which cannot go on unless all are
    interrupted, or where the program has a handler of its own.
    """

    def __init__(self, processes: int) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        self.is_active = (
            processes == 1 and is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        )
        self.presses = 0
        self.is_loading = False
        """Whether the loop is waiting for data, when nothing is half done."""
        self.request_end: Callable[[int], None] | None = None

    def __enter__(self) -> "CtrlC":
        return self

    def hold(self) -> None:
        """From here on, until the call ends."""
        if self.is_active:
            signal.signal(signal.SIGINT, self)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.presses += 1
        if self.presses > (1 if self.is_loading else 2):
            raise KeyboardInterrupt
        if self.request_end is not None:
            self.request_end(number)
        if self.presses == 2:
            # Printing here would fail if the signal came in the middle of another print.
            in_thread(partial(print, _FINISHING, file=sys.stderr))

    def __exit__(self, kind: object, *details: object) -> None:
        if signal.getsignal(signal.SIGINT) is self:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if self.presses and kind is None:
            raise KeyboardInterrupt


@contextmanager
def interrupting(state: RunState, ctrl_c: CtrlC, can_save: bool) -> Iterator[None]:
    """With nowhere to save, only Ctrl-C ends the loop in order."""

    def request_end(number: int) -> None:
        state.requests.signal = state.requests.signal or int(number)
        # The signal may have ended a loader's workers too, which torch answers by raising in the middle of a step.
        for child_ended in known("SIGCHLD"):
            if callable(handler := signal.getsignal(child_ended)):
                stack.callback(signal.signal, child_ended, handler)
                signal.signal(child_ended, lambda number, frame: None)
        if number == signal.SIGINT and can_save:
            # The default action ends the process even inside a long native call, but would end a notebook too.
            gentle = ctrl_c if ctrl_c.is_active else signal.default_int_handler
            ctrl_c.presses = max(ctrl_c.presses, 1)
            signal.signal(signal.SIGINT, gentle if is_interactive() else signal.SIG_DFL)

    with ExitStack() as stack, handling(request_end, state.request_checkpoint) if can_save else nullcontext():
        ctrl_c.request_end = request_end
        try:
            if ctrl_c.presses:
                request_end(signal.SIGINT)
            yield
        finally:
            ctrl_c.request_end = None


def announce(number: int, state: RunState) -> BaseException:
    """Once the run is saved: say so, and call the program's own handler, which may not return."""
    if state.is_chief:
        way = "call fit(..., resume=True)"
        if "recipe" in state.config and state.folder is not None and state.trainer.checkpoint is None:
            way = f"run the same command with --out {printable(shlex.quote(state.folder.location))} --resume"
        with surviving_closed_output():
            print(
                f"Stopped by {signal.Signals(number).name}; step {state.step} is saved. To go on, {way}.",
                file=sys.stderr,
            )
    handler = signal.getsignal(number)
    if (
        (number in ALWAYS_END or is_submitits(handler))
        and callable(handler)
        and handler is not signal.default_int_handler
        and type(handler) is not CtrlC
    ):
        handler(number, inspect.currentframe())
    # SystemExit would close Python's prompt, and a notebook takes it for a call of exit.
    return KeyboardInterrupt() if number == signal.SIGINT and is_interactive() else Interrupted(128 + number)
