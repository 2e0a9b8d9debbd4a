"""The keys of the volume recipes."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from polytrain.families import config
from polytrain.families.volume.network import Norm

_Sides = tuple[config.Count, config.Count, config.Count]
_Axis = Annotated[config.Natural, Field(le=2)]


class _Data(config.Data):
    channels: config.Count | None = None
    binary: bool = False
    remap: dict[config.Natural, config.Natural] | None = None
    window: Annotated[tuple[float, float], AfterValidator(config.ascending)] | None = None
    spacing: tuple[config.Positive, config.Positive, config.Positive] | None = None
    val_share: config.Chance = 0.2
    cache_gb: config.Amount = 2.0


class _Model(config.Section):
    width: config.Count = 8
    depths: list[config.Count] = Field(default_factory=lambda: [1, 2, 2], min_length=1)
    kernel: Literal[1, 3, 5, 7] = 3
    norm: Norm = "batch"
    prelu: bool = False
    concatenate: bool = False
    dropout: config.Fraction = 0.0
    predict_slice: bool = False
    slice_axis: _Axis = 0


class _Augment(config.Section):
    crop: _Sides = (24, 32, 24)
    foreground: config.Chance = 0.0
    flips: tuple[config.Chance, config.Chance, config.Chance] = (0.5, 0.0, 0.0)
    shift: config.Natural = 2
    warp: config.Chance = 0.2
    rotate: config.Amount = 10.0
    zoom: config.Fraction = 0.1
    brightness: config.Amount = 0.1
    contrast: config.Amount = 0.1
    gamma: config.Amount = 0.0


class _Loss(config.Loss):
    overlap: Literal["dice", "weighted_dice", "tversky", "focal_tversky", "iou"] = "dice"
    overlap_weight: config.Amount = 1.0
    cross_entropy_weight: config.Amount = 1.0
    alpha: config.Amount = 0.3
    beta: config.Amount = 0.7
    gamma: config.Positive = 0.75


class _Evaluation(config.Evaluation):
    window: _Sides | None = None
    overlap: config.Fraction = 0.5
    mirror: bool = True
    results: str | None = None


class VolumeConfig(config.Config):
    data: _Data = Field(default_factory=_Data)
    model: _Model = Field(default_factory=_Model)
    augment: _Augment = Field(default_factory=_Augment)
    loss: _Loss = Field(default_factory=_Loss)
    eval: _Evaluation = Field(default_factory=_Evaluation)
