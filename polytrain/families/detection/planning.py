"""The plan of the recipe `detection`."""

from typing import Any

import numpy as np

from polytrain.data.formats.annotations import from_corners
from polytrain.errors import warn
from polytrain.families.common import image_planning, planning
from polytrain.families.common.planning import Plan, multiple
from polytrain.families.detection.data import boxes_of

_PIXELS = 4.8e8
"""What the default effort has time to train on."""
_HEAD_COST, _BACKBONE_LR = 0.3, 1.35e-4
_SMALL_OBJECT, _LARGE_OBJECT = 24, 128
"""In the network's input: the side that small objects should reach, and that past which an object gains little."""
_COARSE_OBJECT = 56
"""From this side on, an object needs no level finer than the stride 16."""
_FEW_CLASSES = 4
_BOXES_IN_A_THUMBNAIL_IMAGE = 2


def _fill(plan: Plan, recipe: Any) -> None:
    config, samples = recipe.config, recipe.split("train")
    recipe._require_labels()
    sizes = image_planning.image_sizes(plan, samples)
    small, middle, large, boxes_an_image = _measure_objects(plan, recipe)
    size = _choose_size(plan, sizes, small, middle, len(recipe.classes))
    longer = float(np.median((size / sizes).min(1) * sizes.max(1)))
    small, middle, large = small * longer, middle * longer, large * longer
    if small < _SMALL_OBJECT / 3 and longer < np.median(sizes.max(1)):
        warn(
            f"Small objects shrink to {small:.0f} pixels in the network's input, where few can be found. Raise "
            "data.size, or cut the images into tiles and predict with predict.tile."
        )

    if not plan.keeps_network:
        plan.choose(
            "model.detector", "anchor-free", "It has no anchors to fit, and learns sooner than RetinaNet."
        )
    # Large objects are found on the late stages alone, whose few cells afford a wide head. That needs a lower rate.
    lr, layer_decay = (1.5e-3, 0.8) if small < _COARSE_OBJECT else (6e-4, 0.6)
    cost = image_planning.choose_backbone(plan, 4, _BACKBONE_LR / lr, layer_decay)
    window = size
    if config.model.detector == "anchor-free":
        _choose_head(plan, small, large, len(recipe.classes))
        window = _choose_windows(plan, size, middle, large, boxes_an_image)
    else:
        anchors = [max(4, round(0.8 * small * max(large / small, 2) ** (level / 2.5))) for level in range(3)]
        if config.model.stages <= 4:
            plan.choose("model.anchor_sizes", anchors, "They span the objects' sizes in the network's input.")
    image_planning.choose_flip(plan, recipe.classes, *_thumbnails(recipe))

    plan.choose_batch(len(samples), 4, lr, "It suits AdamW and a new head at this batch size.")
    pixels = float(np.prod(window))
    seen = plan.choose_length(len(samples), _PIXELS / pixels, most_epochs=120)
    decay = round(1 - min(max(20 * config.batch_size / max(seen, 1), 2e-4), 0.1), 4)
    plan.choose("eval.average_decay", decay, "The weights are averaged over about a twentieth of the run.")
    plan.choose("eval.threshold", 0.01, "After a short run, many true boxes still have low scores.")
    image_planning.estimate(plan, seen * pixels, cost + _HEAD_COST)


def _measure_objects(plan: Plan, recipe: Any) -> tuple[float, float, float, float]:
    """The sides of small, typical and large objects, as shares of their images' longer sides, and their number."""
    samples, counts = recipe.split("train"), recipe.label_counts.by_sample()
    labelled, sides, labels = np.flatnonzero(counts), [], []
    for at in labelled[planning.spread(len(labelled), 1000)].tolist():
        boxes, own, size = boxes_of(samples, at)
        sides.append(np.sqrt(from_corners(boxes)[:, 2:].prod(1)) / max(size))
        labels.append(own)
    shares = planning.quantiles(np.concatenate(sides), np.concatenate(labels), [0.2, 0.5, 0.9])
    small, middle, large = (max(own, 1e-4) for own in shares)
    plan.describe_classes(recipe.label_counts.by_class(), "object")
    plan.facts.append(f"{counts.mean():.1f} objects an image, and at most {counts.max()}")
    plan.facts.append(f"objects of mostly {small:.1%} to {large:.1%} of an image's longer side")
    return small, middle, large, float(counts.mean())


