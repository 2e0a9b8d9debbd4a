"""COCO's average precision and recall of boxes."""

import io
import math
import zlib
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib.util import find_spec
from typing import Any

import numpy as np

from polytrain.data.formats.annotations import AnnotatedImage, Detections, Objects, from_corners
from polytrain.errors import PolytrainError, require_choice, require_count
from polytrain.metrics.figures import Curves
from polytrain.utils.tree import Tree

ScoredImages = list[tuple[AnnotatedImage, Detections]]

NAMES = {
    "map": "AP", "map50": "AP50", "map75": "AP75", "map_small": "APs", "map_medium": "APm", "map_large": "APl",
    "mar1": "AR1", "mar10": "AR10", "mar": "AR100", "mar_small": "ARs", "mar_medium": "ARm", "mar_large": "ARl",
}  # fmt: skip
"""The metric's keys, and COCO's names for them."""
_TARGET_KEYS = ("boxes", "labels", "iscrowd", "area", "image_id")


class COCO:
    """COCO's average precision and recall for boxes.

    It gives COCO's 12 numbers as `map`, `map50`, `map75`, `map_small`, `map_medium`, `map_large`, `mar1`,
    `mar10`, `mar`, `mar_small`, `mar_medium` and `mar_large`. It also gives each class's average precision as
    `ap/CLASS`, and precision-recall curves for trackers to draw. A number that is undefined is NaN.

    Without `truth`, it scores a detector like torchvision's. The outputs are then a list with a dict of `boxes`,
    `scores` and `labels` for each image, and the targets a list with a dict of `boxes` and `labels`, and `iscrowd`
    and `area` if you have them. Boxes are corners (left, top, right, bottom) in pixels.

    With `truth`, the outputs are one such dict of arrays, padded with the label -1, in the pixels of the annotation.
    `targets["image"]` must then hold each row's index into `truth`.

    Args:
        truth: The true objects of each image by index, such as the `annotations` of a `data.BoxedImages`.
        classes: The names of the classes, in the order of their labels. Without `truth` it may be left out.
        engine: The library that matches detections with objects: `"hotcoco"` or `"pycocotools"`.
        limit: The most detections of one class that count in an image. It must be above 10.
        background: Whether `fit` goes on training while another process computes the scores.
    """

    higher_is_better = True

    def __init__(
        self,
        truth: Any = None,
        classes: Sequence[str] = (),
        *,
        engine: str = "hotcoco",
        limit: int = 100,
        background: bool = False,
    ) -> None:
        require_choice("COCO engine", engine, _ENGINES)
        if find_spec(engine) is None:
            raise PolytrainError(f"The COCO engine {engine} is not installed. Run `pip install {engine}`.")
        if truth is not None and not len(classes):
            raise PolytrainError("The COCO metric has a truth and no classes. Give their names too.")
        self.truth, self.classes, self.engine, self.background = truth, list(classes), engine, background
        self.limit = require_count("The COCO metric's limit", limit, minimum=11)

    def reduce(self, outputs: Tree, targets: Tree) -> Tree:
        if self.truth is not None:
            return outputs["boxes"], outputs["scores"], outputs["labels"], targets["image"]
        for name, images in (("outputs", outputs), ("targets", targets)):
            if not (isinstance(images, (list, tuple)) and all("boxes" in image for image in images)):
                raise PolytrainError(
                    "The COCO metric has no truth, so it needs outputs and targets that are lists with a dict of boxes "
                    f"for each image. The {name} are not. Convert them with polytrain.pick."
                )
        found = ([image[key] for image in outputs] for key in ("boxes", "scores", "labels"))
        return *found, [{key: image[key] for key in _TARGET_KEYS if key in image} for image in targets]

    def empty(self) -> ScoredImages:
        return []

    def update(self, state: ScoredImages, reduced: Tree) -> ScoredImages:
        for boxes, scores, labels, target in zip(*reduced, strict=True):
            given = target["labels"] if self.truth is None else ()
            if self.classes and (highest := max([0, *labels, *given])) >= len(self.classes):
                raise PolytrainError(
                    f"A box has the label {highest}, but there are {len(self.classes)} classes. Give "
                    "labels from 0, and not category ids."
                )
            image = _annotated(target) if self.truth is None else self.truth[int(target)]
            kept = (labels >= 0) & np.isfinite(scores) & np.isfinite(boxes).all(1)
            state.append((image, Detections(from_corners(boxes[kept]), scores[kept], labels[kept])))
        return state

    def merge(self, a: ScoredImages, b: ScoredImages) -> ScoredImages:
        return a + b

    def compute(self, state: ScoredImages) -> dict[str, Tree]:
        # Detections of equal score rank by their image's id, as in pycocotools.
        state = sorted(state, key=lambda pair: (isinstance(pair[0].id, str), pair[0].id, pair[0].name))
        labels = (int(label) for image, found in state for label in (*image.objects.labels, *found.labels))
        classes = self.classes or list(map(str, range(max(labels, default=0) + 1)))
        arguments = (*_tables(state), len(state), len(classes), self.limit, self.engine)
        if self.background and state:
            from polytrain.utils.background import in_subprocess

            precision, recall = in_subprocess(_match, *arguments)
        else:
            precision, recall = _match(*arguments)
        sizes, at_any_size = (1, 2, 3), precision[..., 0]
        parts = [at_any_size, at_any_size[0], at_any_size[5], *(precision[..., size] for size in sizes)]
        parts += [*(recall[..., 0, limit] for limit in range(3)), *(recall[..., size, -1] for size in sizes)]
        values: dict[str, Tree] = {key: _mean(part) for key, part in zip(NAMES, parts, strict=True)}
        by_class = [_mean(at_any_size[..., label]) for label in range(len(classes))]
        shown = [label for label, value in enumerate(by_class) if not math.isnan(value)]
        legend = [f"{classes[label]}: AP {by_class[label]:.3f}" for label in shown]
        curves = Curves(at_any_size[0].T[shown], legend, "at an IoU of 0.5")
        # A detector's labels include the background, and may have gaps.
        listed = shown if self.truth is None else range(len(classes))
        return values | {
            "ap": {classes[label]: by_class[label] for label in listed},
            "precision-recall": curves,
        }


