"""What stands between a data set of boxes and the Trainer: padded targets, and the truth for scoring."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from polytrain.data import Sample
from polytrain.data.formats.annotations import AnnotatedImage, Objects, from_corners
from polytrain.data.samples import Samples, SampleSet
from polytrain.errors import PolytrainError
from polytrain.families.common import synthetic
from polytrain.families.common.data import ImageData
from polytrain.families.detection.config import DetectionConfig


class BoxData(ImageData):
    config: DetectionConfig

    def synthetic(self, size: int, seed: int) -> Samples:
        """Up to three coloured rectangles an image, and none in every eighth."""
        rng, samples, sides = np.random.default_rng(seed), [], np.array(self.config.data.size)
        for number in range(size):
            labels = rng.integers(3, size=0 if number % 8 == 7 else rng.integers(1, 4))
            mask, boxes = np.zeros(sides, np.uint8), np.zeros((len(labels), 4))
            for box, label in zip(boxes, labels, strict=True):
                height, width = rng.integers(sides // 5, sides // 2, endpoint=True)
                top, left = rng.integers(sides - [height, width], endpoint=True)
                mask[top : top + height, left : left + width] = label + 1
                box[:] = left, top, left + width, top + height
            samples.append(Sample(synthetic.painted(rng, mask), boxes=boxes, box_labels=labels))
        return Samples(samples, synthetic.CLASSES[1:])

    def write_synthetic(self, folder: Path, size: int) -> None:
        for seed, split in enumerate(("train", "val")):
            write_coco(folder, split, self.synthetic(size, seed))

    @property
    def max_boxes(self) -> int:
        return self.config.data.max_boxes or 8

    def targets(self, sample: Sample) -> dict[str, np.ndarray]:
        assert sample.boxes is not None and sample.box_labels is not None and sample.origin is not None
        kept = (sample.boxes[:, 2:] > sample.boxes[:, :2]).all(1)
        count, (number, *size) = int(kept.sum()), sample.origin
        if count > self.max_boxes and number < 0:
            raise PolytrainError(
                f"Training sample {~number} has {count} boxes. Set data.max_boxes={count} or more."
            )
        # A validation image with more is scored at a shape of its own.
        spare = -count % self.max_boxes if count else self.max_boxes
        return {
            "boxes": np.concatenate([sample.boxes[kept], np.zeros((spare, 4))]),
            "labels": np.concatenate([sample.box_labels[kept], np.full(spare, -1)]).astype(np.int64),
            "image": np.array(number),
            "size": np.array(size),
        }

    def shrink_factor(self, size: Sequence[int]) -> float | None:
        largest = self.config.data.fit().filled(size, self.config.augment.scale[1])
        return float(np.divide(largest, size).max()) if self.config.is_anchor_free else None

    @property
    def category_ids(self) -> list[int]:
        options, classes = self.config.data, self.classes
        if options.category_ids is None:
            samples = self.split("train") if options.root else None
            options.category_ids = getattr(samples, "category_ids", list(range(1, len(classes) + 1)))
        if len(options.category_ids) != len(classes):
            raise PolytrainError(
                f"There are {len(options.category_ids)} data.category_ids and {len(classes)} classes. Set "
                "data.category_ids=null."
            )
        return options.category_ids


def boxes_of(samples: SampleSet, index: int) -> tuple[np.ndarray, np.ndarray, tuple[int, ...]]:
    """The corners, their labels and the image's size, without decoding the image if that can be."""
    if hasattr(samples, "boxes"):
        return samples.boxes(index)
    sample = samples[index]
    return np.asarray(sample.boxes), np.asarray(sample.box_labels), sample.image.shape[:2]


def annotation_of(samples: SampleSet, index: int) -> AnnotatedImage:
    if hasattr(samples, "annotation"):
        return samples.annotation(index)
    corners, labels, size = boxes_of(samples, index)
    boxes = from_corners(corners)
    objects = Objects(boxes, labels, np.zeros(len(boxes), bool), boxes[:, 2:].prod(1))
    return AnnotatedImage(index + 1, f"sample {index}", objects, (size[0], size[1]))


def write_coco(folder: Path, split: str, samples: Samples) -> None:
    (folder / split).mkdir(parents=True, exist_ok=True)
    images, boxes = [], []
    for index, sample in enumerate(samples):
        name, objects = f"{split}{index:05d}.jpg", annotation_of(samples, index).objects
        Image.fromarray(sample.image).save(folder / split / name)
        images.append({"id": index + 1, "file_name": name})
        for box, label in zip(objects.boxes.tolist(), objects.labels.tolist(), strict=True):
            boxes.append({"image_id": index + 1, "category_id": label + 1, "bbox": box})
    annotations = [{"id": number, **box} for number, box in enumerate(boxes, 1)]
    categories = [{"id": number, "name": name} for number, name in enumerate(samples.classes, 1)]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (folder / f"instances_{split}.json").write_text(json.dumps(document))
