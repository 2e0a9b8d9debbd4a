"""Runs a trained recipe on a user's files."""

import glob
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from polytrain.errors import PolytrainError
from polytrain.families.common import results, settings
from polytrain.families.common.predicting import Found, Prediction
from polytrain.families.common.recipe import Recipe
from polytrain.families.loading import open_run
from polytrain.storage.paths import Location
from polytrain.trainer import Trainer


def predict(
    run: Location,
    files: Location | Iterable[Location],
    *,
    out: Location | None = None,
    keys: Mapping[str, Any] | None = None,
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
    chosen, trainer, paths = opened(os.fspath(run), script, settings.nested(keys or {}), best, given)
    if out is None:
        return [own for _, own in chosen.predictions(trainer, paths)]
    kept: list[Prediction] = []

    def keeping() -> Found:
        for image, own in chosen.predictions(trainer, paths):
            kept.append(own)
            yield image, own

    with writing_to(Path(out).expanduser()) as folder:
        chosen.write_predictions(keeping(), paths, folder)
    return kept


def opened(
    run: str, script: str | None, values: settings.Settings, best: bool, files: Iterable[Location]
) -> tuple[Recipe, Trainer, list[Path]]:
    named = [path for own in files for path in _matches(Path(own).expanduser())]
    recipe, trainer = open_run(run, recipe=script, overrides=values, best=best)
    is_asked = "threshold" in (values.get("eval") or {}) and "threshold" not in (values.get("pictures") or {})
    if is_asked and hasattr(recipe.config.pictures, "threshold"):
        # What the user asks to keep, they want to see.
        recipe.config.pictures.threshold = recipe.config.eval.threshold
    paths = [own for path in named for own in (recipe.find_inputs(path) if path.is_dir() else [path])]
    if not paths:
        raise PolytrainError("There is nothing to predict. Give files, or folders of them, after the run.")
    return recipe, trainer, list(dict.fromkeys(paths))


def _matches(path: Path) -> list[Path]:
    if found := [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True))):  # noqa: PTH207
        return found
    raise PolytrainError(f"{path} does not exist. Give files, or folders or glob patterns of them.")


@contextmanager
def writing_to(out: Path) -> Iterator[Path]:
    try:
        out.mkdir(parents=True, exist_ok=True)
        with results.listing_results(out):
            yield out
    except OSError as error:
        raise PolytrainError(f"Cannot write to {out}: {error.strerror}. Choose another folder.") from None