def _choose_size(plan: Plan, sizes: np.ndarray, small: float, middle: float, classes: int) -> np.ndarray:
    detail = plan.by_effort(0.75, 1, 1.5)
    # Few classes are soon told apart, and what is then left to gain is the fit of the boxes, which needs pixels.
    side = _SMALL_OBJECT * (4 / 3 if classes <= _FEW_CLASSES else 1)
    wanted = detail * max(side / small, min(_LARGE_OBJECT / middle, 256), 192)
    # Enlarging adds no detail, but gives the network more cells for each object.
    own, most = float(np.median(sizes.max(1))), plan.by_effort(768, 1024, 1536)
    longer = min(wanted, max(own * 1.25, min(own * 3, 320), 96), most)
    # The frame fits nearly all shapes, so it is square where upright and wide images are mixed.
    shape = np.quantile(sizes / sizes.max(1, keepdims=True), 0.9, axis=0)
    size = tuple(max(multiple(longer * share, 32), 64) for share in shape.tolist())
    reason = f"Small objects are then {small * max(size):.0f} pixels across, and typical ones {middle * max(size):.0f}."
    return np.array(plan.choose("data.size", size, reason))


def _choose_head(plan: Plan, small: float, large: float, classes: int) -> None:
    last = 2 << plan.config.model.stages
    finest = min(4 if small < 10 else 8 if small < _COARSE_OBJECT else 16, last)
    coarsest = max(finest, 16 if large < 48 else 32 if large < 384 else 64)
    strides = [stride for stride in (4, 8, 16, 32, 64) if finest <= stride <= coarsest]
    finest = plan.choose("model.strides", strides, f"They suit objects of {small:.0f} to {large:.0f} pixels.")[
        0
    ]
    width = {4: 48, 8: 64}.get(finest, 192) * plan.by_effort(1, 1, 2 if finest > 8 else 3)
    plan.choose(
        "model.pyramid_width", width, "The fewer cells the finest level has, the more channels it can afford."
    )
    depth = 3 if plan.config.effort == "thorough" else int(finest <= 8)
    plan.choose(
        "model.head_depth", depth, "Deep features need little more, and each new layer takes time to learn."
    )
    weight = round(min(max(18 / classes, 3.0), 6.0), 1)
    plan.choose(
        "loss.box_weight", weight, "The fewer classes there are, the more of the task it is to fit the boxes."
    )
    weight = round(min((classes - 1) / 6, 4.0), 1)
    plan.choose(
        "loss.softmax_weight",
        weight,
        "The more classes there are, the more of the task it is to tell them apart.",
    )


def _choose_windows(
    plan: Plan, size: np.ndarray, middle: float, large: float, boxes_an_image: float
) -> np.ndarray:
    """Returns the height and width of what is trained on."""
    side = multiple(max(plan.by_effort(192, 224, 512), 1.5 * large), 32)
    if side**2 < size.prod():
        side = plan.choose(
            "augment.crop", side, "A window of this side holds the large objects, and costs less."
        )
    else:
        side = plan.choose("augment.crop", None, "The objects are too large for a part of an image.")
    window = size if side is None else np.array([side, side])
    if 3 * middle < window.min():
        plan.choose("augment.mosaic", 0.5, "The objects are small enough to show parts of four images at once.")
    else:
        plan.choose("augment.mosaic", 0.0, "A mosaic would cut most objects apart.")
    is_sparse = boxes_an_image * window.prod() / size.prod() < 1
    plan.choose(
        "augment.foreground",
        0.9 if is_sparse else 0.7,
        "Most windows are placed on an object, of any class alike.",
    )
    spread = plan.by_effort(1.15, 1.33 if plan.config.augment.mosaic else 1.15, 1.8)
    plan.choose(
        "augment.scale", (round(1 / spread, 2), spread), "A short run gains most from mild changes of size."
    )

    return window


def _thumbnails(recipe: Any) -> tuple[list[np.ndarray], list[int]]:
    samples, thumbnails, labels = recipe.split("train"), [], []
    if "augment.flip" not in recipe._chosen:
        for at in planning.spread(len(samples), image_planning.MOST_MEASURED):
            sample = samples[at]
            for number in planning.spread(len(sample.boxes), _BOXES_IN_A_THUMBNAIL_IMAGE):
                left, top, right, bottom = np.maximum(sample.boxes[number], 0).astype(int)
                if (part := sample.image[top:bottom, left:right]).size:
                    thumbnails.append(image_planning.thumbnail(part))
                    labels.append(int(sample.box_labels[number]))
    return thumbnails, labels


PLANNER = planning.Planner(
    _fill,
    keys=(
        *image_planning.KEYS,
        *("data.size", "loss.box_weight", "loss.softmax_weight", "eval.average_decay", "eval.threshold"),
        *(f"model.{key}" for key in ("detector", "strides", "pyramid_width", "head_depth", "anchor_sizes")),
        *(f"augment.{key}" for key in ("crop", "mosaic", "foreground", "scale")),
    ),
    old_keys=(
        *image_planning.RESNET_KEYS,
        *(f"model.{key}" for key in ("anchor_sizes", "anchor_ratios", "head_groups")),
        *(f"loss.{key}" for key in ("alpha", "gamma", "background_iou", "foreground_iou")),
    ),
)
