"""`polytrain eval`, `score`, `predict`, `export` and `parity`."""

import re
from collections.abc import Mapping, Sequence
from json import dumps
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from polytrain import backends
from polytrain.cli.allocator import reuse_freed_memory
from polytrain.cli.flags import (
    BackendFlag,
    BestFlag,
    DataFlag,
    JsonFlag,
    Keys,
    NprocFlag,
    RecipeFlag,
    RecipeSource,
    RunSource,
    on_replicas,
    overrides,
)
from polytrain.cli.messages import say, table
from polytrain.data.formats.coco import read_coco, read_results
from polytrain.errors import PolytrainError, require_choice
from polytrain.families import prediction
from polytrain.families.assembly import validation_data
from polytrain.families.common.results import writing_to
from polytrain.families.common.settings import Settings, merged
from polytrain.families.loading import load_recipe, open_run
from polytrain.families.parity import TOLERANCES, compare
from polytrain.families.report import by_class, class_rows, require_free, write_report
from polytrain.metrics.coco import COCO, NAMES
from polytrain.step.options import Precision
from polytrain.storage.values import plain


@on_replicas
def evaluate(
    run: RunSource,
    /,
    *settings: Keys,
    data: DataFlag = None,
    backend: BackendFlag = None,
    recipe: RecipeFlag = None,
    nproc: NprocFlag = 1,
    best: BestFlag = False,
    json: JsonFlag = False,
    split: str = "val",
    report: str | None = None,
) -> None:
    """Score a run on its validation or test data.

    Args:
        split: val or test. By default val.
        report: An HTML file to write, with the scores by class, the confusion matrix and the worst samples.
    """
    require_choice("--split", split, ("val", "test"))
    if report is not None:
        require_free(Path(report))
    # A cap that kept the run's own evaluations short is not wanted for a final score.
    values = merged({"eval": {"max_batches": None}}, overrides(settings, data, backend))
    chosen, trainer = open_run(run, recipe=recipe, overrides=values, best=best)
    if split == "test":
        chosen.data.score_test_split()
    reuse_freed_memory()
    scores = {f"{split}/{key}": value for key, value in trainer.evaluate(validation_data(chosen.data)).items()}
    if trainer.strategy.rank == 0:
        _show(scores, json, chosen.classes if split == "test" else ())
    if report is not None:
        write_report(Path(report), f"{run}, on the {split} split", chosen, trainer, scores)
        if trainer.strategy.rank == 0 and not json:
            say(f"The report is {report}")


def score(truth: str, results: str, /, *, engine: str = "hotcoco", json: JsonFlag = False) -> None:
    """Give COCO's 12 numbers for a file of detections.

    Args:
        truth: The annotations, as COCO JSON.
        results: The detections, as a COCO results file.
        engine: hotcoco or pycocotools.
    """
    annotations = read_coco(Path(truth))
    pairs = zip(annotations.images, read_results(Path(results), annotations), strict=True)
    values = COCO(annotations.images, annotations.classes, engine=engine).compute(list(pairs))
    _show({name: values[key] for key, name in NAMES.items()}, json)


def _show(scores: Mapping[str, float], as_json: bool, classes: Sequence[str] = ()) -> None:
    """With `classes`, their scores come as a table."""
    if as_json:
        say(dumps(plain(dict(scores))))
        return
    overall, columns = by_class(scores, classes)
    say(*table((key, f"{value:.4f}") for key, value in overall.items()))
    if columns:
        say("", *table([["", *columns], *class_rows(columns, classes, 4)], numbers=True))


def predict(
    run: RunSource,
    /,
    *files: str,
    out: str,
    backend: BackendFlag = None,
    recipe: RecipeFlag = None,
    best: BestFlag = False,
) -> None:
    """Run a trained network on files.

    Args:
        files: Images, videos or volumes, or folders or glob patterns of them. Keys such as eval.threshold=0.3 may follow.
        out: The folder for the results.
    """
    keys = [word for word in files if re.match(r"[a-z_][a-z_.0-9]*=", word) and not Path(word).exists()]
    named = [word for word in files if word not in keys]
    predictor, found, paths = prediction.start(run, recipe, overrides(keys, None, backend), best, named)
    reuse_freed_memory()
    with writing_to(Path(out)) as folder:
        lines = predictor.write(found, paths, folder)
    say(*lines)


def export(
    run: RunSource,
    /,
    *settings: Keys,
    format: str,
    out: str,
    size: Annotated[list[int] | None, Parameter(consume_multiple=True)] = None,
    recipe: RecipeFlag = None,
    best: BestFlag = False,
    end_to_end: bool = False,
) -> None:
    """Write a run's network, from either backend, as a file to deploy, with its classes and preprocessing.

    Args:
        format: safetensors, onnx, savedmodel or tflite.
        out: The file, or for a SavedModel the folder.
        size: The sides of the input, for segmentation and volumes. By default a validation image's, or one window's.
        end_to_end: Take one image of any size and give the final results, with resizing, padding and NMS inside.
    """
    writers = [name for name in backends.installed() if format in backends.adapters()[name].EXPORTS]
    values: Settings = {"precision": "fp32", "loss_scale": None, "device": "cpu"}
    values |= {"backend": writers[0]} if writers else {}
    chosen, trainer = open_run(run, recipe=recipe, overrides=merged(values, overrides(settings)), best=best)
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


def parity(
    recipe: RecipeSource, /, *settings: Keys, data: DataFlag = None, tolerance: float | None = None
) -> int:
    """Train a recipe for a few steps on both backends, and name the first tensor that differs.

    Args:
        tolerance: By default 1e-9 in fp64, 1e-4 in fp32 and 0.05 in half precision. Unless you set them, the keys
            are precision=fp64 and steps=3.
    """
    chosen = load_recipe(recipe, {"precision": "fp64", "steps": 3, "tf32": False}, overrides(settings, data))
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
