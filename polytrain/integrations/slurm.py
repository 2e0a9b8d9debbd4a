"""Submits a function to Slurm through submitit, as a job that is requeued when it is cut short."""

from __future__ import annotations

import os
import shlex
import shutil
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from polytrain.distributed import watchdog
from polytrain.errors import PolytrainError, ReplicaFailed, require_count, require_package
from polytrain.storage.paths import Location
from polytrain.utils.durations import to_seconds
from polytrain.utils.signals import Interrupted

if TYPE_CHECKING:
    import submitit

# The time for rank 0 to requeue the job. Some clusters cancel a job as soon as one of its tasks fails.
_REQUEUE_SECONDS = 30


def submit(
    function: Callable[..., object],
    *arguments: object,
    logs: Location,
    nproc: int = 1,
    nodes: int = 1,
    time_limit: str = "1h",
    restarts: int = 10,
    local: bool = False,
    **options: Any,
) -> submitit.Job[object]:
    """Submits `function(*arguments)` to Slurm, to run in several processes whose Trainers then train as one.

    When the job is preempted or its time is nearly up, the run is saved and the job is requeued. It is also requeued
    when a process is lost or hangs. The function then starts again, so it should pass `resume=True` to `fit`.

    Args:
        function: The function that makes the Trainer and trains.
        *arguments: The function's arguments. submitit pickles them with it.
        logs: A folder that all nodes share, for the job's output and submitit's own files.
        nproc: The number of processes on each node.
        nodes: The number of nodes.
        time_limit: How long the job may run before it is requeued, such as "90min" or "12h".
        restarts: How many times the job is requeued for its time limit, and how many for a lost process. Preemptions
            are not counted.
        local: Whether to run the job on this machine, with submitit's local executor, to try it. It sees
            the GPUs that this process sees, or the first `gpus_per_node` of them.
        **options: Further parameters of submitit's `AutoExecutor`, such as `gpus_per_node`, `cpus_per_task`, `mem_gb`,
            `slurm_partition` and `slurm_signal_delay_s`, which is the seconds that the last save may take.

    Returns:
        submitit's `Job`. Its `results()` waits for the end, and gives what each process returned.
    """
    require_package("submitit", "Submitting a job", "slurm")
    import submitit

    if not (seconds := to_seconds(time_limit, "time_limit")):
        raise PolytrainError(f'time_limit is {time_limit!r}. Give a time, such as "90min" or "12h".')
    if not local and shutil.which("sbatch") is None:
        raise PolytrainError(
            "This machine has no sbatch. Submit from a login node, or pass local=True (--local)."
        )
    cluster, restarts = "local" if local else "slurm", require_count("restarts", restarts, minimum=0)
    place = {"tasks_per_node": require_count("nproc", nproc), "nodes": require_count("nodes", nodes)}
    settings: dict[str, object] = {f"{cluster}_max_num_timeout": restarts}
    if local and os.name == "posix" and not options.keys() & {"visible_gpus", "local_visible_gpus"}:
        settings["local_python"] = _python_with_visible_gpus(options)
    try:
        executor = submitit.AutoExecutor(Path(logs), cluster, **settings)
        executor.update_parameters(
            **{"name": "polytrain", "timeout_min": -int(-seconds // 60), **place, **options}
        )
        return executor.submit(_Task(function, arguments, restarts))
    except (NameError, ValueError, AssertionError, OSError, submitit.core.utils.FailedJobError) as error:
        raise PolytrainError(f"The job was not submitted: {' '.join(str(error).split())}") from None


def _python_with_visible_gpus(options: Mapping[str, Any]) -> str:
    """submitit's local executor would show a job the machine's first GPUs, whoever has them, and by default none."""
    name, wanted = "CUDA_VISIBLE_DEVICES", options.get("gpus_per_node")
    if name in os.environ:
        setting = ["env", f"{name}={','.join(os.environ[name].split(',')[:wanted])}"]
    else:
        setting = ["env", "-u", name] if wanted is None else []
    return shlex.join([*setting, sys.executable])


class _Task:
    def __init__(self, function: Callable[..., object], arguments: Sequence[object], restarts: int) -> None:
        self._function, self._arguments, self._restarts = function, arguments, restarts

    def checkpoint(self) -> submitit.helpers.DelayedSubmission:
        """submitit requeues only what has this method."""
        import submitit

        return submitit.helpers.DelayedSubmission(self)

    def __call__(self) -> object:
        import submitit

        job = submitit.JobEnvironment()
        if job.name() == "local":
            submitit.helpers.TorchDistributedEnvironment().export(
                set_cuda_visible_devices=False, overwrite=True
            )
        self._losses = len(list(Path(job.paths.folder).glob(f"{job.job_id}_loss_*")))
        watchdog.on_forced_exit = lambda error: self._requeue_from_thread(job, error)
        try:
            return self._function(*self._arguments)
        except ReplicaFailed as error:
            self._requeue(job, error)
            raise
        except Interrupted:
            if job.global_rank and job.name() != "local":
                time.sleep(_REQUEUE_SECONDS)
            raise

    def _requeue(self, job: submitit.JobEnvironment, error: PolytrainError) -> None:
        """Any process that is left does it, as the lost one may be rank 0."""
        print(f"error: {error}", flush=True)
        if isinstance(error, ReplicaFailed) and error.is_loss and self._losses < self._restarts:
            Path(job.paths.folder, f"{job.job_id}_loss_{self._losses}").touch()
            job._requeue(self._restarts - self._losses - 1)
            raise SystemExit(1)

    def _requeue_from_thread(self, job: submitit.JobEnvironment, error: PolytrainError) -> None:
        with suppress(Exception):
            try:
                self._requeue(job, error)
            except SystemExit as stop:
                os._exit(int(stop.code or 1))