def _annotated(target: dict[str, np.ndarray]) -> AnnotatedImage:
    boxes = from_corners(target["boxes"])
    crowd, areas = target.get("iscrowd", np.zeros(len(boxes))), target.get("area", boxes[:, 2] * boxes[:, 3])
    # The id orders images, and must not depend on how they were divided among replicas.
    number = target["image_id"].item() if "image_id" in target else zlib.crc32(boxes.tobytes())
    return AnnotatedImage(number, "", Objects(boxes, target["labels"], crowd != 0, areas))


def _mean(values: np.ndarray) -> float:
    defined = values[values > -1]
    return float(defined.mean()) if defined.size else math.nan


def _tables(state: ScoredImages) -> tuple[np.ndarray, np.ndarray]:
    """Objects as (image, box, label, crowd, area) and detections as (image, box, score, label), one a row."""

    def table(parts: Sequence[Tree], width: int) -> np.ndarray:
        if not parts:
            return np.zeros((0, width))
        images = np.repeat(np.arange(len(parts), dtype=np.float64), [len(part.labels) for part in parts])
        return np.column_stack([images, *map(np.concatenate, zip(*parts, strict=True))])

    return table([image.objects for image, _ in state], 8), table([found for _, found in state], 7)


def _match(
    objects: np.ndarray, detections: np.ndarray, images: int, classes: int, limit: int, engine: str
) -> tuple[np.ndarray, np.ndarray]:
    """Precision by IoU, recall, class and size, and recall by IoU, class, size and limit. -1 is undefined."""
    if not len(objects):
        return np.full((10, 101, classes, 4), -1.0), np.full((10, classes, 4, 3), -1.0)
    keys = "id", "image_id", "bbox", "category_id", "iscrowd", "area"
    dataset = {
        "info": {},
        "images": [{"id": number, "width": 1, "height": 1, "file_name": ""} for number in range(images)],
        "categories": [{"id": label, "name": str(label)} for label in range(classes)],
        "annotations": [
            dict(zip(keys, (number, int(image), box, int(label), int(crowd), area), strict=True))
            for number, (image, *box, label, crowd, area) in enumerate(objects.tolist(), 1)
        ],
    }
    with redirect_stdout(io.StringIO()):
        evaluator = _ENGINES[engine](dataset, detections)
        evaluator.params.maxDets = [1, 10, limit]
        evaluator.evaluate()
        evaluator.accumulate()
    return np.asarray(evaluator.eval["precision"])[..., -1], np.asarray(evaluator.eval["recall"])


def _hotcoco(dataset: dict[str, Tree], detections: np.ndarray) -> Any:
    import hotcoco

    truth = hotcoco.COCO(dataset)
    return hotcoco.COCOeval(truth, truth.load_res(detections), "bbox")


def _pycocotools(dataset: dict[str, Tree], detections: np.ndarray) -> Any:
    from pycocotools import coco, cocoeval

    truth = coco.COCO()
    truth.dataset = dataset
    truth.createIndex()
    return cocoeval.COCOeval(truth, truth.loadRes(detections) if len(detections) else coco.COCO(), "bbox")


_ENGINES = {"hotcoco": _hotcoco, "pycocotools": _pycocotools}
