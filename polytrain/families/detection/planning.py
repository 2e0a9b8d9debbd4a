"""The plan of the recipe `detection`, and the checks of any detector's data."""

import math
from collections.abc import Iterator

import numpy as np

from polytrain.data.formats.annotations import from_corners
from polytrain.errors import PolytrainError, warn
from polytrain.families.common.image_planning import BACKBONE_KEYS, MOST_MEASURED, ImagePlanner, choose_flip
from polytrain.families.common.planning import multiple, spread
from polytrain.families.detection.config import DetectionConfig
from polytrain.families.detection.data import annotation_of, boxes_of
from polytrain.families.detection.selection import overlaps

_PIXELS = 4.8e8
"""What the default effort has time to train on."""
_HEAD_COST = 0.3
_BACKBONE_LR = 1.35e-4
"""On Aquarium, a rate of 4.5e-4 scored 0.1 less mAP50 than one of 2e-4."""
_SMALL_OBJECT, _LARGE_OBJECT = 24, 128
"""In the network's input: the side that small objects should reach, and that past which an object gains little."""
_COARSE_OBJECT = 56
"""From this side on, an object needs no level finer than the stride 16."""
_FEW_CLASSES = 4
_BOXES_IN_A_THUMBNAIL_IMAGE = 2
_SAMPLED_IMAGES, _MOST_POOR_FITS = 500, 0.2


