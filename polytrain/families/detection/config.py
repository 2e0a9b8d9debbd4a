"""The keys of the detection recipes."""

from typing import Annotated, Literal

from pydantic import Field

from polytrain.families import config


class _Data(config.Data):
    images: str | None = None
    category_ids: list[int] | None = None
    size: tuple[config.Count, config.Count] = (240, 320)
    remap: dict[str, str | None] | None = None
    stretch: bool = False
    max_boxes: config.Count | None = None
    val_share: config.Chance = 0.2


class _Model(config.Backbone):
    output_stride: Literal[32] = 32
    trainable_stages: config.Natural = 2
    anchor_sizes: list[Annotated[config.Count, Field(ge=4)]] = Field(default_factory=lambda: [18, 40, 90])
    anchor_ratios: list[config.Positive] = Field(default_factory=lambda: [0.5, 1.0, 2.0], min_length=1)
    pyramid_width: config.Count = 48
    head_depth: config.Natural = 2
    head_groups: config.Natural = 8


class _Augment(config.Augment):
    scale: config.Range = (0.85, 1.15)
    foreground: config.Chance = 0.0
    visible: config.Chance = 0.3


class _Loss(config.ClassWeights):
    alpha: config.Chance = 0.25
    gamma: config.Amount = 2.0
    box_weight: config.Amount = 4.0
    background_iou: config.Chance = 0.4
    foreground_iou: Annotated[config.Chance, Field(gt=0)] = 0.5


class _Evaluation(config.Evaluation):
    engine: Literal["hotcoco", "pycocotools"] = "hotcoco"
    background: bool = False
    results: str | None = None
    candidates: config.Count = 1000
    threshold: config.Fraction = 0.05
    nms_iou: config.Chance = 0.6
    max_detections: config.Count = 100


class _Pictures(config.Pictures):
    threshold: config.Chance = 0.4


class _Trackers(config.Trackers):
    mlperf: Literal["open", "closed"] | None = None
    organisation: str = "unknown"
    platform: str = "unknown"


class DetectionConfig(config.Config):
    data: _Data = Field(default_factory=_Data)
    model: _Model = Field(default_factory=_Model)
    augment: _Augment = Field(default_factory=_Augment)
    loss: _Loss = Field(default_factory=_Loss)  # type: ignore[assignment]
    eval: _Evaluation = Field(default_factory=_Evaluation)
    pictures: _Pictures = Field(default_factory=_Pictures)
    trackers: _Trackers = Field(default_factory=_Trackers)
