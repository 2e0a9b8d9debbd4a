"""The recipes `detection` and `openimages-retinanet`."""

import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from polytrain import nn, trackers
from polytrain.data import BoxedImages, transforms
from polytrain.data.formats.annotations import Found, from_corners
from polytrain.data.formats.coco import is_results_file, write_results
from polytrain.data.samples import Samples, Transform
from polytrain.distributed import cluster
from polytrain.errors import PolytrainError, warn
from polytrain.families.common import drawing, mistakes, predicting, results
from polytrain.families.common.end_to_end import ImagePipeline
from polytrain.families.common.mistakes import Judgement
from polytrain.families.common.predicting import Prediction
from polytrain.families.common.recipe import Recipe
from polytrain.families.common.samples import Truth
from polytrain.families.detection import anchors, data
from polytrain.families.detection.aligned_loss import AlignedLoss
from polytrain.families.detection.anchor_free import AnchorFreeDetector
from polytrain.families.detection.config import DetectionConfig
from polytrain.families.detection.end_to_end import Boxes
from polytrain.families.detection.loss import RetinaLoss
from polytrain.families.detection.mosaic import Mosaic
from polytrain.families.detection.network import RetinaNet
from polytrain.families.detection.planning import PLANNER
from polytrain.families.detection.selection import DetectorCOCO, Selection, in_tiles
from polytrain.hooks.base import Hook
from polytrain.metrics.base import Metric
from polytrain.state import Trainer
from polytrain.utils import durations
from polytrain.utils.tree import Tree

_MLPERF_TARGET = 0.34
_SAMPLED_IMAGES, _MOST_POOR_FITS = 500, 0.2


