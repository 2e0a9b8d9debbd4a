"""From an image of any size to its boxes."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from polytrain.data.formats.annotations import Detections, from_corners
from polytrain.data.formats.coco import write_results
from polytrain.export.pipeline import GraphValue, stack
from polytrain.families.common import drawing, results
from polytrain.families.common.end_to_end import ExportResults, ImagePipeline
from polytrain.families.common.predicting import Mistake, Predict, Predictions, Predictor
from polytrain.families.common.results import Prediction
from polytrain.families.common.samples import Truth
from polytrain.families.detection.config import DetectionConfig
from polytrain.families.detection.data import BoxData, boxes_of
from polytrain.families.detection.selection import BoxSelection, in_tiles, overlaps
from polytrain.utils import tree
from polytrain.utils.tree import Tree

_CANDIDATES = ("boxes", "scores", "labels")
_COMPARED = 20


class BoxPredictor(Predictor):
    config: DetectionConfig
    data: BoxData
    unstable_outputs = _CANDIDATES

    @property
    def selection(self) -> BoxSelection:
        return BoxSelection(self.config.data.fit(), self.config.eval.nms_iou, self.config.eval.max_detections)

    def _shown(self, boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray) -> Tree:
        is_shown = scores >= self.config.pictures.threshold
        return boxes[is_shown], scores[is_shown], labels[is_shown]

    def draw(self, image: np.ndarray, targets: Tree, outputs: Tree | None = None) -> np.ndarray:
        panels, is_real, classes = {}, targets["labels"] >= 0, self.data.classes
        if outputs is not None:
            boxes, scores, labels = self._shown(*self.selection(outputs, image.shape[:2]))
            panels["prediction"] = drawing.boxed(image, boxes, labels, classes, scores)
        panels["truth"] = drawing.boxed(image, targets["boxes"][is_real], targets["labels"][is_real], classes)
        return drawing.panels(panels)

    def mistake(self, targets: Tree, outputs: Tree) -> Mistake:
        """Each detection, best first, takes an object that it overlaps by half: one of its class if it can."""
        boxes, _, labels = self._shown(*self.selection(outputs, targets["size"].tolist()))
        true_boxes, true_labels, _ = Truth(self.data.split, boxes_of)[int(targets["image"])]
        matched, is_free = np.full(len(boxes), -1), np.ones(len(true_boxes), bool)
        for number, row in enumerate(overlaps(boxes, true_boxes)):
            if (merits := (row >= 0.5) * is_free * (row + (true_labels == labels[number]))).any():
                matched[number], is_free[merits.argmax()] = true_labels[merits.argmax()], False
        missed, false = int(is_free.sum()), int((matched != labels).sum())
        pairs = np.concatenate([matched, true_labels[is_free]]), np.concatenate([labels, np.full(missed, -1)])
        return Mistake(missed + false, f"{missed} missed, {false} wrong", *pairs)

    def predict_images(self, predict: Predict, images: Sequence[np.ndarray]) -> list[Prediction]:
        def detect(parts: Sequence[np.ndarray]) -> list[Tree]:
            rows = tree.split_rows(predict(self.prepare_batch(parts)))
            return [self.selection(row, part.shape[:2]) for row, part in zip(rows, parts, strict=True)]

        side, iou, classes = self.config.predict.tile, self.config.eval.nms_iou, self.data.classes
        found = detect(images) if side is None else [in_tiles(image, side, detect, iou) for image in images]
        return [
            Prediction(labels=labels, names=[classes[label] for label in labels], scores=scores, boxes=boxes)
            for boxes, scores, labels in found
        ]

    def write(self, found: Predictions, paths: Sequence[Path], out: Path) -> list[str]:
        """A file's image id is the number that it is named by, as in COCO, if all are. Else they count from 1."""
        results.require_replaceable(out, results.DETECTIONS)
        ids = {path: int(path.stem) for path in paths if path.stem.isascii() and path.stem.isdigit()}
        is_numbered = len(set(ids.values())) == len(paths) and not any(map(results.is_video, paths))
        every, lines = [], {}
        with results.PictureWriter(paths, out, "boxes") as pictures:
            for number, (image, prediction) in enumerate(found, 1):
                file, frame, corners = prediction.file, prediction.frame, np.asarray(prediction.boxes)
                keys = {"image_id": ids[file] if is_numbered else number, "file_name": str(file)}
                keys |= {} if frame is None else {"frame": frame}
                every.append((keys, Detections(from_corners(corners), prediction.scores, prediction.labels)))
                boxes, scores, labels = self._shown(corners, prediction.scores, prediction.labels)
                picture = pictures.save(
                    prediction, drawing.boxed(image, boxes, labels, self.data.classes, scores)
                )
                objects = f"{len(boxes)} objects scoring {self.config.pictures.threshold:g} or more"
                lines[file] = f"{file}  {objects if frame is None else f'{frame + 1} frames'}  {picture}"
        write_results(out / results.DETECTIONS, every, self.data.category_ids)
        return [*lines.values(), f"All detections: {out / results.DETECTIONS}"]

    def example(self, size: Sequence[int] | None) -> np.ndarray:
        return super().example(self.config.data.size)

    def preprocessing(self) -> dict[str, object]:
        after = self.config.eval.model_dump(include={"nms_iou", "max_detections", "threshold"})
        after["rule"] = (
            "Drop the label -1, clip the boxes to the resized image, suppress within each class, and scale them by the "
            "image's sides over the resized ones."
        )
        return super().preprocessing() | {"category_ids": self.data.category_ids, "postprocessing": after}

    def pipeline(self) -> ImagePipeline:
        return _BoxPipeline(self.config, self.data.bands)


