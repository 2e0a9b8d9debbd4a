"""The plan of the recipe `classification`."""

from typing import Any

import numpy as np

from polytrain.families.classification import linear_probe
from polytrain.families.common import image_planning, planning
from polytrain.families.common.planning import Plan, multiple

_PIXELS = 3.6e8
"""What the default effort has time to train on."""
_PRETRAINED_SIDE = 224
_MOST_COMPARED_CLASSES = 30
_FEW_IMAGES = 2000
_MOST_PROBED_CLASSES = 200
"""With more, the probe would see too few images of each."""


def _fill(plan: Plan, recipe: Any) -> None:
    config, samples = recipe.config, recipe.split("train")
    recipe._require_labels()
    sizes = image_planning.image_sizes(plan, samples)
    plan.describe_classes(recipe.label_counts.by_class(), "image")
    cost = image_planning.choose_backbone(plan, stages=4, lr_scale=0.1, layer_decay=0.8)

    own, most = float(np.median(np.sqrt(sizes.prod(1)))), plan.by_effort(160, _PRETRAINED_SIDE, 288)
    # With more images than there is time for, more of them teach more than more pixels do.
    affordable = most if config.effort == "thorough" else np.sqrt(_PIXELS / (4 * len(samples)))
    side = multiple(min(max(2 * own, 128), max(affordable, 128), most), 32)
    reason = (
        "It is near the size that the backbone was trained at."
        if side >= most
        else "Small images are enlarged, as the backbone shrinks them by 32."
        if side >= own
        else "Smaller images leave time to see more of them."
    )
    side = plan.choose("data.size", side, reason)
    plan.choose("data.stretch", True, "A crop from the centre could cut off what tells the class.")
    area = (0.35, 1.0) if config.effort == "thorough" else (0.6, 1.0)
    plan.choose("augment.area", area, "The longer the run, the smaller the crops that it gains from.")
    image_planning.choose_flip(plan, recipe.classes, *_thumbnails(recipe))
    if not config.data.multi_label:
        plan.choose("loss.label_smoothing", 0.1, "It keeps a network from growing too sure of few images.")

    batch_size = 8 if len(samples) < _FEW_IMAGES else 16
    plan.choose_batch(len(samples), batch_size, 2e-3, "It suits AdamW and a new head at this batch size.")
    seen = plan.choose_length(
        len(samples), _PIXELS / side**2, most_epochs=16 if image_planning.is_pretrained(plan) else 48
    )
    # A forward pass costs about a third of a step.
    probed = (
        min(len(samples), linear_probe.MOST_SAMPLES) / 3 if _choose_head(plan, recipe) == "linear_probe" else 0
    )
    image_planning.estimate(plan, (seen + probed) * side**2, cost)


def _choose_head(plan: Plan, recipe: Any) -> str:
    config = plan.config
    is_new = config.pretrained and not (config.weights or config.data.synthetic or plan.keeps_network)
    if not (is_new and recipe._can_probe and len(recipe.classes) <= _MOST_PROBED_CLASSES):
        return config.head_init
    return plan.choose("head_init", "linear_probe", "A random head would distort the pretrained features.")


def _thumbnails(recipe: Any) -> tuple[list[np.ndarray], list[int]]:
    if recipe.config.data.multi_label or "augment.flip" in recipe._chosen:
        return [], []
    samples, counts, thumbnails, labels = recipe.split("train"), recipe.label_counts, [], []
    present = np.unique(counts.labels)
    compared = present[planning.spread(len(present), _MOST_COMPARED_CLASSES)].tolist()
    for label in compared:
        own = counts.samples[counts.labels == label]
        for at in own[planning.spread(len(own), image_planning.MOST_MEASURED // len(compared))].tolist():
            thumbnails.append(image_planning.thumbnail(samples[at].image))
            labels.append(label)
    return thumbnails, labels


PLANNER = planning.Planner(
    _fill,
    keys=(
        *image_planning.KEYS,
        "data.size",
        "data.stretch",
        "augment.area",
        "loss.label_smoothing",
        "head_init",
    ),
    old_keys=image_planning.RESNET_KEYS,
)
