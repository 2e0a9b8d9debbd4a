"""The recipes `detection` and `openimages-retinanet`."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from polytrain import durations, nn, trackers
from polytrain.data import BoxedImages, read_image, transforms
from polytrain.data.annotations import Found, from_corners
from polytrain.data.coco import write_results
from polytrain.data.samples import Samples, Transform
from polytrain.distributed import cluster
from polytrain.errors import PolytrainError, warn
from polytrain.families import drawing, results
from polytrain.families.detection import anchors, data
from polytrain.families.detection.config import DetectionConfig
from polytrain.families.detection.loss import RetinaLoss
from polytrain.families.detection.network import RetinaNet
from polytrain.families.detection.selection import DetectorCOCO, Selection
from polytrain.families.recipe import Recipe
from polytrain.families.samples import Truth
from polytrain.protocols import Hook, Metric, Trainer
from polytrain.tree import Tree

_MLPERF_TARGET = 0.34
_SAMPLED_IMAGES, _MOST_POOR_FITS = 500, 0.2


class Detection(Recipe):
    name = "detection"
    headline = "val/map"
    Config = DetectionConfig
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
        options, samples, counts = self.config.data, self.split("train"), self.class_counts.sum(1)
        options.max_boxes = options.max_boxes or int(counts.max() + -counts.max() % 8)
        if counts.max() > options.max_boxes:
            raise PolytrainError(
                f"{data.annotation_of(samples, int(counts.argmax())).name} has {counts.max()} boxes, and data.max_boxes is "
                f"{options.max_boxes}. Raise it, or set it to null to fit the data."
            )
        sizes = []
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

    def transform(self, training: bool) -> Transform:
        augment, size = self.config.augment, self.config.data.size
        if not training:
            return transforms.Compose(self._fit, transforms.PadTo(size))
        fit = transforms.FitInside(size, self.config.data.stretch, augment.scale)
        crop = transforms.RandomCrop(size, augment.foreground, visible=augment.visible)
        return transforms.Compose(fit, crop, augment.transform())

    def network(self) -> nn.Module:
        model, options = self.config.model, self.config.eval
        backbone = model.build()
        backbone.freeze(model.stages + 1 - model.trainable_stages)
        shape = model.model_dump(
            include={"anchor_sizes", "anchor_ratios", "pyramid_width", "head_depth", "head_groups", "dropout"}
        )
        limits = {"candidates": options.candidates, "threshold": options.threshold}
        return RetinaNet(backbone, len(self.classes), self.config.data.size, **shape, **limits)

    def loss(self) -> RetinaLoss:
        options = self.config.loss
        matcher = anchors.Matcher(self._anchors, options.background_iou, options.foreground_iou)
        return RetinaLoss(matcher, options.alpha, options.gamma, options.box_weight, self.class_weights)

    def metrics(self) -> dict[str, Metric]:
        options = self.config.eval
        if options.results is not None and options.train_samples:
            raise PolytrainError("eval.results is one file, for the validation data. Set eval.train_samples=0.")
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
            image, targets["boxes"][is_real], targets["labels"][is_real], self.classes
        )
        return drawing.panels(panels)

    def _drawn(
        self, image: np.ndarray, boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray
    ) -> np.ndarray:
        shown = scores >= self.config.pictures.threshold
        return drawing.boxed(image, boxes[shown], labels[shown], self.classes, scores[shown])

    def example(self, size: Sequence[int] | None) -> np.ndarray:
        return self.prepare_image(np.zeros((*self.config.data.size, 3), np.uint8))

    def preprocessing(self) -> dict[str, Any]:
        after = {"nms_iou": self.config.eval.nms_iou, "max_detections": self.config.eval.max_detections}
        return super().preprocessing() | {"category_ids": self.category_ids, "postprocessing": after}

    def predict_files(self, trainer: Trainer, paths: Sequence[Path], out: Path) -> list[str]:
        """A file's image id is the number that it is named by, as in COCO, if all are. Else they count from 1."""
        numbers = [int(path.stem) for path in paths if path.stem.isascii() and path.stem.isdigit()]
        ids = numbers if len(set(numbers)) == len(paths) else range(1, len(paths) + 1)
        every, lines = [], []
        for path, key, stem in zip(paths, ids, results.stems(paths, out, ["-boxes.jpg"]), strict=True):
            image = read_image(path)
            outputs = trainer.predict(self.prepare_image(image)[None])
            boxes, scores, labels = self._selection(
                outputs["boxes"][0], outputs["scores"][0], outputs["labels"][0], image.shape[:2]
            )
            results.save_picture(out / f"{stem}-boxes.jpg", self._drawn(image, boxes, scores, labels))
            every.append(
                ({"image_id": key, "file_name": str(path)}, Found(from_corners(boxes), scores, labels))
            )
            lines.append(
                f"{path}  {(scores >= self.config.pictures.threshold).sum()} objects  {out / stem}-boxes.jpg"
            )
        write_results(out / "detections.json", every, self.category_ids)
        return [*lines, f"All detections: {out / 'detections.json'}"]


class OpenImagesRetinaNet(Detection):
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
