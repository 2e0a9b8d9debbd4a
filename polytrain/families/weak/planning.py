"""The plan of the recipe `weak-segmentation`."""

import numpy as np

from polytrain.families.common.image_planning import ImagePlanner, choose_flip, typical_side
from polytrain.families.common.planning import SHARED_KEYS, multiple

_PIXELS = 2e8
"""What the default effort has time to train on."""
_STEPS = 360
"""Masks that teach themselves need about so many, and then stop improving."""
_SMALLEST_SIDE = 128
"""Below this, the class maps are too coarse: 96 pixels scored 0.07 less, with over twice the steps."""


class WeakPlanner(ImagePlanner):
    keys = (*SHARED_KEYS, "data.size", "augment.flip", "masks.start")

    def fill(self) -> None:
        typical = typical_side(self.measure_images())
        self.describe_classes("image")
        tags = float(self.data.label_counts.by_sample().mean())
        self.facts.append(f"{tags:.1f} classes an image")

        wanted = self.by_effort(_SMALLEST_SIDE, _SMALLEST_SIDE, 256) * min(np.sqrt(max(tags, 1)), 2)
        side = multiple(min(wanted, max(2 * typical, _SMALLEST_SIDE)), 32)
        side = self.choose("data.size", side, "The more classes an image holds, the smaller its objects are.")
        self.choose_synchronised_norm()
        choose_flip(self)
        self.choose_batch(8, 2e-3, "It suits AdamW and a new decoder.")
        most = max(
            round(_STEPS * max((len(self.data.classes) - 1) / 2, 1) * 8 / len(self.data.split("train"))), 6
        )
        steps = self.choose_length(_PIXELS / side**2, most, evaluations=2)
        self.choose("masks.start", steps // 6, "For a sixth of the run, the network only learns to classify.")
        self.estimate(self.samples_seen(steps) * side**2, 4.0)
