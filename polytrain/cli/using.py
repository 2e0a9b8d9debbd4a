"""`polytrain eval`, `score`, `predict`, `export` and `parity`."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from polytrain import backends
from polytrain.cli.messages import say, table
from polytrain.cli.request import overrides
from polytrain.data.formats.coco import read_coco, read_results
from polytrain.errors import PolytrainError, require_choice
from polytrain.families import prediction, report
from polytrain.families.assembly import validation_data
from polytrain.families.common import settings
from polytrain.families.common.results import writing_to
from polytrain.families.common.settings import Settings
from polytrain.families.loading import load_recipe, open_run
from polytrain.families.parity import TOLERANCES, compare
from polytrain.metrics.coco import COCO, NAMES
from polytrain.runs.record import plain
from polytrain.step.options import Precision
from polytrain.utils.allocator import reuse_freed_memory


def evaluate(
    run: str, recipe: str | None, values: Settings, best: bool, as_json: bool, split: str, page: str | None
) -> None:
    require_choice("--split", split, ("val", "test"))
    if page is not None:
        report.require_free(Path(page))
    # A cap that kept the run's own evaluations short is not wanted for a final score.
    values = settings.merged({"eval": {"max_batches": None}}, values)
    chosen, trainer = open_run(run, recipe=recipe, overrides=values, best=best)
    if split == "test":
        chosen.data.score_test_split()
    reuse_freed_memory()
    scores = {f"{split}/{key}": value for key, value in trainer.evaluate(validation_data(chosen.data)).items()}
    if trainer.strategy.rank == 0:
        _show(scores, as_json, chosen.classes if split == "test" else ())
    if page is not None:
        report.write(Path(page), f"{run}, on the {split} split", chosen, trainer, scores)
        if trainer.strategy.rank == 0 and not as_json:
            say(f"The report is {page}")


def score(truth: str, results: str, engine: str, as_json: bool) -> None:
    annotations = read_coco(Path(truth))
    pairs = zip(annotations.images, read_results(Path(results), annotations), strict=True)
    values = COCO(annotations.images, annotations.classes, engine=engine).compute(list(pairs))
    _show({name: values[key] for key, name in NAMES.items()}, as_json)


def _show(scores: Mapping[str, float], as_json: bool, classes: Sequence[str] = ()) -> None:
    """With `classes`, their scores come as a table."""
    if as_json:
        say(json.dumps(plain(dict(scores))))
        return
    overall, columns = report.by_class(scores, classes)
    say(*table((key, f"{value:.4f}") for key, value in overall.items()))
    if columns:
        say("", *table([["", *columns], *report.class_rows(columns, classes, 4)], numbers=True))


def predict(
    run: str, recipe: str | None, backend: str | None, best: bool, given: Sequence[str], out: str
) -> None:
    keys = [word for word in given if re.match(r"[a-z_][a-z_.0-9]*=", word) and not Path(word).exists()]
    files = [word for word in given if word not in keys]
    predictor, found, paths = prediction.start(run, recipe, overrides(keys, None, backend), best, files)
    reuse_freed_memory()
    with writing_to(Path(out)) as folder:
        lines = predictor.write(found, paths, folder)
    say(*lines)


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
    writers = [name for name in backends.installed() if format in backends.adapters()[name].EXPORTS]
    values: Settings = {"precision": "fp32", "loss_scale": None, "device": "cpu"}
    values |= {"backend": writers[0]} if writers else {}
    chosen, trainer = open_run(run, recipe=recipe, overrides=settings.merged(values, keys), best=best)
    if end_to_end:
        if size is not None:
            raise PolytrainError("An end-to-end export takes any size. Leave --size out.")
        trainer.export(format, out, end_to_end=True)
        say(f"{out} takes one image of any size, as `image`, and gives the final results.")
        return
    if size is not None and (len(size) != chosen.predictor.example(None).ndim - 1 or min(size) < 1):
        raise PolytrainError(f"--size is {size}. Give the input's sides, such as --size 480 640 for images.")
    example = chosen.predictor.example(size)[None]
    trainer.export(format, out, example=example)
    say(f"{out} takes {example.dtype} of shape {('N', *example.shape[1:])}.".replace("'", ""))


def parity(recipe: str, values: Settings, tolerance: float | None) -> int:
    chosen = load_recipe(recipe, {"precision": "fp64", "steps": 3, "tf32": False}, values)
    config = chosen.config
    config.eval.enabled = False
    if tolerance is None:
        tolerance = TOLERANCES[Precision.of(config.precision).name]
    say(f"{chosen.name} in {config.precision} with dropout off; the largest difference between the backends:")
    for stage, largest, first_different in compare(chosen, config.steps or 0, tolerance):
        say(f"  {stage:<17}{largest:.1e}")
        if first_different is not None:
            say(f"The backends differ by over {tolerance:g}, first at {stage} in {first_different}.")
            return 1
    say(f"The backends agree to {tolerance:g}.")
    return 0
