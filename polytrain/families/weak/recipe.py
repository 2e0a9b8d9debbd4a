"""The recipes `weak-segmentation` and `voc-weak`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from polytrain import nn
from polytrain.data import Sample, TaggedImages, transforms
from polytrain.data.samples import Samples, Transform
from polytrain.data.transforms.images import resize
from polytrain.families.common import drawing, mistakes, predicting, synthetic
from polytrain.families.common.end_to_end import ImagePipeline
from polytrain.families.common.mistakes import Judgement
from polytrain.families.common.predicting import Found, Prediction
from polytrain.families.common.recipe import Recipe
from polytrain.families.common.samples import Truth, View
from polytrain.families.weak.config import WeakConfig
from polytrain.families.weak.end_to_end import Mask
from polytrain.families.weak.loss import WeakLoss
from polytrain.families.weak.network import CLASSIFY, MASKS, SingleStage
from polytrain.families.weak.planning import PLANNER
from polytrain.families.weak.refinement import Confidence, Refinement, pseudo_masks
from polytrain.families.weak.scoring import MaskMaker, MaskScores, TagPrecision
from polytrain.metrics.base import Metric
from polytrain.state import Trainer
from polytrain.utils.durations import Duration
from polytrain.utils.tree import Tree


class WeakSegmentation(Recipe):
    """The recipe `weak-segmentation`, which learns masks from image labels alone, on a ResNet-18."""

    name = "weak-segmentation"
    headline = "val/miou"
    best, best_phase = "val/loss", MASKS
    splits = ("train", "val", "test")
    unstable_outputs = ("sure",)
    Config = WeakConfig
    _planner = PLANNER
    defaults: ClassVar[dict[str, Any]] = {
        "epochs": 6,
        "batch_size": 8,
        "lr": 2e-3,
        "model": {"stages": 3, "output_stride": 16, "frozen_batch_norm": True, "dropout": 0.1},
        "optimizer.backbone_lr_scale": 0.05,
        "schedule.warmup": "0.3ep",
        "eval.every": "3ep",
    }

    def dataset(self, split: str) -> Any:
        data = self.config.data
        options = data.model_dump(include={"classes", "from_masks", "ignore_index"})
        if split == "train":
            return TaggedImages(self.root, data.train_split, sbd=data.sbd, **options)
        if split == "test" and not TaggedImages.has_split(self.root, split):
            return Samples([], [])
        return TaggedImages(self.root, data.val_split if split == "val" else split, **options)

    def synthetic(self, size: int, seed: int) -> Samples:
        rng, side = np.random.default_rng(seed), self.config.data.size
        scenes = [synthetic.scene(rng, (side, side), [1 + number % 3]) for number in range(size)]
        tagged = [own._replace(label=np.setdiff1d(np.asarray(own.mask), [0])) for own in scenes]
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

    def transform(self, training: bool) -> Transform:
        size, augment = self.config.data.size, self.config.augment
        if not training:
            return transforms.Resize(size)
        return transforms.Compose(transforms.RandomResizedCrop(size, augment.area), augment.transform())

    def labels_of(self, sample: Sample) -> np.ndarray:
        return np.asarray(sample.label)

    def targets(self, sample: Sample) -> Tree:
        tags = np.zeros(len(self.classes))
        tags[[0, *np.ravel(self.labels_of(sample)).tolist()]] = 1
        return {"tags": tags, "image": np.array((sample.origin or [0])[0])}

    def phases(self) -> dict[str, Duration]:
        return {CLASSIFY: 0, MASKS: self.config.masks.start}

    def network(self) -> nn.Module:
        model, masks = self.config.model, self.config.masks
        backbone = model.build(self.config.seed)
        backbone.freeze(model.stages + 1 - model.trainable_stages)
        keys = {"decoder_width", "skip_width", "rates", "gate", "dropout", "focal_power", "focal_offset"}
        return SingleStage(
            backbone,
            len(self.classes),
            **model.model_dump(include=keys),
            refinement=Refinement(tuple(masks.dilations), masks.iterations),
            confidence=Confidence(masks.foreground, masks.background, masks.floor),
        )

    def loss(self) -> WeakLoss:
        return WeakLoss(self.config.loss.mask_weight, self.class_weights)

    @property
    def _masks(self) -> MaskMaker:
        return MaskMaker(self.config.eval.threshold, self.config.eval.background_power)

    def metrics(self) -> dict[str, Metric]:
        masks = MaskScores(Truth(self.split, _mask), self._masks, self.classes, self.config.data.ignore_index)
        return {"": masks, "tags": TagPrecision(self.classes[1:])}

    def draw(self, image: np.ndarray, targets: Tree, outputs: Tree | None = None) -> np.ndarray:
        panels = {", ".join(self.shown_classes[label] for label in np.flatnonzero(targets["tags"])[1:]): image}
        if outputs is not None:
            raw = np.exp(outputs["logits"] - np.logaddexp.reduce(outputs["logits"], -1, keepdims=True))
            for title, masks in (("class maps", raw), ("refined maps", outputs["refined"])):
                panels[title] = drawing.tinted(image, self._masks(masks, outputs["scores"], image.shape))
            pseudo = pseudo_masks(outputs["sure"][None], targets["tags"][None], np)[0]
            small = Sample(
                image[: len(pseudo), : pseudo.shape[1]], mask=np.where(pseudo.any(-1), pseudo.argmax(-1), 255)
            )
            panels["pseudo mask"] = drawing.tinted(image, np.asarray(resize(small, *image.shape[:2]).mask))
        return drawing.panels(panels)

    def judge(self, targets: Tree, outputs: Tree) -> Judgement:
        if (truth := Truth(self.split, _mask)[int(targets["image"])]) is None:
            error = np.abs(predicting.sigmoid(outputs["scores"]) - targets["tags"][1:]).max()
            return Judgement(float(error), "no mask")
        found = self._masks(outputs["refined"], outputs["scores"], truth.shape)
        return mistakes.of_mask(truth, found, self.config.data.ignore_index)

    def predict_images(self, trainer: Trainer, images: Sequence[np.ndarray]) -> list[Prediction]:
        outputs = trainer.predict(np.stack(list(map(self.prepare_image, images))))
        each = zip(outputs["refined"], outputs["scores"], images, strict=True)
        return [Prediction(mask=self._masks(maps, scores, image.shape)) for maps, scores, image in each]

    def write_predictions(self, found: Found, paths: Sequence[Path], out: Path) -> list[str]:
        return predicting.write_masks(found, paths, out)

    def preprocessing(self) -> dict[str, Any]:
        rule = (
            "Resize `refined` to the image, bilinearly. Raise its first map to `background_power`, drop each class whose "
            "sigmoid of `scores` is not above `threshold`, and take the largest map at each pixel."
        )
        return super().preprocessing() | {"postprocessing": {**vars(self._masks), "rule": rule}}

    def pipeline(self) -> ImagePipeline:
        return Mask(self.bands, self.config.data.size, self._masks, len(self.classes))


def _mask(samples: View, index: int) -> np.ndarray | None:
    return samples.mask(index) if hasattr(samples, "mask") else samples[index].mask


class VOCWeak(WeakSegmentation):
    """The recipe `voc-weak`, which learns masks from the image labels of Pascal VOC 2012 and SBD, on a
    ResNet-101.
    """

    name = "voc-weak"
    defaults: ClassVar[dict[str, Any]] = {
        "epochs": 24,
        "batch_size": 16,
        "lr": 1e-3,
        "data": {"size": 321, "from_masks": True},
        "model": {
            "backbone": "resnet101",
            "stages": 4,
            "output_stride": 8,
            "frozen_batch_norm": True,
            "trainable_stages": 4,
            "decoder_width": 256,
            "skip_width": 48,
            "rates": [12, 24, 36],
            "focal_power": 3,
            "focal_offset": 0.01,
        },
        "masks": {
            "start": "5ep",
            "dilations": [1, 2, 4, 8, 12, 24],
            "iterations": 10,
            "foreground": 0.6,
            "background": 0.7,
        },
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
        "schedule": {"name": "constant", "warmup": 0},
        "eval": {"every": "1ep", "threshold": 0.1, "background_power": 3},
    }
