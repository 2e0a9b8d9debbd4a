"""Makes all processes of a job fail together, and agree on the first cause.

A process that waits in a collective cannot be interrupted, and the engines' own timeouts must be long enough for a
chief that downloads or saves. So each process keeps a plain connection to the chief, which carries no training data.
A killed process closes it, the kernel's keep-alive notices a cut link, and a process that raises says so over it.

Heartbeats go over it too, by which a process that hangs is found.

The calls of a Trainer are numbered. A fault in one call ends only those processes that are still in it.
"""

import json
import math
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import NamedTuple, TextIO

from polytrain.distributed import progress, stalls
from polytrain.distributed.network import star
from polytrain.errors import TRACEBACK, PolytrainError, ReplicaFailed, warn
from polytrain.step.strategies.capabilities import FullStrategy
from polytrain.utils.signals import Interrupted

# Time for a process to raise by itself, as all do when they share an error.
GRACE_SECONDS = 8.0
_PING_SECONDS = 35
_LONGEST_MESSAGE = 2**16
_MOST_SECONDS_BETWEEN_BEATS = 5.0

on_forced_exit: Callable[[PolytrainError], None] | None = None
"""Set by a launcher that shows the cause itself."""


class Fault(NamedTuple):
    call: int
    rank: int
    cause: str
    is_loss: bool
    """The process is gone, so this call and every later one must fail, and it cannot show the cause itself."""


