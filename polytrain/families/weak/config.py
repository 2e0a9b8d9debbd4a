"""The keys of the weak supervision recipes."""

from typing import Annotated

from pydantic import Field

from polytrain.families import config


class _Data(config.Data):
    size: config.Count = 128
    from_masks: bool = False
    sbd: str | None = None
    train_split: str = "train"
    val_split: str = "val"
    ignore_index: config.Natural = 255


class _Model(config.Backbone):
    trainable_stages: config.Natural = 2
    decoder_width: config.Count = 32
    skip_width: config.Count = 16
    rates: list[config.Count] = Field(default_factory=lambda: [2])
    gate: config.Fraction = 0.3
    focal_power: Annotated[config.Amount, Field(ge=1)] = 3.0
    focal_offset: config.Positive = 0.01


class _Masks(config.Section):
    start: config.Length = "1ep"
    dilations: list[config.Count] = Field(default_factory=lambda: [1, 2, 4, 8], min_length=1)
    iterations: config.Natural = 10
    foreground: config.Chance = 0.6
    background: config.Chance = 0.7
    floor: config.Chance = 0.2


class _Augment(config.Augment):
    area: config.Range = (0.6, 1.0)


class _Loss(config.ClassWeights):
    mask_weight: config.Amount = 2.0


class _Evaluation(config.Evaluation):
    threshold: config.Fraction = 0.1
    background_power: config.Positive = 3.0


class WeakConfig(config.Config):
    data: _Data = Field(default_factory=_Data)
    model: _Model = Field(default_factory=_Model)
    masks: _Masks = Field(default_factory=_Masks)
    augment: _Augment = Field(default_factory=_Augment)
    loss: _Loss = Field(default_factory=_Loss)  # type: ignore[assignment]
    eval: _Evaluation = Field(default_factory=_Evaluation)
