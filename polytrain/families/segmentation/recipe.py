"""The recipes `segmentation` and `voc-deeplabv3`."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from polytrain import metrics, nn
from polytrain.data import MaskedImages, OutlinedImages, VOCSegmentation, transforms
from polytrain.data.datasets.masked_images import NoMasks
from polytrain.data.formats.finding import has_ade20k_objects
from polytrain.data.samples import Samples, Transform
from polytrain.families.common import config, drawing, mistakes, predicting, synthetic
from polytrain.families.common.end_to_end import ImagePipeline
from polytrain.families.common.mistakes import Judgement
from polytrain.families.common.predicting import Found, Prediction
from polytrain.families.common.recipe import Recipe
from polytrain.families.common.samples import View
from polytrain.families.common.tiles import Tiled, tiles
from polytrain.families.segmentation.end_to_end import Mask
from polytrain.families.segmentation.network import DeepLabV3
from polytrain.families.segmentation.planning import PLANNER
from polytrain.families.segmentation.pyramid import PyramidSegmenter
from polytrain.metrics.base import Metric
from polytrain.state import Trainer

_Byte = Annotated[int, Field(ge=0, le=255)]
_Colour = tuple[_Byte, _Byte, _Byte]


class _Data(config.Images):
    sbd: str | None = None
    """The folder of SBD, whose images and masks are added to training, except those in VOC's validation split.
    """
    train_split: str = "train"
    """The name of the list of training images in `ImageSets/Segmentation/`, without `.txt`."""
    val_split: str = "val"
    """The name of the list of validation images in `ImageSets/Segmentation/`, without `.txt`."""
    images: str | None = None
    """The folder of the images that polygons belong to, if they are not below `data.root`."""
    ignore_index: config.Natural = 255
    """The label of pixels that count neither in the loss nor in the scores."""
    colours: list[_Colour] | None = None
    """The RGB colour of each class, in the order of their labels, for colour masks that have no legend."""
    ignore_colours: list[_Colour] = Field(default_factory=list)
    """The RGB colours of pixels to ignore, when `data.colours` is given."""
    remap: dict[config.Natural, config.Natural] | None = None
    """Labels to change as masks are read, such as `{100: 1, 200: 2}`."""
    val_share: config.Fraction = 0.2
    """The share of the images that is held out for validation when the files make no split."""
    pad_to_multiple: config.Count = 16
    """Evaluation pads each side of an image to a multiple of this, so that there are few distinct sizes. The
    padding is not scored.
    """


class _Model(config.PartlyTrainedBackbone):
    decoder: Literal["pyramid", "aspp"] = "aspp"
    """What follows the backbone: a feature `pyramid`, which a plan chooses, or DeepLabV3's `aspp`."""
    aspp_width: config.Count = 64
    """The number of channels in each branch of the atrous spatial pyramid pooling (ASPP)."""
    rates: list[config.Count] = Field(default_factory=lambda: [2, 4, 6])
    """The dilation rates of the ASPP, which has a 3x3 branch for each."""
    pool_norm: bool = False
    """Whether the ASPP's pooled branch has batch norm. It sees one value for each sample, so small batches do
    better without.
    """
    skip_width: config.Natural = 32
    """The number of channels that the decoder takes from the backbone's first stage, as in DeepLabV3+. With 0,
    the network is plain DeepLabV3.
    """
    head_width: config.Count = 48
    """The number of channels in the last convolution before the classifier."""
    input_scale: config.Positive = 1.0
    """The factor by which the network resizes its input, which makes large images cheaper. Its output has the
    original size.
    """


class _Augment(config.Augment):
    crop: config.Count = 160
    """The side of the square crop that is trained on, in pixels. With the `pyramid` decoder, these are the pixels after
    `model.input_scale`.
    """
    scale: config.Range = (0.9, 1.4)
    """The smallest and the largest factor by which an image is resized before it is cropped."""
    foreground: config.Chance = 0.5
    """The share of crops that are placed on one of the image's classes. The class is drawn evenly, which
    favours small ones.
    """


class _Evaluation(config.Evaluation):
    tile: Annotated[config.Count, Field(ge=64)] | None = 2048
    """An image with more pixels than a square of this side is scored and predicted in tiles, which bounds the memory.
    With `null`, each is taken whole.
    """


class SegmentationConfig(config.Config):
    data: _Data = Field(default_factory=_Data)
    model: _Model = Field(default_factory=_Model)
    augment: _Augment = Field(default_factory=_Augment)
    eval: _Evaluation = Field(default_factory=_Evaluation)


