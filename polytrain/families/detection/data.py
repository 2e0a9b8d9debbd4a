"""What stands between a data set of boxes and the Trainer: padded targets, and the truth for scoring."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from polytrain.data import Sample
from polytrain.data.formats.annotations import AnnotatedImage, Objects, from_corners
from polytrain.data.samples import Samples
from polytrain.errors import PolytrainError
from polytrain.families.common import synthetic


def boxes_of(samples: Any, index: int) -> tuple[np.ndarray, np.ndarray, tuple[int, ...]]:
    """The corners, their labels and the image's size, without decoding the image if that can be."""
    if hasattr(samples, "boxes"):
        return samples.boxes(index)
    sample = samples[index]
    return sample.boxes, sample.box_labels, sample.image.shape[:2]


def annotation_of(samples: Any, index: int) -> AnnotatedImage:
    if hasattr(samples, "annotation"):
        return samples.annotation(index)
    corners, labels, size = boxes_of(samples, index)
    boxes = from_corners(corners)
    objects = Objects(boxes, labels, np.zeros(len(boxes), bool), boxes[:, 2:].prod(1))
    return AnnotatedImage(index + 1, f"sample {index}", objects, (size[0], size[1]))


@dataclass(frozen=True)
class PaddedTargets:
    max_boxes: int

    def __call__(self, sample: Sample) -> dict[str, np.ndarray]:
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


def synthetic_boxes(count: int, seed: int, size: Sequence[int]) -> Samples:
    """Up to three coloured rectangles an image, and none in every eighth."""
    rng, samples, sides = np.random.default_rng(seed), [], np.array(size)
    for number in range(count):
        mask, labels = (
            np.zeros(size, np.uint8),
            rng.integers(3, size=0 if number % 8 == 7 else rng.integers(1, 4)),
        )
        boxes = np.zeros((len(labels), 4))
        for box, label in zip(boxes, labels, strict=True):
            height, width = rng.integers(sides // 5, sides // 2, endpoint=True)
            top, left = rng.integers(sides - [height, width], endpoint=True)
            mask[top : top + height, left : left + width] = label + 1
            box[:] = left, top, left + width, top + height
        samples.append(Sample(synthetic.painted(rng, mask), boxes=boxes, box_labels=labels))
    return Samples(samples, synthetic.CLASSES[1:])


def write_coco(folder: Path, split: str, samples: Samples) -> None:
    (folder / split).mkdir(parents=True, exist_ok=True)
    document: dict[str, list[Any]] = {"images": [], "annotations": []}
    document["categories"] = [{"id": label + 1, "name": name} for label, name in enumerate(samples.classes)]
    for index, sample in enumerate(samples):
        name, (key, _, objects, *_) = f"{split}{index:05d}.jpg", annotation_of(samples, index)
        Image.fromarray(sample.image).save(folder / split / name)
        document["images"].append({"id": key, "file_name": name})
        for box, label in zip(objects.boxes.tolist(), objects.labels.tolist(), strict=True):
            number = len(document["annotations"]) + 1
            document["annotations"].append(
                {"id": number, "image_id": key, "category_id": label + 1, "bbox": box}
            )
    (folder / f"instances_{split}.json").write_text(json.dumps(document))
