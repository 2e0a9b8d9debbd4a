"""The recipes `segmentation` and `voc-deeplabv3`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from polytrain import metrics, nn
from polytrain.data import MaskedImages, VOCSegmentation, read_image, transforms
from polytrain.data.samples import Samples, Transform
from polytrain.families import config, drawing, results, synthetic
from polytrain.families.recipe import Recipe
from polytrain.families.segmentation.network import DeepLabV3
from polytrain.protocols import Metric, Trainer

_Byte = Annotated[int, Field(ge=0, le=255)]
_Colour = tuple[_Byte, _Byte, _Byte]


class _Data(config.Data):
    sbd: str | None = None
    train_split: str = "train"
    val_split: str = "val"
    ignore_index: config.Natural = 255
    colours: list[_Colour] | None = None
    ignore_colours: list[_Colour] = Field(default_factory=list)
    remap: dict[config.Natural, config.Natural] | None = None
    val_share: config.Fraction = 0.2
    pad_to_multiple: config.Count = 16


class _Model(config.Backbone):
    aspp_width: config.Count = 64
    rates: list[config.Count] = Field(default_factory=lambda: [2, 4, 6])
    pool_norm: bool = False
    skip_width: config.Natural = 32
    head_width: config.Count = 48
    input_scale: config.Positive = 1.0


class _Augment(config.Augment):
    crop: config.Count = 160
    scale: config.Range = (0.9, 1.4)
    foreground: config.Chance = 0.5


class SegmentationConfig(config.Config):
    data: _Data = Field(default_factory=_Data)
    model: _Model = Field(default_factory=_Model)
    augment: _Augment = Field(default_factory=_Augment)


class Segmentation(Recipe):
    name = "segmentation"
    headline = "val/miou"
    Config = SegmentationConfig
    defaults: ClassVar[dict[str, Any]] = {
        "epochs": 8,
        "batch_size": 6,
        "lr": 3e-3,
        "model.stages": 3,
        "loss.balance": 0.4,
        "optimizer.backbone_lr_scale": 0.6,
        "schedule.name": "polynomial",
        "schedule.warmup": "0.5ep",
        "eval.every": "4ep",
        "eval.batch_size": 4,
        "eval.train_samples": 16,
    }

    @property
    def ignore_index(self) -> int:  # type: ignore[override]
        return self.config.data.ignore_index

    def dataset(self, split: str) -> Any:
        data, colours = self.config.data, None
        if data.colours is not None:
            colours = {colour: label for label, colour in enumerate(data.colours)}
            colours |= dict.fromkeys(data.ignore_colours, self.ignore_index)
        options = {"colours": colours, **data.model_dump(include={"classes", "ignore_index", "remap"})}
        if not VOCSegmentation.has_lists(self.root, [data.train_split, data.val_split]) and data.sbd is None:
            return MaskedImages(self.root, split, val_share=data.val_share, **options)
        if split == "train":
            return VOCSegmentation(self.root, data.train_split, sbd=data.sbd, **options)
        return VOCSegmentation(self.root, data.val_split, **options)

    def synthetic(self, size: int, seed: int) -> Samples:
        rng, side = np.random.default_rng(seed), self.config.augment.crop
        scenes = [
            synthetic.scene(rng, (side, side + side // 4), rng.integers(1, 4, 2).tolist()) for _ in range(size)
        ]
        return Samples(scenes, synthetic.CLASSES)

    def write_synthetic(self, folder: Path, size: int) -> None:
        for seed, split in enumerate(("train", "val")):
            synthetic.write_voc(folder, split, self.synthetic(size, seed))

    def transform(self, training: bool) -> Transform:
        augment = self.config.augment
        if not training:
            # Few distinct sizes mean few traces, and batches of more than one.
            return transforms.PadToMultiple(self.config.data.pad_to_multiple, self.ignore_index)
        background = 0 if self.classes[0].strip("_").lower() == "background" else None
        crop = transforms.RandomCrop(augment.crop, augment.foreground, background, self.ignore_index)
        return transforms.Compose(transforms.RandomScale(*augment.scale), crop, augment.transform())

    def network(self) -> nn.Module:
        model = self.config.model
        options = model.model_dump(exclude=set(config.Backbone.model_fields) - {"dropout"})
        return DeepLabV3(model.build(), len(self.classes), **options)

    def metrics(self) -> dict[str, Metric]:
        return {"": metrics.ConfusionMatrix(self.classes, ignore_index=self.ignore_index)}

    def draw(self, image: np.ndarray, targets: np.ndarray, outputs: np.ndarray | None = None) -> np.ndarray:
        panels = {"image": image}
        if outputs is not None:
            panels["prediction"] = drawing.tinted(image, outputs.argmax(-1))
        panels["truth"] = drawing.tinted(image, targets)
        return drawing.panels(panels)

    def predict_files(self, trainer: Trainer, paths: Sequence[Path], out: Path) -> list[str]:
        lines = []
        for path, stem in zip(paths, results.stems(paths, out, results.MASK_ENDINGS), strict=True):
            image = read_image(path)
            logits = trainer.predict(self.prepare_image(image)[None])[0]
            mask = logits[: image.shape[0], : image.shape[1]].argmax(-1)
            lines.append(f"{path}  {results.save_mask_and_overlay(out, stem, image, mask)}")
        return lines


class VOCDeepLabV3(Segmentation):
    name = "voc-deeplabv3"
    defaults: ClassVar[dict[str, Any]] = {
        "epochs": 45,
        "batch_size": 16,
        "lr": 0.07,
        "data.pad_to_multiple": 64,
        "model": {
            "backbone": "resnet101",
            "stages": 4,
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
        "schedule.warmup": 0,
        "eval": {"every": "1ep", "train_samples": 200},
    }
