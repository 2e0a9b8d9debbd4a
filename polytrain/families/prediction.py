"""Runs a trained recipe on a user's files."""

import glob
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from polytrain.errors import PolytrainError
from polytrain.families.common import results, settings
from polytrain.families.common.predicting import Predictions, Predictor
from polytrain.families.common.results import Prediction
from polytrain.families.loading import open_run
from polytrain.storage.paths import Location


def predict(
    run: Location,
    files: Location | Iterable[Location],
    *,
    out: Location | None = None,
    keys: Mapping[str, object] | None = None,
    best: bool = False,
    recipe: Location | None = None,
) -> list[Prediction]:
    """Runs the network that `polytrain train` made on files, as `polytrain predict` does.

    Args:
        run: The run's folder, or one of its checkpoints.
        files: Images, videos or volumes, or folders or glob patterns of them.
        out: A folder for the results and their pictures. Without it, nothing is written.
        keys: Settings in place of the run's, such as `{"eval.threshold": 0.3, "backend": "tf"}`.
        best: Whether to take the run's best checkpoint in place of its last.
        recipe: The file of a Python recipe. You must name it yourself, because opening a run never runs code.

    Returns:
        One `Prediction` for each input, or for each frame where an image network is given a video.
    """
    given = [files] if isinstance(files, (str, os.PathLike)) else list(files)
    script = None if recipe is None else os.fspath(recipe)
    predictor, found, paths = start(os.fspath(run), script, settings.nested(keys or {}), best, given)
    if out is None:
        return [prediction for _, prediction in found]
    kept: list[Prediction] = []

    def keeping() -> Predictions:
        for image, prediction in found:
            kept.append(prediction)
            yield image, prediction

    with results.writing_to(Path(out).expanduser()) as folder:
        predictor.write(keeping(), paths, folder)
    return kept


def start(
    run: str, script: str | None, values: settings.Settings, best: bool, files: Iterable[Location]
) -> tuple[Predictor, Predictions, list[Path]]:
    """The run's predictor, its predictions, which are made as they are asked for, and their files."""
    named = [path for pattern in files for path in _matches(Path(pattern).expanduser())]
    recipe, trainer = open_run(run, recipe=script, overrides=values, best=best)
    given, pictures, predictor = settings.flat(values), recipe.config.pictures, recipe.predictor
    if "eval.threshold" in given and "pictures.threshold" not in given and hasattr(pictures, "threshold"):
        # What the user asks to keep, they want to see.
        pictures.threshold = float(given["eval.threshold"])
    inputs = (file for path in named for file in (predictor.find_inputs(path) if path.is_dir() else [path]))
    if not (paths := list(dict.fromkeys(inputs))):
        raise PolytrainError("There is nothing to predict. Give files, or folders of them, after the run.")
    return predictor, predictor.predict_files(trainer.predict, paths), paths


def _matches(path: Path) -> list[Path]:
    if found := [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True))):  # noqa: PTH207
        return found
    raise PolytrainError(f"{path} does not exist. Give files, or folders or glob patterns of them.")
