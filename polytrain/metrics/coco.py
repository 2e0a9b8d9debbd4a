"""COCO's average precision and recall of boxes."""

import io
import math
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib.util import find_spec
from typing import Any

import numpy as np

from polytrain.data.annotations import AnnotatedImage, Found, from_corners
from polytrain.errors import PolytrainError, require_choice, require_count
from polytrain.metrics.figures import Curves
from polytrain.tree import Tree

State = list[tuple[AnnotatedImage, Found]]

NAMES = {
    "map": "AP", "map50": "AP50", "map75": "AP75", "map_small": "APs", "map_medium": "APm", "map_large": "APl",
    "mar1": "AR1", "mar10": "AR10", "mar": "AR100", "mar_small": "ARs", "mar_medium": "ARm", "mar_large": "ARl",
}  # fmt: skip
"""The metric's keys, and COCO's names for them."""


class COCO:
    """COCO's 12 numbers, each class's AP as `ap/CLASS`, and precision-recall curves. An undefined number is NaN.

    `targets["image"]` holds each row's index into `truth`, which gives an `AnnotatedImage`. The outputs hold `boxes`
    (corners, in the annotation's pixels), `scores` and `labels`, padded with the label -1. `limit` detections of each
    class count in an image. With `background`, `fit` goes on training while they are scored.
    """

    def __init__(
        self,
        truth: Any,
        classes: Sequence[str],
        *,
        engine: str = "hotcoco",
        limit: int = 100,
        background: bool = False,
    ) -> None:
        require_choice("COCO engine", engine, _ENGINES)
        if find_spec(engine) is None:
            raise PolytrainError(f"The COCO engine {engine} is not installed. Run `pip install {engine}`.")
        self.truth, self.classes, self.engine, self.background = truth, list(classes), engine, background
        self.limit = require_count("The COCO metric's limit", limit, minimum=11)

    def reduce(self, outputs: Tree, targets: Tree) -> Tree:
        return outputs["boxes"], outputs["scores"], outputs["labels"], targets["image"]

    def empty(self) -> State:
        return []

    def update(self, state: State, reduced: Tree) -> State:
        for boxes, scores, labels, number in zip(*reduced, strict=True):
            if (labels >= len(self.classes)).any():
                raise PolytrainError(
                    f"A detection has the label {labels.max()}, but there are {len(self.classes)} classes. Give "
                    "labels from 0, and not category ids."
                )
            kept = (labels >= 0) & np.isfinite(scores) & np.isfinite(boxes).all(1)
            state.append(
                (self.truth[int(number)], Found(from_corners(boxes[kept]), scores[kept], labels[kept]))
            )
        return state

    def merge(self, a: State, b: State) -> State:
        return a + b

    def compute(self, state: State) -> dict[str, Any]:
        # Detections of equal score rank by their image's id, as in pycocotools.
        state = sorted(state, key=lambda pair: (isinstance(pair[0].id, str), pair[0].id, pair[0].name))
        arguments = (*_tables(state), len(state), len(self.classes), self.limit, self.engine)
        if self.background and state:
            from polytrain.background import in_subprocess

            precision, recall = in_subprocess(_match, *arguments)
        else:
            precision, recall = _match(*arguments)
        sizes = (1, 2, 3)
        parts = [
            precision[..., 0],
            precision[0, ..., 0],
            precision[5, ..., 0],
            *(precision[..., s] for s in sizes),
        ]
        parts += [*(recall[..., 0, limit] for limit in range(3)), *(recall[..., size, -1] for size in sizes)]
        values: dict[str, Any] = {key: _mean(part) for key, part in zip(NAMES, parts, strict=True)}
        each = [_mean(precision[:, :, label, 0]) for label in range(len(self.classes))]
        shown = [label for label, value in enumerate(each) if not math.isnan(value)]
        legend = [f"{self.classes[label]}: AP {each[label]:.3f}" for label in shown]
        curves = Curves(precision[0, :, :, 0].T[shown], legend, "at an IoU of 0.5")
        return values | {"ap": dict(zip(self.classes, each, strict=True)), "precision-recall": curves}


def _mean(values: np.ndarray) -> float:
    defined = values[values > -1]
    return float(defined.mean()) if defined.size else math.nan


def _tables(state: State) -> tuple[np.ndarray, np.ndarray]:
    """Objects as (image, box, label, crowd, area) and detections as (image, box, score, label), one a row."""

    def table(parts: Sequence[Any], width: int) -> np.ndarray:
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
    dataset = {
        "info": {},
        "images": [{"id": number, "width": 1, "height": 1, "file_name": ""} for number in range(images)],
        "categories": [{"id": label, "name": str(label)} for label in range(classes)],
        "annotations": [
            {
                "id": n,
                "image_id": int(image),
                "bbox": box,
                "category_id": int(label),
                "iscrowd": int(crowd),
                "area": area,
            }
            for n, (image, *box, label, crowd, area) in enumerate(objects.tolist(), 1)
        ],
    }
    with redirect_stdout(io.StringIO()):
        evaluator = _ENGINES[engine](dataset, detections)
        evaluator.params.maxDets = [1, 10, limit]
        evaluator.evaluate()
        evaluator.accumulate()
    return np.asarray(evaluator.eval["precision"])[..., -1], np.asarray(evaluator.eval["recall"])


def _hotcoco(dataset: dict[str, Any], detections: np.ndarray) -> Any:
    import hotcoco

    truth = hotcoco.COCO(dataset)
    return hotcoco.COCOeval(truth, truth.load_res(detections), "bbox")


def _pycocotools(dataset: dict[str, Any], detections: np.ndarray) -> Any:
    from pycocotools import coco, cocoeval

    truth = coco.COCO()
    truth.dataset = dataset
    truth.createIndex()
    return cocoeval.COCOeval(truth, truth.loadRes(detections) if len(detections) else coco.COCO(), "bbox")


_ENGINES = {"hotcoco": _hotcoco, "pycocotools": _pycocotools}
