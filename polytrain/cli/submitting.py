"""`polytrain submit`."""

import re
from pathlib import Path
from typing import Any

from polytrain.cli import training
from polytrain.cli.messages import say
from polytrain.cli.using import as_replica
from polytrain.errors import PolytrainError, RunFailed
from polytrain.integrations.slurm import submit as submit_function
from polytrain.runs.redaction import redacted
from polytrain.storage import contents
from polytrain.storage.paths import AnyPath


def submit(request: training.Request, options: dict[str, Any], sbatch: list[str], wait: bool) -> None:
    assert request.out is not None
    out = AnyPath.of(request.out)
    # A requeued job must resume, so it cannot tell another run from its own.
    if contents.is_run(out) and not request.resume:
        raise PolytrainError(
            f"{out} already holds a run. Go on with it with --resume, or choose another folder."
        )
    training.checked_recipe(request)
    for option in sbatch:
        if not re.fullmatch(r"[a-z][a-z-]*(=.+)?", option):
            raise PolytrainError(f"--sbatch is {option!r}. Write it as NAME=VALUE, such as account=vision.")
    pairs = (option.partition("=") for option in sbatch)
    options["slurm_additional_parameters"] = {name: value or True for name, _, value in pairs} or None
    # submitit keeps the request beside its logs.
    is_shareable = redacted(text := repr(request)) == text
    logs = Path(out.path, "slurm") if out.is_local and is_shareable else Path("slurm")
    arguments = request._replace(resume=True), None, request.out
    job = submit_function(as_replica, training.run, arguments, logs=logs, **options)
    say(f"Submitted job {job.job_id}. Its output goes to {logs}, and the run to {out}")
    if wait:
        try:
            job.results()
        except RuntimeError:
            raise RunFailed(f"Job {job.job_id} failed. Its output is in {logs}") from None
        say(f"Job {job.job_id} has finished.")
