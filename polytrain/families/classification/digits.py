"""The recipe `digits`, on the UCI hand-written digits (Alpaydin and Kaynak) that scikit-learn ships."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from polytrain import nn, ops
from polytrain.data import Sample, transforms
from polytrain.data.datasets.class_folders import held_out
from polytrain.data.samples import Samples, Transform
from polytrain.data.transforms.images import crop, resize
from polytrain.errors import PolytrainError
from polytrain.families.classification.recipe import class_metrics
from polytrain.families.common import config
from polytrain.families.common.data import RecipeData
from polytrain.families.common.predicting import ClassPredictor
from polytrain.families.common.recipe import Recipe
from polytrain.metrics.base import Metric
from polytrain.ops import Tensor

_SIDE = 8
_CLASSES = [str(digit) for digit in range(10)]


class _Model(config.Section):
    width: config.AtLeastOne = 16
    """The number of channels of the first convolution. The second has twice as many."""
    dropout: config.Fraction = 0.0
    """The probability with which dropout zeroes a value before the last layer."""


class _Augment(config.Section):
    shift: config.Chance = 0.2
    """The probability that an image is shifted by up to one pixel along each axis."""


class DigitsConfig(config.Config):
    model: _Model = Field(default_factory=_Model)
    augment: _Augment = Field(default_factory=_Augment)


class DigitNet(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        self.features = nn.Sequential(
            nn.Conv2d(1, width, 3, padding=1), nn.ReLU(), nn.Conv2d(width, 2 * width, 3, 2, 1), nn.ReLU()
        )
        self.head = nn.Sequential(
            nn.Flatten(), nn.Dropout(dropout), nn.Linear(2 * width * (_SIDE // 2) ** 2, 10)
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(ops.astype(images, self.features[0].bias.dtype) / 128 - 0.5))


@dataclass(frozen=True)
class _Shift:
    chance: float

    def __call__(self, sample: Sample, rng: np.random.Generator) -> Sample:
        if rng.random() >= self.chance:
            return sample
        top, left = rng.integers(-1, 2, 2).tolist()
        return crop(sample, top, left, _SIDE, _SIDE)


class _DigitData(RecipeData):
    def synthetic(self, size: int, seed: int) -> Samples:
        shapes = np.random.default_rng(0).integers(0, 192, (10, _SIDE, _SIDE, 1))
        noise = np.random.default_rng(seed).integers(0, 64, (size, _SIDE, _SIDE, 1))
        samples = [Sample((shapes[at % 10] + noise[at]).astype(np.uint8), at % 10) for at in range(size)]
        return Samples(samples, _CLASSES)


class _DigitPredictor(ClassPredictor):
    def preprocessing(self) -> dict[str, object]:
        return {"pixels": "grey from 0 to 255, light ink on black, channels last"}

    def prepare_image(self, image: np.ndarray) -> np.ndarray:
        """The data has light ink on black, so dark ink on paper is inverted."""
        grey = resize(Sample(image), _SIDE, _SIDE).image.mean(-1, keepdims=True).astype(np.uint8)
        return 255 - grey if np.median(grey[:, [0, -1]]) > 127 else grey


class Digits(Recipe):
    """The recipe `digits`, which trains two convolutions on scikit-learn's 8×8 digits and needs no data."""

    name = "digits"
    headline = "val/accuracy"
    config: DigitsConfig
    Config = DigitsConfig
    Data = _DigitData
    Predictor = _DigitPredictor
    defaults: ClassVar[dict[str, Any]] = {
        "epochs": 12,
        "lr": 1e-2,
        "pretrained": False,
        "data.workers": 0,
        "schedule.warmup": "0.5ep",
        "optimizer.backbone_lr_scale": 0.1,
        "eval.batch_size": 512,
        "pictures": {"every": 4, "count": 12},
    }

    def dataset(self, split: str) -> Samples:
        from sklearn.datasets import load_digits

        if self.config.data.root is not None:
            raise PolytrainError(
                "digits brings its own data. Leave --data out, or use the recipe `classification`."
            )
        digits = load_digits()
        images = (digits.images[..., None] * (255 / 16)).round().astype(np.uint8)
        samples = []
        for digit in range(10):
            alike = images[digits.target == digit]
            samples += [Sample(image, digit) for image in alike[held_out(len(alike), 0.2) == (split == "val")]]
        return Samples(samples, _CLASSES)

    def transform(self, training: bool) -> Transform:
        return _Shift(self.config.augment.shift) if training else transforms.Compose()

    def network(self) -> nn.Module:
        return DigitNet(self.config.model.width, self.config.model.dropout)

    def metrics(self) -> dict[str, Metric]:
        return class_metrics(self.classes)
