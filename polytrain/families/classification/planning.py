"""The plan of the recipe `classification`."""

from collections.abc import Iterator

import numpy as np

from polytrain.errors import PolytrainError
from polytrain.families.classification import linear_probe
from polytrain.families.classification.config import ClassificationConfig
from polytrain.families.common.image_planning import (
    BACKBONE_KEYS,
    MOST_MEASURED,
    ImagePlanner,
    choose_flip,
    typical_side,
)
from polytrain.families.common.planning import multiple, spread

_PIXELS = 3.6e8
"""What the default effort has time to train on."""
_PRETRAINED_SIDE = 224
_MOST_COMPARED_CLASSES = 30
_FEW_IMAGES = 2000
_MOST_PROBED_CLASSES = 200
"""With more, the probe would see too few images of each."""


class ClassificationPlanner(ImagePlanner):
    config: ClassificationConfig
    keys = (*BACKBONE_KEYS, "data.size", "data.stretch", "augment.area", "loss.label_smoothing", "head_init")

    def fill(self) -> None:
        config, count = self.config, len(self.data.split("train"))
        typical = typical_side(self.measure_images())
        self.describe_classes("image")
        cost = self.choose_backbone(stages=4, lr_scale=0.1, layer_decay=0.8)

        most = self.by_effort(160, _PRETRAINED_SIDE, 288)
        # With more images than there is time for, more of them teach more than more pixels do.
        affordable = most if config.effort == "thorough" else np.sqrt(_PIXELS / (4 * count))
        side = multiple(min(max(2 * typical, 128), max(affordable, 128), most), 32)
        if side >= most:
            why = "It is near the size that the backbone was trained at."
        elif side >= typical:
            why = "Small images are enlarged, as the backbone shrinks them by 32."
        else:
            why = "Smaller images leave time to see more of them."
        side = self.choose("data.size", side, why)
        self.choose("data.stretch", True, "A crop from the centre could cut off what tells the class.")
        area = self.by_effort(0.6, 0.6, 0.35), 1.0
        self.choose("augment.area", area, "The longer the run, the smaller the crops that it gains from.")
        choose_flip(self, () if config.data.multi_label else self._objects())
        if not config.data.multi_label:
            self.choose("loss.label_smoothing", 0.1, "It keeps a network from growing too sure of few images.")

        self.choose_batch(8 if count < _FEW_IMAGES else 16, 2e-3, "It suits AdamW and a new head.")
        seen = self.samples_seen(self.choose_length(_PIXELS / side**2, 16 if self.is_pretrained else 48))
        is_new = config.pretrained and not (config.weights or config.data.synthetic)
        if is_new and self._can_probe and len(self.data.classes) <= _MOST_PROBED_CLASSES:
            self.choose("head_init", "linear_probe", "A random head would distort the pretrained features.")
        # A forward pass costs about a third of a step.
        probed = min(count, linear_probe.MOST_SAMPLES) / 3 if config.head_init == "linear_probe" else 0
        self.estimate((seen + probed) * side**2, cost)

    def check(self) -> None:
        super().check()
        if self.config.head_init == "linear_probe" and not self._can_probe:
            raise PolytrainError(
                "head_init=linear_probe needs the built-in classifier and one class in each image. Leave the key out."
            )

    @property
    def _can_probe(self) -> bool:
        return "network" not in self.data.overridden and not self.config.data.multi_label

    def _objects(self) -> Iterator[tuple[np.ndarray, int]]:
        samples, counts = self.data.split("train"), self.data.label_counts
        present = np.unique(counts.labels)
        compared = present[spread(len(present), _MOST_COMPARED_CLASSES)].tolist()
        for label in compared:
            members = counts.samples[counts.labels == label]
            for at in members[spread(len(members), MOST_MEASURED // len(compared))].tolist():
                yield samples[at].image, label
