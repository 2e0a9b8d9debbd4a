"""The recipes `weak-segmentation` and `voc-weak`."""

from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from polytrain import nn
from polytrain.data import Sample, TaggedImages, transforms
from polytrain.data.samples import Samples, SampleSet, Transform
from polytrain.families.common import synthetic
from polytrain.families.common.data import ImageData
from polytrain.families.common.lifecycle import Lifecycle
from polytrain.families.common.recipe import Recipe
from polytrain.families.weak.config import WeakConfig
from polytrain.families.weak.loss import WeakLoss
from polytrain.families.weak.network import CLASSIFY, MASKS, SingleStage
from polytrain.families.weak.planning import WeakPlanner
from polytrain.families.weak.predicting import WeakPredictor
from polytrain.families.weak.refinement import Refinement, Thresholds
from polytrain.families.weak.scoring import MaskScores, TagPrecision
from polytrain.metrics.base import Metric
from polytrain.utils.durations import Duration
from polytrain.utils.tree import Tree


class _TagData(ImageData):
    config: WeakConfig

    def synthetic(self, size: int, seed: int) -> Samples:
        rng, side = np.random.default_rng(seed), self.config.data.size
        scenes = [synthetic.scene(rng, (side, side), [1 + number % 3]) for number in range(size)]
        tagged = [scene._replace(label=np.setdiff1d(np.asarray(scene.mask), [0])) for scene in scenes]
        return Samples(tagged, synthetic.CLASSES)

    def write_synthetic(self, folder: Path, size: int) -> None:
        (folder / "ImageSets/Main").mkdir(parents=True, exist_ok=True)
        for seed, split in enumerate(("train", "val")):
            samples = self.synthetic(size, seed)
            names = synthetic.write_voc(folder, split, samples)
            for label, name in enumerate(samples.classes[1:], 1):
                flags = [1 if label in np.asarray(sample.label) else -1 for sample in samples]
                lines = (f"{image} {flag}\n" for image, flag in zip(names, flags, strict=True))
                (folder / f"ImageSets/Main/{name}_{split}.txt").write_text("".join(lines))

    def labels_of(self, sample: Sample) -> np.ndarray:
        return np.asarray(sample.label)

    def targets(self, sample: Sample) -> Tree:
        tags = np.zeros(len(self.classes))
        tags[[0, *np.ravel(self.labels_of(sample)).tolist()]] = 1
        return {"tags": tags, "image": np.array((sample.origin or [0])[0])}


class _TwoPhases(Lifecycle):
    config: WeakConfig
    best, best_phase = "val/loss", MASKS

    def phases(self) -> dict[str, Duration]:
        return {CLASSIFY: 0, MASKS: self.config.masks.start}


class WeakSegmentation(Recipe):
    """The recipe `weak-segmentation`, which learns masks from image labels alone, on a ResNet-18."""

    name = "weak-segmentation"
    headline = "val/miou"
    splits = ("train", "val", "test")
    config: WeakConfig
    predictor: WeakPredictor
    Config = WeakConfig
    Data = _TagData
    Planner = WeakPlanner
    Predictor = WeakPredictor
    Lifecycle = _TwoPhases
    defaults: ClassVar[dict[str, Any]] = {
        "effort": "default",
        "epochs": 6,
        "batch_size": 8,
        "model": {"stages": 3, "trainable_stages": 2, "output_stride": 16, "frozen_batch_norm": True},
        "model.dropout": 0.1,
        "optimizer.backbone_lr_scale": 0.05,
    }

    def dataset(self, split: str) -> SampleSet:
        data = self.config.data
        options = data.model_dump(include={"classes", "from_masks", "ignore_index"})
        if split == "train":
            return TaggedImages(self.data.root, data.train_split, sbd=data.sbd, **options)
        if split == "test" and not TaggedImages.has_split(self.data.root, split):
            return Samples([], [])
        return TaggedImages(self.data.root, data.val_split if split == "val" else split, **options)

    def transform(self, training: bool) -> Transform:
        size, augment = self.config.data.size, self.config.augment
        if not training:
            return transforms.Resize(size)
        return transforms.Compose(transforms.RandomResizedCrop(size, augment.area), augment.transform())

    def network(self) -> nn.Module:
        model, masks = self.config.model, self.config.masks
        keys = {"decoder_width", "skip_width", "rates", "gate", "dropout", "focal_power", "focal_offset"}
        return SingleStage(
            model.partly_frozen(model.build(self.config.seed)),
            len(self.classes),
            **model.model_dump(include=keys),
            refinement=Refinement(tuple(masks.dilations), masks.iterations),
            confidence=Thresholds(masks.foreground, masks.background, masks.floor),
        )

    def loss(self) -> WeakLoss:
        return WeakLoss(self.config.loss.mask_weight, self.data.class_weights)

    def metrics(self) -> dict[str, Metric]:
        masks = MaskScores(self.data, self.predictor.masks, self.config.data.ignore_index)
        return {"": masks, "tags": TagPrecision(self.classes[1:])}


class VOCWeak(WeakSegmentation):
    """The recipe `voc-weak`, which learns masks from the image labels of Pascal VOC 2012 and SBD, on a
    ResNet-101.
    """

    name = "voc-weak"
    defaults: ClassVar[dict[str, Any]] = {
        "effort": None,
        "epochs": 24,
        "batch_size": 16,
        "lr": 1e-3,
        "data": {"size": 321, "from_masks": True},
        "model": {
            "backbone": "resnet101",
            "stages": 4,
            "output_stride": 8,
            "trainable_stages": 4,
            "decoder_width": 256,
            "skip_width": 48,
            "rates": [12, 24, 36],
        },
        "masks": {"start": "5ep", "dilations": [1, 2, 4, 8, 12, 24]},
        "augment.area": [0.9, 1.0],
        "loss.mask_weight": 1,
        "optimizer": {
            "name": "sgd",
            "weight_decay": 5e-4,
            "groups": [
                {"pattern": "backbone.*", "milestones": ["10ep", "15ep", "20ep"], "gamma": 0.5},
                {"pattern": "*.bias", "lr_scale": 20, "weight_decay": 0},
                {"pattern": "*.weight", "lr_scale": 10},
            ],
        },
        "schedule.name": "constant",
    }