class Segmentation(Recipe):
    """The recipe `segmentation`, which plans a network for its data. Without a plan, it trains a small DeepLabV3+."""

    name = "segmentation"
    headline = "val/miou"
    splits = ("train", "val", "test")
    Config = SegmentationConfig
    _planner = PLANNER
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
        given = Path(self.root)
        is_annotated = given.is_file() and given.suffix.lower() not in (".csv", ".tsv")
        if (
            is_annotated
            or data.format not in (None, "masks")
            or (not data.format and has_ade20k_objects(given))
        ):
            return self._outlined(split)
        if not VOCSegmentation.has_lists(self.root, [data.train_split, data.val_split]) and data.sbd is None:
            with suppress(*() if data.format else (NoMasks,)):
                return MaskedImages(self.root, split, val_share=data.val_share, **options)
            return self._outlined(split)
        if split == "train":
            return VOCSegmentation(self.root, data.train_split, sbd=data.sbd, **options)
        if split == "test" and not VOCSegmentation.has_masks(self.root, split):
            return Samples([], [])
        return VOCSegmentation(self.root, data.val_split if split == "val" else split, **options)

    def _outlined(self, split: str) -> OutlinedImages:
        keys = {"classes", "images", "ignore_index", "remap", "val_share"}
        return OutlinedImages(self.root, split, **self.config.data.model_dump(include=keys))

    def for_scoring(self, samples: View) -> Any:
        side = self.config.eval.tile
        return samples if side is None or not hasattr(samples, "image_size") else Tiled(samples, side)

    def synthetic(self, size: int, seed: int) -> Samples:
        rng, side = np.random.default_rng(seed), self.config.augment.crop
        scenes = [
            synthetic.scene(rng, (side, side + side // 4), rng.integers(1, 4, 2).tolist()) for _ in range(size)
        ]
        return Samples(scenes, synthetic.CLASSES)

    def write_synthetic(self, folder: Path, size: int) -> None:
        for seed, split in enumerate(("train", "val")):
            synthetic.write_voc(folder, split, self.synthetic(size, seed))

    @property
    def _scales_crops(self) -> bool:
        return self.config.model.decoder == "pyramid" and self._is_built_in("network", "transform")

    @property
    def _shrinking(self) -> Any:  # type: ignore[override]
        return self._input_scale if self._scales_crops else None

    def _input_scale(self, size: Sequence[int]) -> float:
        return self.config.model.input_scale

    def transform(self, training: bool) -> Transform:
        augment = self.config.augment
        if not training:
            # Few distinct sizes mean few traces, and batches of more than one.
            return transforms.PadToMultiple(self.config.data.pad_to_multiple, self.ignore_index)
        background = 0 if self.classes[0].strip("_").lower() == "background" else None
        crop = transforms.RandomCrop(augment.crop, augment.foreground, background, self.ignore_index)
        # Images that the network shrinks have been shrunk already.
        factor = max(self.config.model.input_scale, 1) if self._scales_crops else 1
        return transforms.Compose(
            transforms.RandomScale(*(factor * own for own in augment.scale)), crop, augment.transform()
        )

    def network(self) -> nn.Module:
        model = self.config.model
        backbone, classes = model.partly_frozen(model.build(self.config.seed)), len(self.classes)
        shared = model.model_dump(include={"head_width", "dropout", "input_scale"})
        if model.decoder == "pyramid":
            return PyramidSegmenter(backbone, classes, **shared, takes_scaled_crops=self._scales_crops)
        return DeepLabV3(
            backbone,
            classes,
            **shared,
            **model.model_dump(include={"aspp_width", "rates", "pool_norm", "skip_width"}),
        )

    def metrics(self) -> dict[str, Metric]:
        return {"": metrics.ConfusionMatrix(self.classes, ignore_index=self.ignore_index)}

    def draw(self, image: np.ndarray, targets: np.ndarray, outputs: np.ndarray | None = None) -> np.ndarray:
        panels = {"image": image}
        if outputs is not None:
            panels["prediction"] = drawing.tinted(image, outputs.argmax(-1))
        panels["truth"] = drawing.tinted(image, targets)
        return drawing.panels(panels)

    def judge(self, targets: np.ndarray, outputs: np.ndarray) -> Judgement:
        return mistakes.of_mask(targets, outputs.argmax(-1), self.ignore_index)

    def predict_images(self, trainer: Trainer, images: Sequence[np.ndarray]) -> list[Prediction]:
        def mask_of(image: np.ndarray) -> np.ndarray:
            mask, side = (
                np.zeros(image.shape[:2], np.min_scalar_type(len(self.classes) - 1)),
                self.config.eval.tile,
            )
            # A tile's edge lacks context, so it is seen and not used.
            for tile in tiles(mask.shape, side, (side or 0) // 16):
                logits = trainer.predict(self.prepare_image(image[tile.outer])[None])[0]
                mask[tile.inner] = logits[tile.within].argmax(-1)
            return mask

        return [Prediction(mask=mask_of(image)) for image in images]

    def write_predictions(self, found: Found, paths: Sequence[Path], out: Path) -> list[str]:
        return predicting.write_masks(found, paths, out)

    def pipeline(self) -> ImagePipeline:
        return Mask(self.bands, self.config.data.pad_to_multiple)


class VOCDeepLabV3(Segmentation):
    """The recipe `voc-deeplabv3`, which trains DeepLabV3 on a ResNet-101 for Pascal VOC 2012 and SBD."""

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
