"""`polytrain eval`, `predict`, `export` and `parity`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from polytrain import backends
from polytrain.cli.messages import plain_warnings
from polytrain.cli.scores import show
from polytrain.distributed import cluster
from polytrain.distributed.launcher import launch
from polytrain.errors import PolytrainError
from polytrain.families import settings
from polytrain.families.assembly import deployment, validation_data
from polytrain.families.loading import load_recipe, open_run
from polytrain.families.parity import TOLERANCES, compare
from polytrain.families.settings import Settings
from polytrain.hardware import Precision


def overrides(written: Sequence[str], data: str | None, backend: str | None) -> Settings:
    flags = {key: value for key, value in {"data.root": data, "backend": backend}.items() if value is not None}
    if data is not None:
        flags["data.synthetic"] = 0  # type: ignore[assignment]
    return settings.merged(settings.nested(flags), settings.parse_overrides(written))


def in_processes(command: Callable[..., None], *arguments: Any, nproc: int) -> None:
    launch(_as_replica, command, arguments, nproc=nproc)


def _as_replica(command: Callable[..., None], arguments: Sequence[Any]) -> None:
    with plain_warnings(shown=cluster.detect().rank == 0):
        command(*arguments)


def evaluate(run: str, recipe: str | None, values: Settings, best: bool, as_json: bool) -> None:
    # A cap that kept the run's own evaluations short is not wanted for a final score.
    values = settings.merged({"eval": {"max_batches": None}}, values)
    chosen, trainer = open_run(run, recipe=recipe, overrides=values, best=best)
    scores = {f"val/{key}": value for key, value in trainer.evaluate(validation_data(chosen)).items()}
    if trainer.strategy.rank == 0:
        show(scores, as_json)


def predict(run: str, recipe: str | None, values: Settings, best: bool, files: Sequence[str], out: str) -> None:
    for path in map(Path, files):
        if not path.exists():
            raise PolytrainError(f"{path} does not exist. Give files, or folders of them.")
    chosen, trainer = open_run(run, recipe=recipe, overrides=values, best=best)
    paths = [
        own for path in map(Path, files) for own in (chosen.find_inputs(path) if path.is_dir() else [path])
    ]
    if not paths:
        raise PolytrainError("There is nothing to predict. Give files, or folders of them, after the run.")
    try:
        Path(out).mkdir(parents=True, exist_ok=True)
        print("\n".join(chosen.predict_files(trainer, paths, Path(out))))
    except OSError as error:
        raise PolytrainError(f"Cannot write to {out}: {error.strerror}. Choose another folder.") from None


def export(run: str, recipe: str | None, best: bool, format: str, out: str, size: Sequence[int] | None) -> None:
    writers = [
        name for name in backends.installed() if format in getattr(backends.adapters()[name], "EXPORTS", ())
    ]
    values: Settings = {"precision": "fp32", "loss_scale": None, "device": "cpu"}
    values |= {"backend": writers[0]} if writers else {}
    chosen, trainer = open_run(run, recipe=recipe, overrides=values, best=best)
    if size is not None and (len(size) != deployment(chosen)[0].ndim - 2 or min(size) < 1):
        raise PolytrainError(f"--size is {size}. Give the input's sides, such as --size 480 640 for images.")
    example = deployment(chosen, size)[0]
    trainer.export(format, out, example=example)
    print(f"{out} takes {example.dtype} of shape {('N', *example.shape[1:])}.".replace("'", ""))


def parity(recipe: str, values: Settings, tolerance: float | None) -> int:
    chosen = load_recipe(recipe, {"precision": "fp64", "steps": 3, "tf32": False}, values)
    config = chosen.config
    config.eval.enabled = False
    if tolerance is None:
        tolerance = TOLERANCES[Precision.of(config.precision).name]
    print(f"{chosen.name} in {config.precision} with dropout off; the largest difference between the backends:")
    for comparison in compare(chosen, config.steps or 0, tolerance):
        print(f"  {comparison.stage:<17}{comparison.largest:.1e}", flush=True)
        if comparison.first_different is not None:
            print(
                f"The backends differ by over {tolerance:g}, first at {comparison.stage} in {comparison.first_different}."
            )
            return 1
    print(f"The backends agree to {tolerance:g}.")
    return 0
