"""Lets a signal cut an evaluation short, at the same moment on all processes."""

import time
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager
from typing import Any

from polytrain.step.strategies.capabilities import FullStrategy

# An evaluation that ends within this time is finished, and a longer one looks for a signal this often.
_VOTE_SECONDS = 1.0


class Cancelled(Exception):
    """A signal asks the run to end."""


class Cancellation:
    """`is_signalled` tells whether this process has had a signal. Without a `strategy`, nothing is ever cancelled."""

    def __init__(self, strategy: FullStrategy | None = None, is_signalled: Callable[[], bool] = bool) -> None:
        self._strategy, self._is_signalled = strategy, is_signalled
        self._next_vote = time.monotonic() + _VOTE_SECONDS

    @contextmanager
    def possible(self) -> Iterator[None]:
        """Surrounds work without collectives, which calls `check` often. Processes may have unequal shares of it."""
        try:
            yield
        except Exception as error:
            # A signal to the whole job also ends a loader's workers.
            if self._is_signalled() and type(error) is not Cancelled:
                self._vote(is_done=False)
            raise
        while self._strategy is not None and not self._vote(is_done=True):
            pass

    def check(self) -> None:
        if self._strategy is not None and time.monotonic() >= self._next_vote:
            self._vote(is_done=False)

    def wait_for(self, future: futures.Future[Any] | None) -> None:
        with self.possible():
            while future is not None and not futures.wait([future], _VOTE_SECONDS / 10).done:
                self.check()

    def _vote(self, is_done: bool) -> bool:
        """Whether all are done. A process that is done joins each vote of those that are not."""
        assert self._strategy is not None
        votes = self._strategy.gather((is_done, self._is_signalled()))
        if all(done for done, _ in votes):
            return True
        if any(is_signalled for _, is_signalled in votes):
            raise Cancelled
        self._next_vote = time.monotonic() + _VOTE_SECONDS
        return False


NEVER = Cancellation()
