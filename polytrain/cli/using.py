"""`polytrain eval`, `predict`, `export` and `parity`."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from polytrain import backends
from polytrain.cli.messages import plain_warnings, say
from polytrain.cli.scores import show
from polytrain.distributed import cluster
from polytrain.distributed.launcher import launch
from polytrain.errors import PolytrainError, require_choice, warn
from polytrain.families import prediction, report
from polytrain.families.assembly import deployment, validation_data
from polytrain.families.common import settings
from polytrain.families.common.settings import Settings
from polytrain.families.loading import load_recipe, open_run
from polytrain.families.parity import TOLERANCES, compare
from polytrain.step.options import Precision
from polytrain.utils import lettering
from polytrain.utils.allocator import reuse_freed_memory


def overrides(written: Sequence[str], data: str | None, backend: str | None) -> Settings:
    flags = {key: value for key, value in {"data.root": data, "backend": backend}.items() if value is not None}
    if data is not None:
        flags["data.synthetic"] = 0  # type: ignore[assignment]
    return settings.merged(settings.nested(flags), settings.parse_overrides(written))


def in_processes(command: Callable[..., None], *arguments: Any, nproc: int) -> None:
    launch(as_replica, command, arguments, nproc=nproc)


def as_replica(command: Callable[..., None], arguments: Sequence[Any]) -> None:
    with plain_warnings(shown=cluster.detect().rank == 0):
        command(*arguments)


def evaluate(
    run: str,
    recipe: str | None,
    values: Settings,
    best: bool,
    as_json: bool,
    split: str,
    report_file: str | None,
) -> None:
    require_choice("--split", split, ("val", "test"))
    if report_file is not None:
        report.require_free(Path(report_file))
    # A cap that kept the run's own evaluations short is not wanted for a final score.
    values = settings.merged({"eval": {"max_batches": None}}, values)
    chosen, trainer = open_run(run, recipe=recipe, overrides=values, best=best)
    if split == "test":
        chosen.score_test_split()
    reuse_freed_memory()
    scores = {f"{split}/{key}": value for key, value in trainer.evaluate(validation_data(chosen)).items()}
    if trainer.strategy.rank == 0:
        show(scores, as_json, chosen.classes if split == "test" else ())
    if report_file is not None:
        report.write(Path(report_file), f"{run}, on the {split} split", chosen, trainer, scores)
        if trainer.strategy.rank == 0 and not as_json:
            say(f"The report is {report_file}")


def predict(
    run: str, recipe: str | None, backend: str | None, best: bool, given: Sequence[str], out: str
) -> None:
    keys = [own for own in given if re.match(r"[a-z_][a-z_.0-9]*=", own) and not Path(own).exists()]
    files = [own for own in given if own not in keys]
    chosen, trainer, paths = prediction.opened(run, recipe, overrides(keys, None, backend), best, files)
    reuse_freed_memory()
    with prediction.writing_to(Path(out)) as folder:
        lines = chosen.predict_files(trainer, paths, folder)
    say(*lines)
    for line in lettering.legend(chosen.classes):
        warn(line)


def export(
    run: str,
    recipe: str | None,
    keys: Settings,
    best: bool,
    format: str,
    out: str,
    size: Sequence[int] | None,
    end_to_end: bool,
) -> None:
    writers = [
        name for name in backends.installed() if format in getattr(backends.adapters()[name], "EXPORTS", ())
    ]
    values: Settings = {"precision": "fp32", "loss_scale": None, "device": "cpu"}
    values |= {"backend": writers[0]} if writers else {}
    chosen, trainer = open_run(run, recipe=recipe, overrides=settings.merged(values, keys), best=best)
    if end_to_end:
        if size is not None:
            raise PolytrainError("An end-to-end export takes any size. Leave --size out.")
        trainer.export(format, out, end_to_end=True)
        return say(f"{out} takes one image of any size, as `image`, and gives the final results.")
    if size is not None and (len(size) != deployment(chosen)[0].ndim - 2 or min(size) < 1):
        raise PolytrainError(f"--size is {size}. Give the input's sides, such as --size 480 640 for images.")
    example = deployment(chosen, size)[0]
    trainer.export(format, out, example=example)
    say(f"{out} takes {example.dtype} of shape {('N', *example.shape[1:])}.".replace("'", ""))
    return None


def parity(recipe: str, values: Settings, tolerance: float | None) -> int:
    chosen = load_recipe(recipe, {"precision": "fp64", "steps": 3, "tf32": False}, values)
    config = chosen.config
    config.eval.enabled = False
    if tolerance is None:
        tolerance = TOLERANCES[Precision.of(config.precision).name]
    say(f"{chosen.name} in {config.precision} with dropout off; the largest difference between the backends:")
    for comparison in compare(chosen, config.steps or 0, tolerance):
        say(f"  {comparison.stage:<17}{comparison.largest:.1e}")
        if comparison.first_different is not None:
            say(
                f"The backends differ by over {tolerance:g}, first at {comparison.stage} in {comparison.first_different}."
            )
            return 1
    say(f"The backends agree to {tolerance:g}.")
    return 0