class Watchdog:
    def __init__(self, strategy: FullStrategy) -> None:
        self._rank, self._processes, self._call = strategy.rank, strategy.processes, 0
        self._thread: int | None = None
        """The one that is in a call, if any."""
        self._on_exit: Callable[[str], None] | None = None
        self._hang_seconds, self._stalls = math.inf, stalls.StallDetector()
        self._peers: dict[int, socket.socket] = {}
        self._answered: set[int] = set()
        self._faults: list[Fault] = []
        self._changed = threading.Condition()
        try:
            for rank, peer, lines in star.connect(self._rank, self._processes, strategy.broadcast):
                self._peers[rank] = peer
                _in_thread(self._listen, rank, lines)
        except OSError as error:
            warn(
                f"Replica {self._rank} cannot watch the others ({error}), so a failure may leave them waiting."
            )
        _in_thread(self._end_when_stuck)
        _in_thread(self._beat)

    def _listen(self, rank: int, lines: TextIO) -> None:
        completed, cause = 0, f"Replica {rank} ended, or was killed, before the others had finished."
        try:
            while line := lines.readline(_LONGEST_MESSAGE):
                with self._changed:
                    match json.loads(line):
                        case int(call):
                            completed = call
                        case "ping":
                            self._send("pong", rank)
                        case "pong":
                            self._answered.add(rank)
                            self._changed.notify_all()
                        case dict(beat):
                            self._stalls.hear(rank, stalls.Beat(**beat))
                        case fault:
                            self._record(Fault(*fault))
        except (ConnectionResetError, ValueError):
            pass
        except OSError:
            cause = (
                f"Replica {self._rank} has lost contact with replica {rank}: its host or the network is down."
            )
        with self._changed:
            self._record(Fault(completed + 1, rank, cause, is_loss=True))
            self._peers.pop(rank).close()

    def _beat(self) -> None:
        sent = None
        with self._changed:
            while True:
                limit = self._hang_seconds
                pause = min(limit / 8, _MOST_SECONDS_BETWEEN_BEATS)
                beat = stalls.current_beat(self._thread)._replace(pause=pause)
                # A stopped peer reads nothing, so what is sent must stay small.
                self._send(beat._replace(stack=None if beat.stack == sent else beat.stack)._asdict())
                self._stalls.hear(self._rank, beat)
                sent, is_open = beat.stack, self._thread and not self._first_fault()
                # Only the chief hears all, and it alone detects more than silence.
                if is_open and (culprit := self._stalls.culprit(limit, self._processes + self._rank)):
                    self._record(Fault(self._call, *culprit, is_loss=True))
                start = time.monotonic()
                self._changed.wait_for(lambda: self._hang_seconds < limit, pause)  # noqa: B023
                self._stalls.passed(min(time.monotonic() - start, pause))

    def _record(self, fault: Fault) -> None:
        """The order in which the chief records faults is the order for all."""
        with self._changed:
            self._faults.append(fault)
            if self._rank == 0:
                self._send(fault)
            self._changed.notify_all()

    def _send(self, message: object, rank: int | None = None) -> None:
        """To all peers, or to one."""
        with self._changed:
            for peer in [*self._peers.values()] if rank is None else [self._peers[rank]]:
                with suppress(OSError):
                    peer.sendall(json.dumps(message).encode() + b"\n")

    def _first_fault(self) -> Fault | None:
        current = (f for f in self._faults if f.call == self._call or (f.is_loss and f.call < self._call))
        return next(current, None) if self._thread else None

    def _leaves_call_in_time(self) -> bool:
        call = self._call
        return self._changed.wait_for(lambda: not self._thread or self._call != call, GRACE_SECONDS)

    def _end_when_stuck(self) -> None:
        with self._changed:
            while True:
                fault = self._changed.wait_for(self._first_fault)
                if fault and not self._leaves_call_in_time():
                    error = self._error_for(fault)
                    if self._on_exit is not None:
                        self._on_exit(str(error))
                    with suppress(OSError):  # a closed pipe must not keep the process alive
                        if on_forced_exit is not None:
                            on_forced_exit(error)
                        elif not error.shown_elsewhere:
                            print(f"error: {error}", file=sys.stderr, flush=True)
                    os._exit(1)

    def _error_for(self, fault: Fault) -> ReplicaFailed:
        if not fault.is_loss:
            error = ReplicaFailed(f"Replica {self._rank} stops because replica {fault.rank} failed.")
        else:
            cause, *stack = fault.cause.partition(TRACEBACK)
            error = ReplicaFailed(f"{cause} Start the run again with --resume (resume=True).{''.join(stack)}")
        error.is_loss = fault.is_loss
        # The chief speaks for a lost process. When it is the chief that is lost, no process can speak for all.
        error.shown_elsewhere = not fault.is_loss or (self._rank != 0 and fault.rank != 0)
        return error

    @contextmanager
    def watching(self, on_exit: Callable[[str], None] | None, hang_seconds: float) -> Iterator[None]:
        if self._thread:
            yield
            return
        with self._changed:
            self._call, self._on_exit = self._call + 1, on_exit
            self._thread, self._hang_seconds = threading.get_ident(), hang_seconds
            progress.current.is_starting = True
            self._stalls.restart()
            self._changed.notify_all()
        try:
            yield
        except Exception as error:
            self._find_first_cause(error)
            raise
        except Interrupted:  # all processes raise it together
            self._send(self._call)
            raise
        else:
            self._send(self._call)
        finally:
            with self._changed:
                self._thread = None
                self._changed.notify_all()

    def _find_first_cause(self, error: Exception) -> None:
        """Find out whether `error` is the first cause, and raise another in its place if it only followed."""
        fault = Fault(self._call, self._rank, repr(error)[:1000], is_loss=False)
        with self._changed:
            if not isinstance(error, PolytrainError):
                # An engine may notice a lost process or link before this class does.
                self._answered = set()
                self._send("ping")
                self._changed.wait_for(
                    lambda: self._answered >= {*self._peers} or self._first_fault(), _PING_SECONDS
                )
            self._send(fault) if self._rank else self._record(fault)
            first = self._changed.wait_for(self._first_fault, GRACE_SECONDS / 2) or fault
        if first.cause != fault.cause:
            raise self._error_for(first) from None
        if isinstance(error, PolytrainError):
            error.shown_elsewhere = first.rank != self._rank


def _in_thread(work: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, daemon=True, name="watchdog").start()


_watchdog: Watchdog | None = None


def start(strategy: FullStrategy) -> None:
    """Connect the processes. The first call in a process is a collective, and later ones do nothing."""
    global _watchdog
    if strategy.processes > 1 and _watchdog is None:
        _watchdog = Watchdog(strategy)


def watching(
    strategy: FullStrategy, on_exit: Callable[[str], None] | None = None, hang_seconds: float = math.inf
) -> AbstractContextManager[None]:
    """For one call that all processes make. `on_exit` runs if this process has to be ended by force."""
    if _watchdog is None or strategy.processes == 1:
        return nullcontext()
    return _watchdog.watching(on_exit, hang_seconds)
