"""The plan of the recipe `segmentation`."""

import numpy as np

from polytrain.errors import PolytrainError
from polytrain.families.common.image_planning import BACKBONE_KEYS, ImagePlanner, choose_flip, typical_side
from polytrain.families.common.planning import multiple, spread
from polytrain.families.segmentation.config import SegmentationConfig

_PIXELS = 3.2e8
"""What the default effort has time to train on."""
_DECODER_COST = 0.4
_THIN_PART = 10
"""The width in the network's input that thin parts should reach, which is over two cells of its finest level."""
_MOST_MEASURED = 60


class SegmentationPlanner(ImagePlanner):
    config: SegmentationConfig
    keys = (
        *BACKBONE_KEYS,
        "model.decoder",
        "model.input_scale",
        "model.head_width",
        "augment.crop",
        "augment.scale",
    )

    def fill(self) -> None:
        sizes = self.measure_images()
        self.describe_classes("pixel")
        if np.count_nonzero(self.data.label_counts.by_class()) == 1:
            raise PolytrainError(
                "All training masks hold one and the same class, so there is nothing to tell apart. Check the masks, "
                "and whether data.ignore_index or data.remap takes a class away."
            )
        thin, typical = min(self._thin_parts(), float(sizes.min(1).max())), typical_side(sizes)
        self.facts.append(f"regions whose thinner classes are about {thin:.0f} pixels wide")

        why = "It uses every stage of the backbone, and so keeps thin parts."
        is_pyramid = self.choose("model.decoder", "pyramid", why) == "pyramid"
        self.choose_synchronised_norm()
        # In the same time, three stages on larger images scored 0.02 more on CamVid than four.
        stages = self.by_effort(3, 3, 4)
        cost = self.choose_backbone(stages, 0.07, 0.8) if is_pyramid else self.choose_resnet(0.6, None)

        detail = self.by_effort(0.75, 1, 1.5)
        wanted = detail * max(_THIN_PART / thin, 224 / typical)
        scale = float(f"{min(wanted, max(2, min(256 / typical, 4)), detail * 768 / typical):.2g}")
        scale = 1.0 if 0.85 < scale < 1.15 else scale
        why = f"The network sees images of about {typical * scale:.0f} pixels, and thin parts of {thin * scale:.0f}."
        scale = self.choose("model.input_scale", scale, why)

        side = max(multiple(min(self.by_effort(160, 192, 448), float(np.median(sizes.min(1))) * scale), 32), 64)
        enlarged = 1 if is_pyramid else scale
        seen_side = enlarged * self.choose("augment.crop", round(side / enlarged), "Small crops are quick.")
        self.choose_scale(self.by_effort(1.2, 1.25, 1.8))
        if is_pyramid:
            self.choose("model.head_width", self.by_effort(32, 32, 128), "A wider one pays only in a long run.")
        choose_flip(self)

        self.choose_batch(4, 3e-3, "It suits AdamW and a new decoder.")
        # A large image holds many crops, so it takes more epochs to overfit.
        crops = min(max((typical * scale / seen_side) ** 2 / 4, 1), 10)
        steps = self.choose_length(_PIXELS / seen_side**2, round(100 * crops))
        self.estimate(self.samples_seen(steps) * seen_side**2, cost + _DECODER_COST)

    def _thin_parts(self) -> float:
        """The lower quartile of the classes' widths. A stripe's width is twice its area over its outline."""
        samples, count = self.data.split("train"), len(self.data.classes)
        areas, outlines = np.zeros(count + 1), np.zeros(count + 1)
        for at in spread(len(samples), _MOST_MEASURED):
            mask = np.asarray(samples[at].mask, np.int64)
            mask = np.where((mask == self.data.ignore_index) | (mask < 0), count, np.minimum(mask, count))
            areas += np.bincount(mask.ravel(), minlength=count + 1)
            for before, after in ((mask[:-1], mask[1:]), (mask[:, :-1], mask[:, 1:])):
                differs = before != after
                outlines += np.bincount(np.concatenate([before[differs], after[differs]]), minlength=count + 1)
        widths = (2 * areas / np.maximum(outlines, 1))[:count][areas[:count] > 0]
        return float(np.quantile(widths, 0.25, method="lower")) if len(widths) else np.inf
