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
import secrets
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import NamedTuple, TextIO

from polytrain.distributed import cluster, progress, stalls
from polytrain.distributed.network import ports
from polytrain.errors import TRACEBACK, PolytrainError, ReplicaFailed, warn
from polytrain.step.capabilities import FullStrategy
from polytrain.utils.signals import Interrupted

# Time for a process to raise by itself, as all do when they share an error.
GRACE_SECONDS = 8.0
_KEEP_ALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4, "TCP_USER_TIMEOUT": 25_000}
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
        self._rank, self._call, self._is_in_call = strategy.rank, 0, False
        self._peers: list[socket.socket] = []
        self._faults: list[Fault] = []
        self._unanswered: set[socket.socket] = set()
        self._gone: set[socket.socket] = set()
        self._changed = threading.Condition()
        self._on_exit: Callable[[str], None] | None = None
        self._stalls, self._processes = stalls.StallDetector(), strategy.processes
        self._thread: int | None = None
        self._hang_seconds = math.inf
        try:
            self._connect(strategy)
        except OSError as error:
            warn(
                f"Replica {self._rank} cannot watch the others ({error}), so a failure may leave them waiting."
            )
        threading.Thread(target=self._end_when_stuck, daemon=True, name="watchdog").start()
        threading.Thread(target=self._beat, daemon=True, name="watchdog").start()

    def _connect(self, strategy: FullStrategy) -> None:
        if self._rank:
            host, port, token = strategy.broadcast(None)
            chief = socket.create_connection((host, port), timeout=20)
            chief.sendall(f"{token} {self._rank}\n".encode())
            self._follow(chief, chief.makefile(), 0)
            return
        host, token = cluster.detect().host or socket.gethostname(), secrets.token_hex(16)
        with ports.listen(host) as server:
            server.settimeout(20)
            strategy.broadcast((host, server.getsockname()[1], token))
            while len(self._peers) < strategy.processes - 1:
                peer, _ = server.accept()
                peer.settimeout(20)
                lines = peer.makefile(errors="replace")
                given, _, rank = lines.readline(64).partition(" ")
                if given == token:
                    self._follow(peer, lines, int(rank))

    def _follow(self, peer: socket.socket, lines: TextIO, rank: int) -> None:
        peer.settimeout(None)
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for name, value in _KEEP_ALIVE.items():
            if hasattr(socket, name):
                peer.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        self._peers.append(peer)
        threading.Thread(target=self._listen, args=(peer, lines, rank), daemon=True, name="watchdog").start()

    def _listen(self, peer: socket.socket, lines: TextIO, rank: int) -> None:
        completed, cause = 0, f"Replica {rank} ended, or was killed, before the others had finished."
        try:
            while line := lines.readline(_LONGEST_MESSAGE):
                message = json.loads(line)
                if isinstance(message, int):
                    completed = message
                elif message == "ping":
                    self._send("pong", [peer])
                elif message == "pong":
                    self._note_answer(peer)
                elif isinstance(message, dict):
                    with self._changed:
                        self._stalls.hear(rank, stalls.Beat(**message))
                else:
                    self._record(Fault(*message))
        except (ConnectionResetError, ValueError):
            pass
        except OSError:
            cause = (
                f"Replica {self._rank} has lost contact with replica {rank}: its host or the network is down."
            )
        self._record(Fault(completed + 1, rank, cause, is_loss=True))
        self._gone.add(peer)
        self._note_answer(peer)

    def _beat(self) -> None:
        sent = None
        with self._changed:
            while True:
                pause = min(self._hang_seconds / 8, _MOST_SECONDS_BETWEEN_BEATS)
                beat = stalls.current_beat(self._thread)._replace(pause=pause)
                # A stopped peer reads nothing, so what is sent must stay small.
                self._send(beat._replace(stack=None if beat.stack == sent else beat.stack)._asdict())
                self._stalls.hear(self._rank, beat)
                sent, is_open = beat.stack, self._is_in_call and not self._first_fault()
                # Only the chief hears all, and it alone detects more than silence.
                if is_open and (
                    culprit := self._stalls.culprit(self._hang_seconds, self._processes + self._rank)
                ):
                    self._record(Fault(self._call, *culprit, is_loss=True))
                start, limit = time.monotonic(), self._hang_seconds
                self._changed.wait_for(lambda: self._hang_seconds < limit, pause)  # noqa: B023
                self._stalls.passed(min(time.monotonic() - start, pause))

    def _note_answer(self, peer: socket.socket) -> None:
        with self._changed:
            self._unanswered.discard(peer)
            self._changed.notify_all()

    def _ping_peers(self) -> None:
        """Wait until each peer has answered or is known to be lost."""
        with self._changed:
            self._unanswered = set(self._peers) - self._gone
            self._send("ping")
            self._changed.wait_for(lambda: not self._unanswered or self._first_fault(), _PING_SECONDS)

    def _record(self, fault: Fault) -> None:
        """The order in which the chief records faults is the order for all."""
        with self._changed:
            self._faults.append(fault)
            if self._rank == 0:
                self._send(fault)
            self._changed.notify_all()

    def _send(self, message: object, peers: list[socket.socket] | None = None) -> None:
        with self._changed:
            for peer in peers or self._peers:
                with suppress(OSError):
                    peer.sendall(json.dumps(message).encode() + b"\n")

    def _first_fault(self) -> Fault | None:
        current = (f for f in self._faults if f.call == self._call or (f.is_loss and f.call < self._call))
        return next(current, None) if self._is_in_call else None

    def _leaves_call_in_time(self) -> bool:
        call = self._call
        return self._changed.wait_for(lambda: not self._is_in_call or self._call != call, GRACE_SECONDS)

    def _end_when_stuck(self) -> None:
        with self._changed:
            while True:
                fault = self._changed.wait_for(self._first_fault)
                if fault and not self._leaves_call_in_time():
                    error = self._error_for(fault)
                    if self._on_exit is not None:
                        self._on_exit(str(error))
                    if on_forced_exit is not None:
                        with suppress(OSError):
                            on_forced_exit(error)
                    elif not error.shown_elsewhere and cluster.LAUNCHED not in os.environ:
                        with suppress(OSError):  # a closed pipe must not keep the process alive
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
        if self._is_in_call:
            yield
            return
        with self._changed:
            self._call, self._is_in_call, self._on_exit = self._call + 1, True, on_exit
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
                self._is_in_call, self._thread = False, None
                self._changed.notify_all()

    def _find_first_cause(self, error: Exception) -> None:
        """Find out whether `error` is the first cause, and raise another in its place if it only followed."""
        if not isinstance(error, PolytrainError):
            # An engine may notice a lost process or link before this class does.
            self._ping_peers()
        fault = Fault(self._call, self._rank, repr(error)[:1000], is_loss=False)
        self._send(fault) if self._rank else self._record(fault)
        with self._changed:
            first = self._changed.wait_for(self._first_fault, GRACE_SECONDS / 2) or fault
        if first.cause != fault.cause:
            raise self._error_for(first) from None
        if isinstance(error, PolytrainError):
            error.shown_elsewhere = first.rank != self._rank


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
