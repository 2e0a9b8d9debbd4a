"""The plan of the recipe `segmentation`."""

from typing import Any

import numpy as np

from polytrain.errors import PolytrainError
from polytrain.families.common import image_planning, planning
from polytrain.families.common.planning import Plan, multiple

_PIXELS = 3.2e8
"""What the default effort has time to train on."""
_DECODER_COST = 0.4
_THIN_PART = 10
"""The width in the network's input that thin parts should reach, which is over two cells of its finest level."""
_MOST_MEASURED = 60


def _fill(plan: Plan, recipe: Any) -> None:
    config, samples = recipe.config, recipe.split("train")
    recipe._require_labels()
    sizes = image_planning.image_sizes(plan, samples)
    plan.describe_classes(recipe.label_counts.by_class(), "pixel")
    if np.count_nonzero(recipe.label_counts.by_class()) == 1:
        raise PolytrainError(
            "All training masks hold one and the same class, so there is nothing to tell apart. Check the masks, and "
            "whether data.ignore_index or data.remap takes a class away."
        )
    thin = min(_thin_parts(recipe), float(sizes.min(1).max()))
    plan.facts.append(f"regions whose thinner classes are about {thin:.0f} pixels wide")

    if not plan.keeps_network:
        plan.choose("model.decoder", "pyramid", "It uses every stage of the backbone, and so keeps thin parts.")
    plan.choose_synchronised_norm()
    cost = image_planning.choose_backbone(plan, stages=plan.by_effort(3, 3, 4), lr_scale=0.07, layer_decay=0.8)
    own, detail = float(np.median(np.sqrt(sizes.prod(1)))), plan.by_effort(0.75, 1, 1.5)
    wanted = detail * max(_THIN_PART / thin, 224 / own)
    scale = float(f"{min(wanted, max(2, min(256 / own, 4)), detail * 768 / own):.2g}")
    scale = 1.0 if 0.85 < scale < 1.15 else scale
    reason = f"The network then sees images of about {own * scale:.0f} pixels a side, and thin parts of {thin * scale:.0f}."
    scale = plan.choose("model.input_scale", scale, reason)

    is_pyramid = config.model.decoder == "pyramid"
    side = max(multiple(min(plan.by_effort(160, 192, 448), float(np.median(sizes.min(1))) * scale), 32), 64)
    crop = plan.choose(
        "augment.crop", side if is_pyramid else round(side / scale), "Small crops give more updates."
    )
    side = crop if is_pyramid else crop * scale
    spread = plan.by_effort(1.2, 1.25, 1.8)
    plan.choose(
        "augment.scale", (round(1 / spread, 2), spread), "A short run gains most from mild changes of size."
    )
    if is_pyramid:
        plan.choose("model.head_width", plan.by_effort(32, 32, 128), "A wider decoder pays only in a long run.")
    image_planning.choose_flip(plan, recipe.classes)

    plan.choose_batch(len(samples), 4, 3e-3, "It suits AdamW and a new decoder at this batch size.")
    # A large image holds many crops, so it takes more epochs to overfit.
    crops = min(max((own * scale / side) ** 2 / 4, 1), 10)
    seen = plan.choose_length(len(samples), _PIXELS / side**2, most_epochs=round(100 * crops))
    image_planning.estimate(plan, seen * side**2, cost + _DECODER_COST)


def _thin_parts(recipe: Any) -> float:
    """The lower quartile of the classes' widths. A stripe's width is twice its area over its outline."""
    samples, count = recipe.split("train"), len(recipe.classes)
    areas, outlines = np.zeros(count + 1), np.zeros(count + 1)
    for at in planning.spread(len(samples), _MOST_MEASURED):
        mask = samples[at].mask.astype(np.int64)
        mask = np.where((mask == recipe.ignore_index) | (mask < 0), count, np.minimum(mask, count))
        areas += np.bincount(mask.ravel(), minlength=count + 1)
        for before, after in ((mask[:-1], mask[1:]), (mask[:, :-1], mask[:, 1:])):
            differs = before != after
            outlines += np.bincount(np.concatenate([before[differs], after[differs]]), minlength=count + 1)
    widths = (2 * areas / np.maximum(outlines, 1))[:count][areas[:count] > 0]
    return float(np.quantile(widths, 0.25, method="lower")) if len(widths) else np.inf


PLANNER = planning.Planner(
    _fill,
    keys=(
        *image_planning.KEYS,
        "model.decoder",
        "model.input_scale",
        "model.head_width",
        "augment.crop",
        "augment.scale",
    ),
    old_keys=(
        *image_planning.RESNET_KEYS,
        "model.aspp_width",
        "model.rates",
        "model.pool_norm",
        "model.skip_width",
    ),
)
