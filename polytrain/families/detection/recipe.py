"""The recipes `detection` and `openimages-retinanet`."""

from pathlib import Path
from typing import Any, ClassVar

from polytrain import losses, nn, trackers
from polytrain.data import BoxedImages, transforms
from polytrain.data.formats.coco import is_results_file
from polytrain.data.samples import SampleSet, Transform
from polytrain.distributed import cluster
from polytrain.errors import PolytrainError
from polytrain.families.common.lifecycle import Lifecycle
from polytrain.families.common.recipe import Recipe
from polytrain.families.common.samples import Truth
from polytrain.families.detection.aligned_loss import AlignedLoss
from polytrain.families.detection.anchor_free import AnchorFreeDetector
from polytrain.families.detection.anchors import Matcher
from polytrain.families.detection.config import DetectionConfig
from polytrain.families.detection.data import BoxData, annotation_of
from polytrain.families.detection.loss import RetinaLoss
from polytrain.families.detection.mosaic import Mosaic
from polytrain.families.detection.network import RetinaNet
from polytrain.families.detection.planning import DetectionPlanner
from polytrain.families.detection.predicting import BoxPredictor
from polytrain.families.detection.selection import DetectorCOCO
from polytrain.hooks.base import Hook
from polytrain.metrics.base import Metric
from polytrain.trainer import Trainer
from polytrain.utils import durations

_HEADLINE, _MLPERF_TARGET = "val/map", 0.34


class _DetectionLifecycle(Lifecycle):
    config: DetectionConfig

    def start(self, trainer: Trainer) -> None:
        if self.config.is_anchor_free and isinstance(trainer.program.model, RetinaNet):
            raise PolytrainError(
                "network() gives a RetinaNet, and the loss and the augmentation are those of the anchor-free detector. "
                'Add "model.detector": "retinanet" to the defaults of the recipe.'
            )

    def hooks(self, steps_per_epoch: int) -> list[Hook]:
        config, options = self.config, self.config.trackers
        if options.mlperf is None:
            return []
        warmup = durations.to_steps(config.schedule.warmup, steps_per_epoch, "schedule.warmup")
        facts = {
            "seed": config.seed,
            "train_samples": len(self.data.split("train")),
            "eval_samples": len(self.data.split("val")),
            "global_batch_size": config.batch_size,
            "gradient_accumulation_steps": config.accumulate,
            "opt_name": config.optimizer.name,
            "opt_weight_decay": config.optimizer.weight_decay,
            "opt_base_learning_rate": config.lr,
            "opt_learning_rate_warmup_epochs": warmup / steps_per_epoch,
            "opt_learning_rate_warmup_factor": config.schedule.warmup_start,
        }
        names = {"division": options.mlperf, "organisation": options.organisation, "platform": options.platform}
        return [trackers.MLPerf("retinanet", _HEADLINE, config.stop.target or _MLPERF_TARGET, facts, **names)]


class Detection(Recipe):
    """The recipe `detection`, which plans a detector for its data."""

    name = "detection"
    headline = _HEADLINE
    splits = ("train", "val", "test")
    config: DetectionConfig
    data: BoxData
    predictor: BoxPredictor
    Config = DetectionConfig
    Data = BoxData
    Planner = DetectionPlanner
    Predictor = BoxPredictor
    Lifecycle = _DetectionLifecycle
    defaults: ClassVar[dict[str, Any]] = {"effort": "default", "epochs": 8, "batch_size": 4, "clip_norm": 10.0}

    def dataset(self, split: str) -> SampleSet:
        options = self.config.data.model_dump(include={"classes", "images", "remap", "val_share"})
        return BoxedImages(self.data.root, split, **options)

    def transform(self, training: bool) -> Transform:
        augment, size = self.config.augment, self.config.data.size
        if not training:
            return transforms.Compose(self.config.data.fit(), transforms.PadTo(size))
        fit = transforms.FitInside(size, self.config.data.stretch, augment.scale)
        if self.config.is_anchor_free:
            window = size if augment.crop is None else (augment.crop, augment.crop)
            options = augment.mosaic, augment.foreground, augment.visible, self.data.max_boxes
            mosaic = Mosaic(self.data.training_samples, window, fit, *options)
            return transforms.Compose(mosaic, augment.transform())
        crop = transforms.RandomCrop(size, augment.foreground, visible=augment.visible)
        return transforms.Compose(fit, crop, augment.transform())

    def network(self) -> nn.Module:
        model, options = self.config.model, self.config.eval
        backbone = model.partly_frozen(model.build(self.config.seed))
        shared = model.model_dump(include={"pyramid_width", "head_depth", "dropout"})
        shared |= {"candidates": options.candidates, "threshold": options.threshold}
        if self.config.is_anchor_free:
            return AnchorFreeDetector(backbone, len(self.classes), strides=model.strides, **shared)
        shape = model.model_dump(include={"anchor_sizes", "anchor_ratios", "head_groups"})
        return RetinaNet(backbone, len(self.classes), self.config.data.size, **shape, **shared)

    def loss(self) -> losses.Loss:
        options = self.config.loss
        if self.config.is_anchor_free:
            return AlignedLoss(options.box_weight, options.softmax_weight, self.data.class_weights)
        matcher = Matcher(self.config.anchors(), options.background_iou, options.foreground_iou)
        return RetinaLoss(matcher, options.alpha, options.gamma, options.box_weight, self.data.class_weights)

    def metrics(self) -> dict[str, Metric]:
        options = self.config.eval
        if options.results is not None and options.train_samples:
            raise PolytrainError("eval.results is one file, for the validation data. Set eval.train_samples=0.")
        if options.results and (file := Path(options.results)).is_file() and not is_results_file(file):
            raise PolytrainError(
                f"eval.results would replace {file}, which holds no earlier results. Change it."
            )
        metric = DetectorCOCO(
            Truth(self.data.split, annotation_of),
            self.classes,
            selection=self.predictor.selection,
            results=None if cluster.detect().rank else options.results,
            category_ids=self.data.category_ids,
            engine=options.engine,
            limit=max(options.max_detections, 100),
            background=options.background,
        )
        return {"": metric}


class OpenImagesRetinaNet(Detection):
    """The recipe `openimages-retinanet`, which trains MLPerf's RetinaNet on a ResNeXt-50 at 800×800 pixels."""

    name = "openimages-retinanet"
    defaults: ClassVar[dict[str, Any]] = {
        "effort": None,
        "epochs": 8,
        "batch_size": 32,
        "lr": 1e-4,
        "clip_norm": None,
        "data": {"size": [800, 800], "stretch": True},
        "model": {
            "detector": "retinanet",
            "backbone": "resnext50_32x4d",
            "frozen_batch_norm": True,
            "trainable_stages": 3,
            "anchor_sizes": [32, 64, 128, 256, 512],
            "pyramid_width": 256,
            "head_depth": 4,
            "head_groups": 0,
        },
        "augment": {"scale": [1, 1], "brightness": 0, "contrast": 0, "saturation": 0},
        "loss.box_weight": 1.0,
        "optimizer": {"name": "adam", "weight_decay": 0},
        "schedule": {"name": "constant", "warmup": "1ep", "warmup_start": 1e-3},
        "eval": {"background": True, "nms_iou": 0.5},
        "stop.target": _MLPERF_TARGET,
    }
