"""Starts the processes of a run on this machine, and sees that none outlives a failure."""

import multiprocessing
import os
import pickle
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.context import SpawnProcess
from typing import Any, NamedTuple, TypeVar

from polytrain.data.loading.prefetch import exit_with_parent, usable_cores
from polytrain.distributed import cluster, pickles, watchdog
from polytrain.distributed.network import loopback, ports
from polytrain.errors import PolytrainError, ReplicaFailed, RunFailed, require_count
from polytrain.utils.signals import Interrupted, handling
from polytrain.utils.streams import surviving_closed_output

T = TypeVar("T")


class _Killed(RunFailed):
    is_loss = True


class _Outcome(NamedTuple):
    result: Any = None
    error: BaseException | None = None


def launch(function: Callable[..., T], *arguments: object, nproc: int, restarts: int = 0) -> T:
    """Runs `function(*arguments)` in several processes on this machine, whose Trainers then train as one.

    A script must call this under `if __name__ == "__main__":`. If one process fails, the others are ended and
    its error is raised here. In a process that another launcher such as torchrun started, this only calls the
    function.

    Args:
        function: The function that makes the Trainer and trains. It must pickle, so define it at the top of a
            module.
        *arguments: The function's arguments, which must pickle too.
        nproc: The number of processes. With 1, the function is called in this process.
        restarts: How many times to start all processes again after one was killed or has hung. The function should
            then pass `resume=True` to `fit`.

    Returns:
        What the function returned on the chief, which is the process of rank 0. It must pickle.
    """
    if require_count("nproc", nproc) == 1 or cluster.detect().size > 1:
        return function(*arguments)
    return with_restarts(lambda is_restart: _launch(function, arguments, nproc), restarts)


def with_restarts(attempt: Callable[[bool], T], restarts: int) -> T:
    """An error that a process raised would only come again, so that is not tried anew."""
    for number in range(require_count("restarts", restarts, minimum=0)):
        try:
            return attempt(number > 0)
        except RunFailed as error:
            if not error.is_loss:
                raise
            print(
                f"error: {error}\nStarting all processes again ({number + 1} of {restarts}).", file=sys.stderr
            )
    return attempt(restarts > 0)


def _launch(function: Callable[..., T], arguments: Sequence[object], nproc: int) -> T:
    try:
        job = pickle.dumps((function, arguments))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise PolytrainError(
            f"launch cannot send {function!r} to other processes ({error}). Define it at the top of a module, and "
            "make the Trainer inside it."
        ) from None
    # `exchange_addresses` uses the port after the first.
    context, port = multiprocessing.get_context("spawn"), ports.reserve(2)
    shared = {cluster.LAUNCHED: "1", pickles.KEY_VARIABLE: pickles.new_key()}
    processes, pipes = [], []
    try:
        for rank in range(nproc):
            pipe, childs_end = context.Pipe(duplex=False)
            process = context.Process(target=_run_replica, args=(job, childs_end), name=f"replica-{rank}")
            with _environment(_variables(rank, nproc, port) | shared):
                process.start()
            childs_end.close()
            processes.append(process)
            pipes.append(pipe)
        with _forwarding_signals(processes) as received:
            outcomes = _supervise(processes, pipes)
    finally:
        for process in processes:
            process.kill()
            process.join()
    errors = [outcome.error for outcome in outcomes.values() if outcome.error is not None]
    if not errors:
        return outcomes[0].result
    cause = min(errors, key=lambda error: isinstance(error, (ReplicaFailed, SystemExit)))
    if received and (isinstance(cause, Interrupted) or signal.SIGINT in received):
        raise Interrupted(128 + received[0])
    if isinstance(cause, PolytrainError):
        cause.shown_elsewhere = False
    raise cause


def _variables(rank: int, size: int, port: int) -> dict[str, str]:
    threads = str(max(1, usable_cores() // size))
    # Without these, each process starts a thread for every core.
    shares = {name: os.environ.get(name, threads) for name in ("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS")}
    place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(size)}
    return shares | place | {"MASTER_ADDR": loopback.ADDRESS, "MASTER_PORT": str(port)}


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    """A child imports the script, and with it perhaps a framework, before any code of ours runs there."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def _forwarding_signals(processes: list[SpawnProcess]) -> Iterator[list[int]]:
    received: list[int] = []

    def forward(number: int) -> None:
        is_second = number == signal.SIGINT and number in received
        received.append(number)
        for process in processes:
            if is_second:
                process.kill()
            elif process.pid and process.exitcode is None:
                # A terminal has sent its Ctrl-C to the children too, and they would take another for the second.
                with suppress(ProcessLookupError):
                    os.kill(process.pid, signal.SIGTERM if number == signal.SIGINT else number)

    with handling(forward):
        yield received


def _supervise(processes: list[SpawnProcess], pipes: list[Connection]) -> dict[int, _Outcome]:
    """The outcomes in the order in which they came. After a failure, the others get a moment to end by themselves."""
    outcomes: dict[int, _Outcome] = {}
    deadline = None
    while waiting := [pipe for rank, pipe in enumerate(pipes) if rank not in outcomes]:
        if not (ready := wait(waiting, None if deadline is None else max(deadline - time.monotonic(), 0))):
            return outcomes
        for rank in (rank for rank, pipe in enumerate(pipes) if pipe in ready):
            try:
                outcomes[rank] = pipes[rank].recv()
            except EOFError:
                processes[rank].join()
                outcomes[rank] = _Outcome(error=_silent_end(rank, processes[rank].exitcode or 0))
            error = outcomes[rank].error
            if deadline is None and error is not None and not isinstance(error, Interrupted):
                deadline = time.monotonic() + watchdog.GRACE_SECONDS + 4
    for process in processes:
        process.join(None if deadline is None else max(deadline - time.monotonic(), 0))
    return outcomes


def _silent_end(rank: int, status: int) -> RunFailed:
    if status >= 0:
        return ReplicaFailed(f"Replica {rank} ended with status {status}, and gave no cause.")
    hint = ", which the system does when memory runs out" if -status == signal.SIGKILL else ""
    return _Killed(
        f"Replica {rank} was killed by {signal.Signals(-status).name}{hint}. Start the run again with --resume "
        "(resume=True)."
    )


def _run_replica(job: bytes, pipe: Connection) -> None:
    exit_with_parent()
    rank = cluster.detect().rank
    watchdog.on_forced_exit = lambda error: pipe.send(_Outcome(error=error))
    try:
        function, arguments = pickle.loads(job)
        with surviving_closed_output():
            result = function(*arguments)
        pipe.send(_Outcome(None if rank else result))
    except (PolytrainError, SystemExit) as error:
        pipe.send(_Outcome(error=error))
    except BaseException:
        pipe.send(_Outcome(error=RunFailed(f"Replica {rank} failed.\n{traceback.format_exc().rstrip()}")))
