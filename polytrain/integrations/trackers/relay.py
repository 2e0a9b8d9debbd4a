"""Calls a service's tracker in a thread of its own, so that a slow or dead server holds nothing up."""

import atexit
import copy
import logging
import threading
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from http.client import HTTPException
from importlib import import_module
from itertools import count
from pathlib import Path
from ssl import SSLError
from typing import NamedTuple
from urllib import request
from urllib.parse import urlsplit

import numpy as np

from polytrain.data.loading.generators import left_unchanged
from polytrain.distributed import progress
from polytrain.errors import printable, require_package, warn, without_credentials
from polytrain.metrics.figures import Matrix
from polytrain.state import RunState
from polytrain.trackers.base import Tracker
from polytrain.trackers.plots import DrawsMatrices
from polytrain.utils.origins import package_of

SILENCE_SECONDS = 10.0
"""How long the end of a run waits for a server that gives no sign of life."""
# Slurm and Kubernetes allow 30 seconds after SIGTERM, and the save comes first.
SILENCE_SECONDS_AFTER_SIGNAL, MOST_SECONDS_AFTER_SIGNAL = 3.0, 15.0
PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 600.0
_TRIES, _ANSWER_SECONDS = 3, 5
_MOST_WAITING_BYTES = 2**28

_abandoned: dict[object, threading.Thread] = {}


class _Call(NamedTuple):
    method: str
    arguments: tuple[object, ...]
    size: int = 0


class ServiceTracker(DrawsMatrices):
    """A tracker that a `Relay` calls, in another thread than training's, and again if a call fails."""

    start_seconds = 15.0
    """How long the first step waits for the start, as hooks may use the run that it opens."""
    longest_call_seconds = 900.0
    """How long the end of a run waits for one call, such as an upload, while the server answers."""

    def __init__(self, package: str, name: str | None) -> None:
        require_package(package, f"The tracker {type(self).__name__}", package)
        self.name, self.package = name, package
        self._server: str | None = None

    def proxy(self) -> Tracker:
        return Relay(self)

    @property
    def client_key(self) -> object:
        """Trackers with equal keys cannot be open at once. Most clients have one current run for the process."""
        return self.package

    def prepare(self) -> None:
        """What must be done in training's thread. It does not use the network."""
        import_module(self.package)

    def is_reachable(self) -> bool:
        """A refusal of the request is an answer too, but not a gateway's report that the server is down."""
        address = urlsplit(self._server or "")
        if address.scheme not in ("http", "https"):
            return True
        # Without the other handlers, no redirect is followed and no status raises.
        opener = request.OpenerDirector()
        for handler in (request.ProxyHandler(), request.HTTPHandler(), request.HTTPSHandler()):
            opener.add_handler(handler)
        try:
            with opener.open(without_credentials(address.geturl()), timeout=_ANSWER_SECONDS) as response:
                return response.status not in (502, 503, 504)
        except (OSError, HTTPException, ValueError) as error:
            # The client may have certificates that this request lacks.
            return isinstance(getattr(error, "reason", None), SSLError) or isinstance(error, SSLError)

    def _log_matrices(self) -> None:
        for step, name, picture in self.draw_matrices():
            self.log_image(step, name, picture)

    def _run_name(self, state: RunState) -> str | None:
        name = self.name or (Path(without_credentials(str(state.folder.root))).name if state.folder else None)
        return name and printable(name)


