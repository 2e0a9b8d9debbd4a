"""Runs jobs ahead of their consumer, and keeps their order."""

from __future__ import annotations

import os
import pickle
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from polytrain.errors import PolytrainError
from polytrain.utils.signals import SIGNALS

if TYPE_CHECKING:
    from concurrent.futures import Future

Job = TypeVar("Job")
Output = TypeVar("Output")

# Once a worker has died, the pool ends the others: in order, or by SIGTERM if they are still starting.
_ENDED_BY_POOL = 0, -signal.SIGTERM
_work_of_this_process: Callable[[Any], Any]


def prefetch(
    work: Callable[[Job], Output], jobs: Iterable[Job], workers: int, processes: bool = False
) -> Generator[Output, None, None]:
    if not workers:
        yield from (work(job) for job in jobs)
        return
    if processes:
        with closing(WorkerProcesses(work, workers)) as pool:
            yield from pool.map(jobs)
        return
    from concurrent.futures import ThreadPoolExecutor

    threads = ThreadPoolExecutor(workers, "polytrain-loader")
    try:
        yield from (future.result() for future in _ahead(lambda job: threads.submit(work, job), jobs, workers))
    finally:
        threads.shutdown(cancel_futures=True)


def _ahead(
    submit: Callable[[Job], Future[Output]], jobs: Iterable[Job], workers: int
) -> Iterator[Future[Output]]:
    pending: deque[Future[Output]] = deque()
    for job in jobs:
        pending.append(submit(job))
        # A few more than the workers, so that one slow job does not hold the consumer up.
        if len(pending) > workers + 3:
            yield pending.popleft()
    while pending:
        yield pending.popleft()


class WorkerProcesses(Generic[Job, Output]):
    """Each has a copy of `work`, as it was when the process started."""

    def __init__(self, work: Callable[[Job], Output], workers: int) -> None:
        from concurrent.futures import ProcessPoolExecutor
        from multiprocessing import get_context

        # Forking a process that has started a framework's threads can deadlock.
        self._pool = ProcessPoolExecutor(workers, get_context("spawn"), _start_process, (work,))
        self._workers = workers
        self._children = self._pool._processes
        self._results: Any = self._pool._result_queue

    def map(self, jobs: Iterable[Job]) -> Generator[Output, None, None]:
        from concurrent.futures import BrokenExecutor, wait

        try:
            for future in _ahead(lambda job: self._pool.submit(_work_in_process, job), jobs, self._workers):
                # The pool itself would wait for ever for the rest of a result whose sender has died.
                while not future.done() and not wait([future], timeout=1).done:
                    if code := self._exit_code():
                        raise _death_error(code)
                yield future.result()
        except (BrokenExecutor, BrokenPipeError) as error:
            for child in list(self._children.values()):
                if self._exit_code() in (None, *_ENDED_BY_POOL):
                    child.join(0.2)
            if (code := self._exit_code()) is None and isinstance(error, BrokenPipeError):
                raise
            raise _death_error(code) from error

    def _exit_code(self) -> int | None:
        codes = [code for child in list(self._children.values()) if (code := child.exitcode) is not None]
        return min(codes, key=lambda code: code in _ENDED_BY_POOL, default=None)

    def close(self) -> None:
        if self._exit_code() is not None:
            # The others ignore the pool's SIGTERM, and may be waiting for a lock that the dead one held.
            for child in list(self._children.values()):
                child.kill()
            self._results._writer.close()
        self._pool.shutdown(cancel_futures=True)


def _death_error(code: int | None) -> PolytrainError:
    if code == -9:
        cause = (
            "was killed by SIGKILL, as the system does when memory runs out. Each worker has its own copy of the "
            "data set, so use fewer workers or give the job more memory"
        )
    elif code is not None and code < 0:
        cause = f"was ended by signal {-code} ({signal.strsignal(-code)}), as when a library crashes on a damaged file"
    else:
        cause = (
            f"exited with status {code}. If that was as it started, see its error above: the data set's class must "
            'be in a file that can be imported, and the script must train under `if __name__ == "__main__":`'
        )
    return PolytrainError(
        f"A worker process that reads data {cause}. To read in this process, set processes=False."
    )


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def exit_with_parent() -> None:
    """End this child process as soon as its parent is gone, even if that was killed."""
    from multiprocessing import parent_process

    def watch() -> None:
        if parent := parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _start_process(work: Callable[[Any], Any]) -> None:
    global _work_of_this_process
    _work_of_this_process = work
    # Terminals and schedulers signal the whole group, and the run needs its data until it has saved.
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    exit_with_parent()


def _work_in_process(job: Any) -> Any:
    try:
        return _work_of_this_process(job)
    except SystemExit as error:
        raise PolytrainError(f"A worker process that reads data called exit({error.code!r}).") from error
    except Exception as error:
        try:
            pickle.loads(pickle.dumps(error))
        except Exception:
            # It would break the pool on its way back, and its message would be lost.
            raise RuntimeError(" ".join([repr(error), *getattr(error, "__notes__", ())])) from error
        raise