class DetectionPlanner(ImagePlanner):
    config: DetectionConfig
    keys = (
        *BACKBONE_KEYS,
        *("data.size", "loss.box_weight", "loss.softmax_weight", "eval.average_decay", "eval.threshold"),
        *("model.detector", "model.strides", "model.pyramid_width", "model.head_depth", "model.anchor_sizes"),
        *("augment.crop", "augment.mosaic", "augment.foreground", "augment.scale"),
    )

    def fill(self) -> None:
        config, sizes = self.config, self.measure_images()
        shares = self._measure_objects()
        window = size = self._choose_size(sizes, *shares[:2])
        longer = float(np.median((size / sizes).min(1) * sizes.max(1)))
        small, middle, large = (share * longer for share in shares)
        if small < _SMALL_OBJECT / 3 and longer < np.median(sizes.max(1)):
            warn(
                f"Small objects shrink to {small:.0f} pixels in the network's input, where few can be found. Raise "
                "data.size, or cut the images into tiles and predict with predict.tile."
            )

        self.choose("model.detector", "anchor-free", "It needs no anchors, and learns sooner than RetinaNet.")
        # Large objects are found on the late stages alone, whose few cells afford a wide head. That needs a lower rate,
        # and with it gained 0.23 mAP50 on letters.
        lr, layer_decay = (1.5e-3, 0.8) if small < _COARSE_OBJECT else (6e-4, 0.6)
        if config.is_anchor_free:
            cost = self.choose_backbone(4, _BACKBONE_LR / lr, layer_decay)
            self._choose_head(small, large)
            window = self._choose_windows(size, middle, large)
        else:
            cost = self.choose_resnet(0.5, 2)
            sides = [max(4, round(0.8 * small * max(large / small, 2) ** (level / 2.5))) for level in range(3)]
            self.choose("model.anchor_sizes", sides, "They span the objects' sizes in the network's input.")
        choose_flip(self, self._objects())

        self.choose_batch(4, lr, "It suits AdamW and a new head.")
        pixels = float(np.prod(window))
        seen = self.samples_seen(self.choose_length(_PIXELS / pixels, most_epochs=120))
        decay = round(1 - min(max(20 * config.batch_size / max(seen, 1), 2e-4), 0.1), 4)
        self.choose("eval.average_decay", decay, "The weights are averaged over about a twentieth of the run.")
        self.choose("eval.threshold", 0.01, "After a short run, many true boxes still have low scores.")
        self.estimate(seen * pixels, cost + _HEAD_COST)

    def _measure_objects(self) -> list[float]:
        """The sides of small, typical and large objects, as shares of their images' longer sides."""
        samples, counts = self.data.split("train"), self.data.label_counts.by_sample()
        labelled = np.flatnonzero(counts)
        images = [boxes_of(samples, at) for at in labelled[spread(len(labelled), 1000)].tolist()]
        sides = [np.sqrt(from_corners(boxes)[:, 2:].prod(1)) / max(size) for boxes, _, size in images]
        labels = np.concatenate([labels for _, labels, _ in images])
        # Each class weighs the same, as in the scores.
        weights = 1 / np.bincount(labels)[labels]
        found = np.quantile(np.concatenate(sides), [0.2, 0.5, 0.9], weights=weights, method="inverted_cdf")
        shares = [max(share, 1e-4) for share in found.tolist()]
        self.describe_classes("object")
        self.facts.append(f"{counts.mean():.1f} objects an image, and at most {counts.max()}")
        self.facts.append(f"objects of mostly {shares[0]:.1%} to {shares[2]:.1%} of an image's longer side")
        return shares

    def _choose_size(self, sizes: np.ndarray, small: float, middle: float) -> np.ndarray:
        # Few classes are soon told apart, and what is then left to gain is the fit of the boxes, which needs pixels.
        side = _SMALL_OBJECT * (4 / 3 if len(self.data.classes) <= _FEW_CLASSES else 1)
        wanted = self.by_effort(0.75, 1, 1.5) * max(side / small, min(_LARGE_OBJECT / middle, 256), 192)
        # Enlarging adds no detail, but gives the network more cells for each object.
        typical = float(np.median(sizes.max(1)))
        longer = min(wanted, max(typical * 1.25, min(typical * 3, 320), 96), self.by_effort(768, 1024, 1536))
        # The frame fits nearly all shapes, so it is square where upright and wide images are mixed.
        shape = np.quantile(sizes / sizes.max(1, keepdims=True), 0.9, axis=0)
        size = tuple(max(multiple(longer * share, 32), 64) for share in shape.tolist())
        why = f"Small objects are then {small * max(size):.0f} pixels across, and typical ones {middle * max(size):.0f}."
        return np.array(self.choose("data.size", size, why))

    def _choose_head(self, small: float, large: float) -> None:
        finest = min(4 if small < 10 else 8 if small < _COARSE_OBJECT else 16, 2 << self.config.model.stages)
        coarsest = max(finest, 16 if large < 48 else 32 if large < 384 else 64)
        strides = [stride for stride in (4, 8, 16, 32, 64) if finest <= stride <= coarsest]
        strides = self.choose("model.strides", strides, f"Objects are {small:.0f} to {large:.0f} pixels.")
        width = {4: 48, 8: 64}.get(strides[0], 192) * self.by_effort(1, 1, 2 if strides[0] > 8 else 3)
        self.choose("model.pyramid_width", width, "A finest level of few cells can afford more channels.")
        depth = 3 if self.config.effort == "thorough" else int(strides[0] <= 8)
        self.choose("model.head_depth", depth, "Deep features need little more, and new layers learn slowly.")
        # Weights that follow the classes gained 0.12 mAP50 on Aquarium's seven, and 0.04 mAP on BCCD's three.
        classes = len(self.data.classes)
        weight = round(min(max(18 / classes, 3.0), 6.0), 1)
        self.choose("loss.box_weight", weight, "With few classes, more of the task is to fit the boxes.")
        weight = round(min((classes - 1) / 6, 4.0), 1)
        self.choose("loss.softmax_weight", weight, "With many classes, more of the task is to tell them apart.")

    def _choose_windows(self, size: np.ndarray, middle: float, large: float) -> np.ndarray:
        """Returns the height and width of what is trained on."""
        side = multiple(max(self.by_effort(192, 224, 512), 1.5 * large), 32)
        if side**2 < size.prod():
            self.choose("augment.crop", side, "A window of this side holds the large objects, and costs less.")
        else:
            self.choose("augment.crop", None, "The objects are too large for a part of an image.")
        augment = self.config.augment
        window = size if augment.crop is None else np.full(2, augment.crop)
        if 3 * middle < window.min():
            self.choose("augment.mosaic", 0.5, "The objects are small enough to show parts of four images.")
        else:
            self.choose("augment.mosaic", 0.0, "A mosaic would cut most objects apart.")
        is_sparse = self.data.label_counts.by_sample().mean() * window.prod() / size.prod() < 1
        why = "Most windows are placed on an object, of any class alike."
        self.choose("augment.foreground", 0.9 if is_sparse else 0.7, why)
        self.choose_scale(self.by_effort(1.15, 1.33 if augment.mosaic else 1.15, 1.8))
        return window

    def _objects(self) -> Iterator[tuple[np.ndarray, int]]:
        samples = self.data.split("train")
        for sample in map(samples.__getitem__, spread(len(samples), MOST_MEASURED)):
            boxes, labels = np.asarray(sample.boxes), np.asarray(sample.box_labels)
            for number in spread(len(boxes), _BOXES_IN_A_THUMBNAIL_IMAGE):
                left, top, right, bottom = np.maximum(boxes[number], 0).astype(int)
                if (part := sample.image[top:bottom, left:right]).size:
                    yield part, int(labels[number])

    def check(self) -> None:
        super().check()
        data, options, counts = self.config.data, self.config.eval, self.data.label_counts.by_sample()
        most = int(counts.max())
        data.max_boxes = data.max_boxes or most + -most % 8
        if most > data.max_boxes:
            raise PolytrainError(
                f"{annotation_of(self.data.split('train'), int(counts.argmax())).name} has {most} boxes, and "
                f"data.max_boxes is {data.max_boxes}. Raise it, or set it to null to fit the data."
            )
        if most > options.max_detections and "eval.max_detections" in self.given:
            warn(f"An image has {most} objects, and eval.max_detections is {options.max_detections}. Raise it.")
        elif most > options.max_detections:
            options.max_detections = 100 * math.ceil(1.5 * most / 100)
            if "eval.candidates" not in self.given:
                options.candidates = 10 * options.max_detections
        keys = {"alpha", "gamma", "background_iou", "foreground_iou"}
        if not self.config.is_anchor_free:
            self._check_anchors()
        elif changed := self.config.loss.model_dump(include=keys, exclude_defaults=True):
            warn(f"loss.{min(changed)} has no effect without model.detector=retinanet.")

    def _check_anchors(self) -> None:
        config, samples, sizes = self.config, self.data.split("train"), []
        if config.augment.crop is not None or config.augment.mosaic:
            raise PolytrainError(
                "augment.crop and augment.mosaic are for model.detector=anchor-free, and this run trains RetinaNet. "
                "Leave them out, or set that."
            )
        for index in range(0, len(samples), 1 + len(samples) // _SAMPLED_IMAGES):
            boxes, _, size = boxes_of(samples, index)
            sizes.append(from_corners(boxes)[:, 2:] * np.divide(config.data.fit().filled(size), size)[::-1])
        every, anchors = np.concatenate(sizes), config.anchors()
        shapes = np.unique(anchors[:, 2:] - anchors[:, :2], axis=0)
        fits = overlaps(*(np.hstack([0 * sides, sides]) for sides in (every, shapes)))
        poor = fits.max(1) < config.loss.foreground_iou
        if poor.sum() > _MOST_POOR_FITS * len(poor):
            low, high = np.percentile(np.sqrt(every.prod(1)), [5, 95])
            warn(
                f"{poor.mean():.0%} of the boxes fit no anchor well. Most are {low:.0f} to {high:.0f} pixels across in "
                "the network's input. Change model.anchor_sizes, model.anchor_ratios or data.size."
            )