class Detection(Recipe):
    """The recipe `detection`, which plans a detector for its data. Without a plan, it trains a small RetinaNet."""

    name = "detection"
    headline = "val/map"
    splits = ("train", "val", "test")
    unstable_outputs = ("boxes", "scores", "labels")
    Config = DetectionConfig
    _planner = PLANNER
    defaults: ClassVar[dict[str, Any]] = {
        "epochs": 8,
        "batch_size": 4,
        "lr": 2e-3,
        "clip_norm": 10.0,
        "model.stages": 3,
        "optimizer.backbone_lr_scale": 0.5,
        "schedule.warmup": "0.5ep",
        "eval.every": "4ep",
        "eval.average_decay": 0.98,
    }

    def dataset(self, split: str) -> Any:
        options = self.config.data
        return BoxedImages(
            self.root,
            split,
            classes=options.classes,
            images=options.images,
            remap=options.remap,
            val_share=options.val_share,
        )

    def synthetic(self, size: int, seed: int) -> Samples:
        return data.synthetic_boxes(size, seed, self.config.data.size)

    def write_synthetic(self, folder: Path, size: int) -> None:
        for seed, split in enumerate(("train", "val")):
            data.write_coco(folder, split, self.synthetic(size, seed))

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

    @cached_property
    def targets(self) -> data.PaddedTargets:  # type: ignore[override]
        return data.PaddedTargets(self.config.data.max_boxes or 8)

    def check_training_data(self) -> None:
        super().check_training_data()
        options, samples, counts = self.config.data, self.split("train"), self.label_counts.by_sample()
        options.max_boxes = options.max_boxes or int(counts.max() + -counts.max() % 8)
        if counts.max() > options.max_boxes:
            raise PolytrainError(
                f"{data.annotation_of(samples, int(counts.argmax())).name} has {counts.max()} boxes, and data.max_boxes is "
                f"{options.max_boxes}. Raise it, or set it to null to fit the data."
            )
        self._fit_caps(int(counts.max()))
        if not self._is_anchor_free:
            self._check_anchors()

    @property
    def _is_anchor_free(self) -> bool:
        return self.config.model.detector == "anchor-free"

    def _check_anchors(self) -> None:
        if self.config.augment.crop is not None or self.config.augment.mosaic:
            raise PolytrainError(
                "augment.crop and augment.mosaic are for model.detector=anchor-free, and this run trains RetinaNet. Leave "
                "them out, or set that."
            )
        samples, sizes = self.split("train"), []
        for index in range(0, len(samples), 1 + len(samples) // _SAMPLED_IMAGES):
            boxes, _, size = data.boxes_of(samples, index)
            sizes.append(from_corners(boxes)[:, 2:] * np.divide(self._fit.filled(size), size)[::-1])
        every = np.concatenate(sizes)
        poor = anchors.best_fits(every, self._anchors) < self.config.loss.foreground_iou
        if poor.sum() > _MOST_POOR_FITS * len(poor):
            low, high = np.percentile(np.sqrt(every.prod(1)), [5, 95])
            warn(
                f"{poor.mean():.0%} of the boxes fit no anchor well. Most are {low:.0f} to {high:.0f} pixels across in "
                "the network's input. Change model.anchor_sizes, model.anchor_ratios or data.size."
            )

    def _fit_caps(self, most_objects: int) -> None:
        options = self.config.eval
        if most_objects <= options.max_detections:
            return
        if self.is_given("eval.max_detections"):
            warn(
                f"An image has {most_objects} objects, and eval.max_detections is {options.max_detections}. "
                "Raise it to find them all."
            )
            return
        options.max_detections = 100 * math.ceil(1.5 * most_objects / 100)
        if not self.is_given("eval.candidates"):
            options.candidates = 10 * options.max_detections

    @property
    def _fit(self) -> transforms.FitInside:
        return transforms.FitInside(self.config.data.size, self.config.data.stretch)

    @property
    def _anchors(self) -> np.ndarray:
        model = self.config.model
        return np.concatenate(
            anchors.level_anchors(self.config.data.size, model.anchor_sizes, model.anchor_ratios)
        )

    @property
    def _selection(self) -> Selection:
        return Selection(self._fit, self.config.eval.nms_iou, self.config.eval.max_detections)

    @property
    def _shrinking(self) -> Any:  # type: ignore[override]
        return self._largest_factor if self._is_anchor_free and self._is_built_in("transform") else None

    def _largest_factor(self, size: Sequence[int]) -> float:
        return float(np.divide(self._fit.filled(size, self.config.augment.scale[1]), size).max())

    def transform(self, training: bool) -> Transform:
        augment, size = self.config.augment, self.config.data.size
        if not training:
            return transforms.Compose(self._fit, transforms.PadTo(size))
        fit = transforms.FitInside(size, self.config.data.stretch, augment.scale)
        if self._is_anchor_free:
            window = size if augment.crop is None else (augment.crop, augment.crop)
            options = augment.mosaic, augment.foreground, augment.visible, self.targets.max_boxes
            return transforms.Compose(
                Mosaic(self._training_samples, window, fit, *options), augment.transform()
            )
        crop = transforms.RandomCrop(size, augment.foreground, visible=augment.visible)
        return transforms.Compose(fit, crop, augment.transform())

    def network(self) -> nn.Module:
        model, options = self.config.model, self.config.eval
        backbone = model.build(self.config.seed)
        backbone.freeze(model.stages + 1 - model.trainable_stages)
        shared = model.model_dump(include={"pyramid_width", "head_depth", "dropout"})
        shared |= {"candidates": options.candidates, "threshold": options.threshold}
        if self._is_anchor_free:
            return AnchorFreeDetector(backbone, len(self.classes), strides=model.strides, **shared)
        shape = model.model_dump(include={"anchor_sizes", "anchor_ratios", "head_groups"})
        return RetinaNet(backbone, len(self.classes), self.config.data.size, **shape, **shared)

    def loss(self) -> Any:
        options = self.config.loss
        if self._is_anchor_free:
            return AlignedLoss(options.box_weight, options.softmax_weight, self.class_weights)
        matcher = anchors.Matcher(self._anchors, options.background_iou, options.foreground_iou)
        return RetinaLoss(matcher, options.alpha, options.gamma, options.box_weight, self.class_weights)

    def metrics(self) -> dict[str, Metric]:
        options = self.config.eval
        if options.results is not None and options.train_samples:
            raise PolytrainError("eval.results is one file, for the validation data. Set eval.train_samples=0.")
        if (
            options.results is not None
            and (file := Path(options.results)).is_file()
            and not is_results_file(file)
        ):
            raise PolytrainError(
                f"eval.results would replace {file}, which holds no earlier results. Change it."
            )
        metric = DetectorCOCO(
            Truth(self.split, data.annotation_of),
            self.classes,
            selection=self._selection,
            results=None if cluster.detect().rank else options.results,
            category_ids=self.category_ids,
            engine=options.engine,
            limit=max(options.max_detections, 100),
            background=options.background,
        )
        return {"": metric}

    def own_hooks(self, steps_per_epoch: int) -> list[Hook]:
        config, options = self.config, self.config.trackers
        if options.mlperf is None:
            return []
        warmup = durations.to_steps(config.schedule.warmup, steps_per_epoch, "schedule.warmup")
        facts = {
            "seed": config.seed,
            "train_samples": len(self.split("train")),
            "eval_samples": len(self.split("val")),
            "global_batch_size": config.batch_size,
            "gradient_accumulation_steps": config.accumulate,
            "opt_name": config.optimizer.name,
            "opt_weight_decay": config.optimizer.weight_decay,
            "opt_base_learning_rate": config.lr,
            "opt_learning_rate_warmup_epochs": warmup / steps_per_epoch,
            "opt_learning_rate_warmup_factor": config.schedule.warmup_start,
        }
        names = {"division": options.mlperf, "organisation": options.organisation, "platform": options.platform}
        return [
            trackers.MLPerf("retinanet", self.headline, config.stop.target or _MLPERF_TARGET, facts, **names)
        ]

    def draw(self, image: np.ndarray, targets: Tree, outputs: Tree | None = None) -> np.ndarray:
        panels, is_real = {}, targets["labels"] >= 0
        if outputs is not None:
            found = self._selection(outputs["boxes"], outputs["scores"], outputs["labels"], image.shape[:2])
            panels["prediction"] = self._drawn(image, *found)
        panels["truth"] = drawing.boxed(
            image, targets["boxes"][is_real], targets["labels"][is_real], self.shown_classes
        )
        return drawing.panels(panels)

    def _drawn(
        self, image: np.ndarray, boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray
    ) -> np.ndarray:
        shown = scores >= self.config.pictures.threshold
        return drawing.boxed(image, boxes[shown], labels[shown], self.shown_classes, scores[shown])

    def example(self, size: Sequence[int] | None) -> np.ndarray:
        return self.prepare_image(self.blank_image(self.config.data.size))

    def preprocessing(self) -> dict[str, Any]:
        after = {"nms_iou": self.config.eval.nms_iou, "max_detections": self.config.eval.max_detections}
        rule = (
            "Drop the label -1, clip the boxes to the resized image, suppress within each class, and scale them by the "
            "image's sides over the resized ones."
        )
        after |= {"threshold": self.config.eval.threshold, "rule": rule}
        return super().preprocessing() | {"category_ids": self.category_ids, "postprocessing": after}

    def judge(self, targets: Tree, outputs: Tree) -> Judgement:
        size = targets["size"].tolist()
        boxes, scores, labels = self._selection(outputs["boxes"], outputs["scores"], outputs["labels"], size)
        shown, (true_boxes, true_labels, _) = (
            scores >= self.config.pictures.threshold,
            Truth(self.split, data.boxes_of)[int(targets["image"])],
        )
        return mistakes.of_boxes(true_boxes, true_labels, boxes[shown], labels[shown])

    def predict_images(self, trainer: Trainer, images: Sequence[np.ndarray]) -> list[Prediction]:
        def detect(parts: Sequence[np.ndarray]) -> list[Tree]:
            outputs = trainer.predict(np.stack(list(map(self.prepare_image, parts))))
            each = zip(outputs["boxes"], outputs["scores"], outputs["labels"], parts, strict=True)
            return [
                self._selection(boxes, scores, labels, own.shape[:2]) for boxes, scores, labels, own in each
            ]

        side = self.config.predict.tile
        found = (
            detect(images)
            if side is None
            else [in_tiles(own, side, detect, self.config.eval.nms_iou) for own in images]
        )
        return [
            Prediction(labels=labels, names=[self.classes[own] for own in labels], scores=scores, boxes=boxes)
            for boxes, scores, labels in found
        ]

    def write_predictions(self, found: predicting.Found, paths: Sequence[Path], out: Path) -> list[str]:
        """A file's image id is the number that it is named by, as in COCO, if all are. Else they count from 1."""
        results.require_replaceable(out, results.DETECTIONS)
        numbers = {path: int(path.stem) for path in paths if path.stem.isascii() and path.stem.isdigit()}
        is_numbered = len(set(numbers.values())) == len(paths) and not any(map(predicting.is_video, paths))
        every, lines = [], {}
        with predicting.Pictures(paths, out, "boxes") as pictures:
            for number, (image, own) in enumerate(found, 1):
                assert own.boxes is not None
                file = pictures.save(own, self._drawn(image, own.boxes, own.scores, own.labels))
                keys = {"image_id": numbers[own.file] if is_numbered else number, "file_name": str(own.file)}
                keys |= {} if own.frame is None else {"frame": own.frame}
                every.append((keys, Found(from_corners(own.boxes), own.scores, own.labels)))
                shown = (own.scores >= self.config.pictures.threshold).sum()
                told = f"{shown} objects scoring {self.config.pictures.threshold:g} or more"
                lines[own.file] = (
                    f"{own.file}  {told if own.frame is None else f'{own.frame + 1} frames'}  {file}"
                )
        write_results(out / results.DETECTIONS, every, self.category_ids)
        return [*lines.values(), f"All detections: {out / results.DETECTIONS}"]

    def pipeline(self) -> ImagePipeline:
        return Boxes(self.bands, self.config.data.size, self._selection, self.config.eval.threshold)


class OpenImagesRetinaNet(Detection):
    """The recipe `openimages-retinanet`, which trains MLPerf's RetinaNet on a ResNeXt-50 at 800×800 pixels."""

    name = "openimages-retinanet"
    defaults: ClassVar[dict[str, Any]] = {
        "epochs": 8,
        "batch_size": 32,
        "lr": 1e-4,
        "clip_norm": None,
        "data": {"size": [800, 800], "stretch": True},
        "model": {
            "backbone": "resnext50_32x4d",
            "stages": 4,
            "frozen_batch_norm": True,
            "trainable_stages": 3,
            "anchor_sizes": [32, 64, 128, 256, 512],
            "pyramid_width": 256,
            "head_depth": 4,
            "head_groups": 0,
        },
        "augment": {"scale": [1, 1], "brightness": 0, "contrast": 0, "saturation": 0},
        "loss.box_weight": 1.0,
        "optimizer": {"name": "adam", "weight_decay": 0, "backbone_lr_scale": 1},
        "schedule": {"name": "constant", "warmup": "1ep", "warmup_start": 1e-3},
        "eval": {"every": "1ep", "background": True, "nms_iou": 0.5, "average_decay": None},
        "stop.target": _MLPERF_TARGET,
    }
