"""What an export of a recipe's network is told: its input, its classes and its settings."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from polytrain.data import Sample
from polytrain.data.io.images import read_bands, read_image
from polytrain.data.transforms.images import resize
from polytrain.errors import PolytrainError
from polytrain.families.common import settings
from polytrain.families.common.end_to_end import ImagePipeline
from polytrain.families.common.recipe import Recipe
from polytrain.trainer import Trainer

_NETWORK_KEYS = (
    *(
        "effort",
        "model.",
        "augment.crop",
        "augment.flips",
        "eval.window",
        "loss.box_weight",
        "loss.softmax_weight",
    ),
    *(f"data.{key}" for key in ("size", "stretch", "side", "frames", "interval", "spacing", "window")),
    *(f"data.{key}" for key in ("pixels", "dtype", "mean", "std")),
)
_TRIED_SIZES = (150, 211), (701, 530)


def network_settings(values: settings.Settings) -> settings.Settings:
    """Those of the dotted keys that describe the network and its input."""
    return {key: value for key, value in values.items() if key.startswith(_NETWORK_KEYS)}


def example_and_facts(
    recipe: Recipe, size: Sequence[int] | None = None
) -> tuple[np.ndarray, dict[str, object]]:
    """A batch that shows an exported network its input, and the facts that go with it."""
    facts = {
        "recipe": recipe.name,
        "classes": recipe.classes,
        "preprocessing": recipe.predictor.preprocessing(),
    }
    # Without its run, a file of weights says nothing else of its network.
    facts["settings"] = network_settings(settings.flat(recipe.config.model_dump(mode="json")))
    split = recipe.data.kept_split.summary()
    return recipe.predictor.example(size)[None], {**facts, **({"split": split} if split else {})}


def tried_pipeline(recipe: Recipe, trainer: Trainer) -> ImagePipeline:
    """With what the run finds in a picture at a few sizes, by which the export is checked."""
    pipeline, bands, root = recipe.predictor.pipeline(), recipe.data.bands, recipe.config.data.root
    picture = np.random.default_rng(0).integers(256, size=(6, 8, pipeline.bands)).astype(np.float32)
    if bands is not None:
        picture = (picture / 64 - 2) * np.array(bands.std) + np.array(bands.mean)
    if root is not None and Path(root).exists():
        with suppress(PolytrainError, IndexError, AttributeError), warnings.catch_warnings(action="ignore"):
            picture = (read_bands if bands else read_image)(recipe.data.split("val").image_file(0))
    for size in _TRIED_SIZES:
        image = resize(Sample(picture.astype(np.float32)), *size).image.astype(pipeline.dtype)
        found = recipe.predictor.predict_images(
            trainer.predict, [bands.standardised(image) if bands else image]
        )
        pipeline.trials.append((image, found[0]))
    return pipeline
