"""Runs jobs ahead of their consumer, and keeps their order."""

import os
import pickle
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from typing import Any, TypeVar

from polytrain.utils.signals import SIGNALS

Job = TypeVar("Job")
Result = TypeVar("Result")

_work_of_this_process: Any = None


def prefetch(
    work: Callable[[Job], Result], jobs: Iterable[Job], workers: int, processes: bool = False
) -> Generator[Result, None, None]:
    if not workers:
        yield from (work(job) for job in jobs)
        return
    from concurrent import futures
    from multiprocessing import get_context

    pool: futures.Executor
    if processes:
        # Forking a process that has started a framework's threads can deadlock.
        pool = futures.ProcessPoolExecutor(workers, get_context("spawn"), _start_process, (work,))
        work = _work_in_process
    else:
        pool = futures.ThreadPoolExecutor(workers, "polytrain-loader")
    pending: deque[futures.Future[Result]] = deque()
    try:
        for job in jobs:
            pending.append(pool.submit(work, job))
            # A few more than the workers, so that one slow job does not hold the consumer up.
            if len(pending) > workers + 3:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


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
    except Exception as error:
        try:
            pickle.loads(pickle.dumps(error))
        except Exception:
            # It would break the pool on its way back, and its message would be lost.
            raise RuntimeError(" ".join([repr(error), *getattr(error, "__notes__", ())])) from error
        raise
