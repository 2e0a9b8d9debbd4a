"""The recipes `segmentation` and `voc-deeplabv3`."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from polytrain import metrics, nn
from polytrain.data import MaskedImages, OutlinedImages, VOCSegmentation, transforms
from polytrain.data.datasets.masked_images import NoMasks
from polytrain.data.formats.annotation_files import has_ade20k_objects
from polytrain.data.samples import Samples, SampleSet, Transform
from polytrain.families.common import synthetic
from polytrain.families.common.data import ImageData
from polytrain.families.common.recipe import Recipe
from polytrain.families.common.samples import Tiled, View
from polytrain.families.segmentation.config import SegmentationConfig
from polytrain.families.segmentation.network import DeepLabV3
from polytrain.families.segmentation.planning import SegmentationPlanner
from polytrain.families.segmentation.predicting import SegmentationPredictor
from polytrain.families.segmentation.pyramid import PyramidSegmenter
from polytrain.metrics.base import Metric


class SegmentationData(ImageData):
    config: SegmentationConfig

    def synthetic(self, size: int, seed: int) -> Samples:
        rng, side = np.random.default_rng(seed), self.config.augment.crop
        shape = side, side + side // 4
        scenes = [synthetic.scene(rng, shape, rng.integers(1, 4, 2).tolist()) for _ in range(size)]
        return Samples(scenes, synthetic.CLASSES)

    def write_synthetic(self, folder: Path, size: int) -> None:
        for seed, split in enumerate(("train", "val")):
            synthetic.write_voc(folder, split, self.synthetic(size, seed))

    def for_scoring(self, samples: View) -> View | Tiled:
        side = self.config.eval.tile
        return samples if side is None or not hasattr(samples, "image_size") else Tiled(samples, side)

    @property
    def ignore_index(self) -> int:
        return self.config.data.ignore_index

    @property
    def scales_crops(self) -> bool:
        """Whether `model.input_scale` is applied to training images ahead of the network, which saves time."""
        return self.config.model.decoder == "pyramid" and self.overridden <= {"dataset"}

    def shrink_factor(self, size: Sequence[int]) -> float | None:
        return self.config.model.input_scale if self.scales_crops else None


class Segmentation(Recipe):
    """The recipe `segmentation`, which plans a network that gives each pixel a class."""

    name = "segmentation"
    headline = "val/miou"
    splits = ("train", "val", "test")
    config: SegmentationConfig
    data: SegmentationData
    Config = SegmentationConfig
    Data = SegmentationData
    Planner = SegmentationPlanner
    Predictor = SegmentationPredictor
    defaults: ClassVar[dict[str, Any]] = {
        "effort": "default",
        "epochs": 8,
        "batch_size": 4,
        "loss.balance": 0.4,
        "schedule.name": "polynomial",
        "eval": {"batch_size": 4, "train_samples": 16},
    }

    def dataset(self, split: str) -> SampleSet:
        data, root, colours = self.config.data, Path(self.data.root), None
        if data.colours is not None:
            colours = {colour: label for label, colour in enumerate(data.colours)}
            colours |= dict.fromkeys(data.ignore_colours, data.ignore_index)
        options = data.model_dump(include={"classes", "ignore_index", "remap"})
        is_annotated = root.is_file() and root.suffix.lower() not in (".csv", ".tsv")
        if not is_annotated and (data.format == "masks" or not (data.format or has_ade20k_objects(root))):
            if data.sbd is not None or VOCSegmentation.has_lists(root, [data.train_split, data.val_split]):
                if split == "test" and not VOCSegmentation.has_masks(root, split):
                    return Samples([], [])
                listed = {"train": data.train_split, "val": data.val_split}.get(split, split)
                sbd = data.sbd if split == "train" else None
                return VOCSegmentation(root, listed, sbd=sbd, colours=colours, **options)
            with suppress(*() if data.format else (NoMasks,)):
                return MaskedImages(root, split, val_share=data.val_share, colours=colours, **options)
        return OutlinedImages(root, split, images=data.images, val_share=data.val_share, **options)

    def transform(self, training: bool) -> Transform:
        augment = self.config.augment
        if not training:
            # Few distinct sizes mean few traces, and batches of more than one.
            return transforms.PadToMultiple(self.config.data.pad_to_multiple, self.data.ignore_index)
        background = 0 if self.classes[0].strip("_").lower() == "background" else None
        crop = transforms.RandomCrop(augment.crop, augment.foreground, background, self.data.ignore_index)
        # Images that the network shrinks have been shrunk already.
        factor = max(self.config.model.input_scale, 1) if self.data.scales_crops else 1
        scale = transforms.RandomScale(*(factor * bound for bound in augment.scale))
        return transforms.Compose(scale, crop, augment.transform())

    def network(self) -> nn.Module:
        model = self.config.model
        backbone, classes = model.partly_frozen(model.build(self.config.seed)), len(self.classes)
        shared = model.model_dump(include={"head_width", "dropout", "input_scale"})
        if model.decoder == "pyramid":
            return PyramidSegmenter(backbone, classes, **shared, takes_scaled_crops=self.data.scales_crops)
        shape = model.model_dump(include={"aspp_width", "rates", "pool_norm", "skip_width"})
        return DeepLabV3(backbone, classes, **shared, **shape)

    def metrics(self) -> dict[str, Metric]:
        return {"": metrics.ConfusionMatrix(self.classes, ignore_index=self.data.ignore_index)}


class VOCDeepLabV3(Segmentation):
    """The recipe `voc-deeplabv3`, which trains DeepLabV3 on a ResNet-101 for Pascal VOC 2012 and SBD."""

    name = "voc-deeplabv3"
    defaults: ClassVar[dict[str, Any]] = {
        "effort": None,
        "epochs": 45,
        "batch_size": 16,
        "lr": 0.07,
        "data.pad_to_multiple": 64,
        "model": {
            "backbone": "resnet101",
            "decoder": "aspp",
            "output_stride": 16,
            "aspp_width": 256,
            "rates": [6, 12, 18],
            "pool_norm": True,
            "skip_width": 0,
            "head_width": 256,
            "dropout": 0.5,
        },
        "augment": {"crop": 513, "scale": [0.5, 2.0], "foreground": 0.0},
        "loss.balance": 0.0,
        "optimizer": {"name": "sgd", "weight_decay": 1e-4, "backbone_lr_scale": 0.1},
        "eval.train_samples": 200,
    }
