"""A change to shared objects that several callers need at overlapping times."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager


class SharedScope:
    """The first to enter makes the change, and the last to leave undoes it.

    TensorFlow's replicas take turns at each collective, so the first to enter is also the first to leave.
    """

    def __init__(self) -> None:
        self._users, self._stack = 0, ExitStack()

    @contextmanager
    def entered(self, *changes: AbstractContextManager[object]) -> Iterator[None]:
        self._users += 1
        try:
            for change in changes if self._users == 1 else ():
                self._stack.enter_context(change)
            yield
        finally:
            self._users -= 1
            if not self._users:
                self._stack.close()