class Relay(Tracker):
    """Calls wait in order, and one that fails is tried again for as long as the server is down.

    Waiting lines take no memory, as the run's history holds them anyway. Of checkpoints only the latest waits, and
    of pictures as many of the latest as fit a limit.
    """

    def __init__(self, tracker: ServiceTracker) -> None:
        self._tracker, self._name = tracker, type(tracker).__name__
        self._calls: deque[_Call] = deque()
        self._changed = threading.Condition()
        self._has_tried, self._is_closing, self._is_abandoned = threading.Event(), threading.Event(), False
        self._thread = threading.Thread(target=self._work, name=f"polytrain-{self._name}", daemon=True)
        self._warnings: dict[str, str | None] = {}
        self._progressed_at = self._answered_at = self._closed_at = time.monotonic()

    def start(self, state: RunState) -> None:
        # The tracker may start much later, and must find the run as it is now.
        self._state, self._state_copy = state, copy.copy(state)
        self._state_copy.history = list(state.history)
        # Clients draw from the global generators as they are imported and as they name things.
        with left_unchanged(), progress.excused():
            self._tracker.prepare()
            self._thread.start()
            self._has_tried.wait(self._tracker.start_seconds)
        self._show_warnings()

    def log_scalars(self, line: Mapping[str, float]) -> None:
        self._put(_Call("log_scalars", (line,)))

    def log_image(self, step: int, name: str, image: np.ndarray) -> None:
        self._put(_Call("log_image", (step, name, image.copy()), image.nbytes))

    def log_matrix(self, step: int, name: str, matrix: Matrix) -> None:
        self._put(_Call("log_matrix", (step, name, matrix), np.asarray(matrix.counts).nbytes))

    def log_checkpoint(self, step: int, location: str) -> None:
        with self._changed:
            self._calls = deque(call for call in self._calls if call.method != "log_checkpoint")
        self._put(_Call("log_checkpoint", (step, location)))

    def close(self) -> None:
        """Returns at once, so that several trackers can end side by side. `after_close` waits."""
        if self._thread.is_alive():
            vars(self._state_copy).update(vars(self._state), history=self._state_copy.history)
            self._closed_at = time.monotonic()
            self._is_closing.set()
            threading.Thread(target=self._listen, name=f"polytrain-{self._name}", daemon=True).start()
            self._put(_Call("close", ()))

    def after_close(self) -> None:
        """Until all is sent, or the server is silent, or the job is about to be ended."""
        try:
            with progress.excused():
                while self._thread.is_alive() and not self._is_overdue():
                    self._thread.join(0.05)
        finally:
            if self._thread.is_alive():
                self._abandon()
        self._show_warnings()

    def _is_overdue(self) -> bool:
        now, progressed_at = time.monotonic(), max(self._progressed_at, self._closed_at)
        silence = now - max(progressed_at, self._answered_at)
        if self._state.due.signal or self._state.requests.signal:
            return silence > SILENCE_SECONDS_AFTER_SIGNAL or now - self._closed_at > MOST_SECONDS_AFTER_SIGNAL
        return silence > SILENCE_SECONDS or now - progressed_at > self._tracker.longest_call_seconds

    def _listen(self) -> None:
        """Tells a long upload from a dead server."""
        while not self._is_abandoned and self._thread.is_alive():
            self._thread.join(PAUSE_SECONDS)
            if self._thread.is_alive() and self._tracker.is_reachable():
                self._answered_at = time.monotonic()

    def _abandon(self) -> None:
        with self._changed:
            self._is_abandoned, self._calls = True, deque([_Call("close", ())])
        self._state_copy.folder = None  # the folder is about to be given up
        _abandoned[self._tracker.client_key] = self._thread
        threading.Thread(target=self._release_exit, name=f"polytrain-{self._name}").start()
        self._note("end", "did not finish in time, so the end of this run is only in the run's own log.")

    def _release_exit(self) -> None:
        """A client's exit handlers would wait for the same server without limit."""
        while self._thread.is_alive():
            if not threading.main_thread().is_alive():
                return _skip_at_exit(self._tracker.package)
            self._thread.join(0.1)

    def _put(self, call: _Call) -> None:
        with self._changed:
            self._calls.append(call)
            while call.size and sum(waiting.size for waiting in self._calls) > max(
                _MOST_WAITING_BYTES, call.size
            ):
                del self._calls[next(index for index, waiting in enumerate(self._calls) if waiting.size)]
                self._note("pictures", "is so far behind that it leaves out its oldest pictures.")
            self._changed.notify()
        self._show_warnings()

    def _take(self) -> _Call:
        with self._changed:
            self._changed.wait_for(lambda: self._calls)
            return self._calls.popleft()

    def _work(self) -> None:
        if (earlier := _abandoned.get(self._tracker.client_key)) not in (None, self._thread):
            earlier.join()
        if self._is_abandoned or not self._deliver(call := _Call("start", (self._state_copy,))):
            with suppress(Exception):
                self._tracker.close()
            return
        while call.method != "close":
            self._deliver(call := self._take())

    def _deliver(self, call: _Call) -> bool:
        """A call that a live server keeps refusing is left out. Nothing works without the start, so that never is."""
        for tries in count(1):
            try:
                getattr(self._tracker, call.method)(*call.arguments)
            except Exception as error:
                self._note(call.method, f"failed in {call.method}, and the run goes on: {error!r}")
            else:
                self._progressed_at = time.monotonic()
                return True
            finally:
                self._has_tried.set()
            if self._await_server():
                continue
            is_last = tries >= _TRIES and (call.method != "start" or self._is_closing.is_set())
            if is_last or self._is_abandoned:
                break
            self._is_closing.wait(min(PAUSE_SECONDS * 4 ** min(tries - 1, 9), _LONGEST_PAUSE_SECONDS))
        return False

    def _await_server(self) -> bool:
        """Whether it was down, and is back."""
        was_down = False
        while not self._is_abandoned and not self._tracker.is_reachable():
            was_down = True
            time.sleep(2 * PAUSE_SECONDS)
        return was_down and not self._is_abandoned

    def _note(self, topic: str, message: str) -> None:
        with self._changed:
            self._warnings.setdefault(topic, f"The tracker {self._name} {message}")

    def _show_warnings(self) -> None:
        """Each once, and not in the relay's thread, where a filter that raises would end it."""
        with self._changed:
            messages, self._warnings = self._warnings.values(), dict.fromkeys(self._warnings)
        for message in filter(None, messages):
            warn(message)


def _skip_at_exit(package: str) -> None:
    """Its exit handlers are not called, and its logging handlers are not flushed."""
    atexit.unregister(its_code := _AnythingOf(package))
    handlers = getattr(logging, "_handlerList", [])
    handlers[:] = [reference for reference in handlers if its_code != reference()]


class _AnythingOf:
    """Equals each function and object of a package, which is how `atexit.unregister` finds them."""

    def __init__(self, package: str) -> None:
        self._package = package

    def __call__(self) -> None: ...

    def __eq__(self, other: object) -> bool:
        return package_of(other) == self._package