class _BoxPipeline(ImagePipeline):
    config: DetectionConfig

    def _filled(self, image: GraphValue) -> list[GraphValue]:
        """As `FitInside.filled`."""
        sides = image.sides()
        ratios = [side.like(most) / side for side, most in zip(sides, self.config.data.size, strict=True)]
        ratios = ratios if self.config.data.stretch else [ratios[0].minimum(ratios[1])] * 2
        return [(side * ratio).round().maximum(1) for side, ratio in zip(sides, ratios, strict=True)]

    def prepared(self, image: GraphValue) -> GraphValue:
        return self.framed(image, self._filled(image), self.config.data.size)

    def after(self, outputs: Mapping[str, GraphValue], image: GraphValue) -> dict[str, GraphValue]:
        """As `BoxSelection`."""
        filled, sides = (
            stack(pair[::-1] * 2).astype("float32") for pair in (self._filled(image), image.sides())
        )
        boxes, scores, labels = (outputs[name].take(0) for name in _CANDIDATES)
        boxes = boxes.minimum(filled)
        # Boxes of different classes are moved apart, so that they cannot suppress each other.
        apart = boxes + labels.astype("float32").reshape(-1, 1) * (max(self.config.data.size) + 1)
        options = self.config.eval
        kept = apart.apply("nms", scores, dtype="int64", iou=options.nms_iou, limit=options.max_detections)
        return {
            "boxes": boxes.take(kept) * sides / filled,
            "scores": scores.take(kept),
            "labels": labels.take(kept),
        }

    def differ(self, found: ExportResults, expected: Prediction) -> str | None:
        """A rounded pixel may tip a box over the threshold, or swap two that overlap."""
        assert expected.boxes is not None
        has_area = (expected.boxes[:, 2:] > expected.boxes[:, :2]).all(1)
        best = np.flatnonzero((expected.scores > self.config.eval.threshold + 0.02) & has_area)[:_COMPARED]
        is_alike = (
            (overlaps(expected.boxes[best], found["boxes"]) > 0.5)
            & (expected.labels[best, None] == found["labels"])
            & (np.abs(expected.scores[best, None] - found["scores"]) < 0.05)
        )
        lost = int((~is_alike.any(1)).sum())
        return f"it lacks {lost} of the run's {len(best)} best boxes" if lost > len(best) / 4 else None
