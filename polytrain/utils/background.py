"""Work that goes on beside training."""

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def in_thread(work: Callable[[], T]) -> Future[T]:
    """In a daemon thread, so that a run that has failed does not wait for it."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="polytrain-background", daemon=True).start()
    return future


def in_subprocess(function: Callable[..., T], *arguments: object) -> T:
    """For work that would hold the GIL. Unlike multiprocessing, this does not run the user's script again."""
    done = subprocess.run(
        [sys.executable, "-m", __name__],
        input=pickle.dumps((function, arguments)),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        # Ctrl-C reaches a whole process group, and the run still needs this result.
        start_new_session=True,
    )
    if done.returncode:
        last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ChildProcessError(f"its process ended with status {done.returncode}. {last_words}".strip())
    return pickle.loads(done.stdout)


if __name__ == "__main__":
    from polytrain.utils.signals import SIGNALS

    # A scheduler signals every process of a job, in whatever session.
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    function, arguments = pickle.load(sys.stdin.buffer)
    with results:
        pickle.dump(function(*arguments), results)
