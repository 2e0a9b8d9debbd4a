"""What the plans of the image families share: the images' sizes, the backbone and flips."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from polytrain.data.samples import Sample
from polytrain.data.transforms.images import resize
from polytrain.families import backbones, convnext
from polytrain.families.common.config import ImageConfig
from polytrain.families.common.planning import SHARED_KEYS, Planner, counted, names_a_side, spread

BACKBONE_KEYS = (
    *SHARED_KEYS,
    *("model.backbone", "model.stages", "model.trainable_stages", "augment.flip"),
    *("optimizer.freeze", "optimizer.backbone_lr_scale", "optimizer.layer_decay"),
)
MOST_MEASURED = 300

# The time of a training step, beside that of the default backbone with its early layers frozen. Others count as 2.
_COSTS = {
    "convnext_atto": 1,
    "convnext_tiny": 7,
    "resnet34": 3.5,
    "resnet50": 5,
    "resnet101": 9,
    "resnext50_32x4d": 7,
}
_THUMBNAIL, _MOST_AGREEMENT, _FEWEST_COMPARED = 16, 0.75, 20
_SLOWER = "Pretrained weights need smaller steps than new ones."


class ImagePlanner(Planner):
    config: ImageConfig

    @property
    def is_pretrained(self) -> bool:
        return bool(self.config.pretrained or self.config.weights)

    def measure_images(self) -> np.ndarray:
        """The heights and widths of some of the images."""
        self.data.require_labels()
        samples = self.data.split("train")
        read = samples.image_size if hasattr(samples, "image_size") else lambda at: samples[at].image.shape[:2]
        sizes = np.array([read(at) for at in spread(len(samples), MOST_MEASURED)])
        height, width = sizes[np.argsort(sizes.prod(1), kind="stable")[len(sizes) // 2]]
        how = "of" if (sizes == sizes[0]).all() else "typically of"
        self.facts.append(f"{counted(len(samples), 'training image')}, {how} {width}x{height} pixels")
        return sizes

    def choose_backbone(self, stages: int, lr_scale: float, layer_decay: float) -> float:
        """The two factors are for a pretrained ConvNeXt. Returns the backbone's relative cost."""
        config, is_built_in = self.config, "network" not in self.data.overridden
        if self.is_pretrained:
            name = self.by_effort("convnext_atto", "convnext_atto", "convnext_tiny")
            name = self.choose("model.backbone", name, "It has the best pretrained features for the time.")
        else:
            name = self.choose("model.backbone", "resnet18", "From random weights, a ResNet learns soonest.")
        if name not in convnext.SHAPES or not is_built_in:
            self.choose_synchronised_norm()
        why = "All help to tell the classes apart." if stages == 4 else "The last costs more than it adds."
        stages, cost = self.choose("model.stages", stages, why), _COSTS.get(name, 2)
        if not self.is_pretrained:
            self.choose("model.trainable_stages", stages + 1, "There are no pretrained weights to keep.")
            self.choose("optimizer.backbone_lr_scale", 1.0, "There are no pretrained weights to keep.")
            return 1.5 * cost

        if is_whole := config.effort == "thorough" or config.model.bands is not None:
            why = "The stem was not trained on these bands." if config.model.bands else "There is time for all."
            self.choose("model.trainable_stages", stages + 1, why)
        else:
            why = "The stem and the first stage suit any image, and cost the most to train."
            trained = self.choose("model.trainable_stages", max(stages - 1, 1), why)
            # This pattern and layer decay name weights that a user's network may lack.
            if is_built_in and name in convnext.SHAPES and trained and not config.optimizer.groups:
                why = "The depthwise kernels' gradients are slow on a CPU."
                self.choose("optimizer.freeze", ["backbone.*.conv_dw.*"], why)
        lr_scale *= 0.3 if name == "convnext_tiny" or name.startswith(backbones.TIMM) else 1
        self.choose("optimizer.backbone_lr_scale", round(lr_scale, 3), _SLOWER)
        if is_built_in and not name.startswith(backbones.TIMM):
            self.choose("optimizer.layer_decay", layer_decay, "Earlier stages need less change.")
        return 1.5 * cost if is_whole else cost

    def choose_resnet(self, lr_scale: float, trainable_stages: int | None) -> float:
        """For RetinaNet and DeepLabV3, in place of `choose_backbone`."""
        if not self.is_pretrained:
            return self.choose_backbone(3, 1, 1)
        why = "This network's keys were chosen for three stages of a ResNet-18."
        for key, value in {"backbone": "resnet18", "stages": 3, "trainable_stages": trainable_stages}.items():
            self.choose(f"model.{key}", value, why)
        self.choose("optimizer.backbone_lr_scale", lr_scale, _SLOWER)
        self.choose_synchronised_norm()
        return _COSTS.get(self.config.model.backbone, 2)

    def choose_scale(self, largest: float) -> None:
        why = "A short run gains most from mild changes of size."
        self.choose("augment.scale", (round(1 / largest, 2), largest), why)

    def estimate(self, pixels: float, cost: float) -> None:
        """`pixels` are all that training sees, and `cost` is their price beside a classifier's on the default backbone."""
        self.seconds = 15 + pixels * cost / 1.8e6


def typical_side(sizes: np.ndarray) -> float:
    return float(np.median(np.sqrt(sizes.prod(1))))


def choose_flip(planner: Planner, objects: Iterable[tuple[np.ndarray, int]] = ()) -> None:
    """`objects` are pictures of single objects with their labels. They are read only where they decide."""
    if names_a_side(planner.data.classes):
        planner.choose("augment.flip", 0.0, "The classes tell left from right.")
    elif "augment.flip" not in planner.given and _face_one_way(objects):
        planner.choose("augment.flip", 0.0, "The objects of a class face one way, as letters do.")
    else:
        planner.choose("augment.flip", 0.5, "Nothing shows that a mirror image would mean something else.")


def _face_one_way(objects: Iterable[tuple[np.ndarray, int]]) -> bool:
    """Whether most objects are more like the others of their class than their mirror images are. By chance, half are."""
    asymmetries = defaultdict(list)
    for image, label in objects:
        small = resize(Sample(np.ascontiguousarray(image)), _THUMBNAIL, _THUMBNAIL).image
        grey = small.mean(-1, dtype=np.float64)
        difference = (grey - grey[:, ::-1]).ravel()
        asymmetries[label].append(difference / (np.linalg.norm(difference) + 1e-9))
    classes = (np.array(rows) for rows in asymmetries.values() if len(rows) > 2)
    agreements = [agrees for rows in classes for agrees in (rows * (rows.sum(0) - rows)).sum(1) > 0]
    return len(agreements) >= _FEWEST_COMPARED and sum(agreements) > _MOST_AGREEMENT * len(agreements)
