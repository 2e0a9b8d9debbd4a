"""`polytrain find-lr`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from polytrain.cli.messages import say
from polytrain.data.io import files
from polytrain.errors import PolytrainError
from polytrain.families.assembly import Training
from polytrain.families.common import outputs
from polytrain.families.common.settings import Settings
from polytrain.families.loading import load_recipe, read_settings
from polytrain.storage.paths import AnyPath


def find_lr(
    name: str, config: str | None, values: Settings, out: str | None, options: Mapping[str, Any]
) -> None:
    from_file = {} if config is None else read_settings(AnyPath.of(config))
    recipe = load_recipe(name, from_file, values)
    picture = Path(out or f"{recipe.name}-lr.png").expanduser()
    if picture.suffix.lower() != ".png":
        raise PolytrainError(f"--out is the curve's picture, and {picture} is no PNG file. End it in .png.")
    if picture.exists() and not files.is_sheet(picture):
        raise PolytrainError(
            f"The curve would replace {picture}, which polytrain did not draw. Choose another --out."
        )
    training = Training(recipe)
    trainer = training.trainer()
    curve = trainer.find_lr(
        training.data, batch_size=recipe.config.batch_size, drop_last=training.drop_last, **options
    )
    if trainer.strategy.rank == 0:
        outputs.save_sheet(picture, curve.draw())
        advice = "No rate is suggested" if curve.suggestion is None else f"Suggested: lr={curve.suggestion:g}"
        say(f"{advice} (the recipe has lr={recipe.config.lr:g}). The curve is in {picture}")
