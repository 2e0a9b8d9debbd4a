"""The plan of the recipe `weak-segmentation`."""

from typing import Any

import numpy as np

from polytrain.families.common import image_planning, planning
from polytrain.families.common.planning import Plan

_PIXELS = 2e8
"""What the default effort has time to train on."""
_STEPS = 360
"""Masks that teach themselves need about so many, and then stop improving."""
_SMALLEST_SIDE = 128
"""Below this, the class maps are too coarse for the masks to learn well."""


def _fill(plan: Plan, recipe: Any) -> None:
    config, samples = recipe.config, recipe.split("train")
    recipe._require_labels()
    own = float(np.median(np.sqrt(image_planning.image_sizes(plan, samples).prod(1))))
    plan.describe_classes(recipe.label_counts.by_class(), "image")
    tags = float(recipe.label_counts.by_sample().mean())
    plan.facts.append(f"{tags:.1f} classes an image")

    wanted = plan.by_effort(_SMALLEST_SIDE, _SMALLEST_SIDE, 256) * min(np.sqrt(max(tags, 1)), 2)
    side = planning.multiple(min(wanted, max(2 * own, _SMALLEST_SIDE)), 32)
    side = plan.choose("data.size", side, "The more classes an image holds, the smaller its objects are.")
    plan.choose_synchronised_norm()
    image_planning.choose_flip(plan, recipe.classes)
    plan.choose_batch(len(samples), 8, 2e-3, "It suits AdamW and a new decoder at this batch size.")
    classes = len(recipe.classes) - 1
    most = max(round(_STEPS * max(classes / 2, 1) * 8 / len(samples)), 6)
    seen = plan.choose_length(len(samples), _PIXELS / side**2, most, evaluations=2)
    start = config.epochs * max(len(samples) // config.data.epoch_parts // config.batch_size, 1) // 6
    plan.choose("masks.start", start, "For a sixth of the run, the network only learns to classify.")
    image_planning.estimate(plan, seen * side**2, 4.0)


PLANNER = planning.Planner(_fill, keys=(*planning.SHARED_KEYS, "data.size", "augment.flip", "masks.start"))
