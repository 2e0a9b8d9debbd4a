"""What the plans of the image families share: the images' sizes, the backbone and flips."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from polytrain.data.samples import Sample
from polytrain.data.transforms.images import resize
from polytrain.families import backbones, convnext
from polytrain.families.common.planning import SHARED_KEYS, Plan, counted, names_a_side, spread

KEYS = (
    *SHARED_KEYS,
    "model.backbone",
    "model.stages",
    "model.trainable_stages",
    "optimizer.freeze",
    "optimizer.backbone_lr_scale",
    "optimizer.layer_decay",
    "augment.flip",
)
RESNET_KEYS = ("model.width", "model.output_stride", "model.frozen_batch_norm")
MOST_MEASURED = 300

# The time of a training step, beside that of the default backbone with its early layers frozen.
_COSTS = {
    "convnext_atto": 1.0,
    "convnext_tiny": 7.0,
    "resnet18": 2.0,
    "resnet34": 3.5,
    "resnet50": 5.0,
    "resnet101": 9.0,
    "resnext50_32x4d": 7.0,
}
_THUMBNAIL, _MOST_AGREEMENT, _FEWEST_COMPARED = 16, 0.75, 20


def image_sizes(plan: Plan, samples: Any) -> np.ndarray:
    """The heights and widths of some of the images."""
    read = samples.image_size if hasattr(samples, "image_size") else lambda at: samples[at].image.shape[:2]
    sizes = np.array([read(at) for at in spread(len(samples), MOST_MEASURED)])
    height, width = sizes[np.argsort(sizes.prod(1), kind="stable")[len(sizes) // 2]]
    how = "of" if (sizes == sizes[0]).all() else "typically of"
    plan.facts.append(f"{counted(len(samples), 'training image')}, {how} {width}x{height} pixels")
    return sizes


def is_pretrained(plan: Plan) -> bool:
    return bool(plan.config.pretrained or plan.config.weights)


def choose_backbone(plan: Plan, stages: int, lr_scale: float, layer_decay: float) -> float:
    """The two factors are for a pretrained ConvNeXt. Returns the backbone's relative cost."""
    config = plan.config
    if plan.keeps_network:
        plan.choose_synchronised_norm()
        return _COSTS.get(config.model.backbone, 2.0)
    if is_pretrained(plan):
        name = plan.by_effort("convnext_atto", "convnext_atto", "convnext_tiny")
        name = plan.choose("model.backbone", name, "It has the strongest pretrained features for this effort.")
    else:
        name = plan.choose("model.backbone", "resnet18", "From random weights, a ResNet learns soonest.")
    if name not in convnext.SHAPES:
        plan.choose_synchronised_norm()
    why = (
        "All are needed to tell the classes apart."
        if stages == 4
        else "The last one would cost more than it adds."
    )
    stages = plan.choose("model.stages", stages, why)
    if not is_pretrained(plan):
        plan.choose("model.trainable_stages", stages + 1, "There are no pretrained weights to keep.")
        plan.choose("optimizer.backbone_lr_scale", 1.0, "There are no pretrained weights to keep.")
        return 1.5 * _COSTS.get(name, 2.0)

    is_whole = config.effort == "thorough" or config.model.bands is not None
    if is_whole:
        why = (
            "The stem was not trained on these bands." if config.model.bands else "There is time to train all."
        )
        plan.choose("model.trainable_stages", stages + 1, why)
    else:
        why = "The stem and the first stage suit any image, and cost the most to train."
        plan.choose("model.trainable_stages", max(stages - 1, 1), why)
    if (
        name in convnext.SHAPES
        and not is_whole
        and config.model.trainable_stages
        and not config.optimizer.groups
    ):
        plan.choose(
            "optimizer.freeze", ["backbone.*.conv_dw.*"], "The depthwise kernels' gradients are slow on a CPU."
        )
    lr_scale *= 0.3 if name == "convnext_tiny" or name.startswith(backbones.TIMM) else 1
    plan.choose(
        "optimizer.backbone_lr_scale",
        round(lr_scale, 3),
        "Pretrained weights need smaller steps than new ones.",
    )
    if not name.startswith(backbones.TIMM):
        plan.choose("optimizer.layer_decay", layer_decay, "Earlier stages need less change than later ones.")
    return (1.5 if is_whole else 1) * _COSTS.get(name, 2.0)


def thumbnail(image: np.ndarray) -> np.ndarray:
    grey = resize(Sample(np.ascontiguousarray(image)), _THUMBNAIL, _THUMBNAIL).image.mean(-1, dtype=np.float64)
    return grey - grey.mean()


def choose_flip(
    plan: Plan, classes: Sequence[str], thumbnails: Sequence[np.ndarray] = (), labels: Sequence[int] = ()
) -> None:
    if names_a_side(classes):
        plan.choose("augment.flip", 0.0, "The classes tell left from right.")
    elif _face_one_way(np.array(thumbnails), np.array(labels)):
        plan.choose("augment.flip", 0.0, "The objects of a class face one way, as letters do.")
    else:
        plan.choose("augment.flip", 0.5, "Nothing shows that a mirror image would mean something else.")


def _face_one_way(thumbnails: np.ndarray, labels: np.ndarray) -> bool:
    """Whether most objects are more like the others of their class than their mirror images are. By chance, half are."""
    agreements: list[bool] = []
    for label in np.unique(labels):
        own = thumbnails[labels == label]
        lopsided = (own - own[..., ::-1]).reshape(len(own), -1)
        lopsided /= np.linalg.norm(lopsided, axis=1, keepdims=True) + 1e-9
        agreements += ((lopsided * (lopsided.sum(0) - lopsided)).sum(1) > 0).tolist() if len(own) > 2 else []
    return len(agreements) >= _FEWEST_COMPARED and sum(agreements) > _MOST_AGREEMENT * len(agreements)


def estimate(plan: Plan, pixels: float, cost: float) -> None:
    """`pixels` are all that training sees, and `cost` is their price beside a classifier's on the default backbone."""
    plan.seconds = 15 + pixels * cost / 1.8e6
