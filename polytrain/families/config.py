"""The keys that every recipe takes. docs/recipes.md explains them."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from polytrain import durations
from polytrain.data import transforms
from polytrain.data.samples import Transform
from polytrain.errors import PolytrainError
from polytrain.families.backbones import BackboneName, ResNet


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    return value


def _length(value: Any) -> Any:
    try:
        durations.parse(_not_a_flag(value), "it", allow_time=True)
    except PolytrainError:
        raise ValueError(
            'it must be steps (500), epochs ("2ep") or, where that is allowed, time ("10min")'
        ) from None
    return value


def ascending(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] > pair[1]:
        raise ValueError("the lower bound must come first")
    return pair


_Number = BeforeValidator(_not_a_flag)
Count = Annotated[int, _Number, Field(ge=1)]
Natural = Annotated[int, _Number, Field(ge=0)]
Amount = Annotated[float, _Number, Field(ge=0)]
Positive = Annotated[float, _Number, Field(gt=0)]
Chance = Annotated[float, _Number, Field(ge=0, le=1)]
Fraction = Annotated[float, _Number, Field(ge=0, lt=1)]
Range = Annotated[tuple[Positive, Positive], AfterValidator(ascending)]
Length = Annotated[int | str, BeforeValidator(_length)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True)


class Data(Section):
    root: str | None = None
    classes: list[str] | None = None
    synthetic: Natural = 0
    balanced: bool = False
    workers: Natural | None = None
    processes: bool = False
    on_device: bool = False
    epoch_parts: Count = 1
    damaged: Literal["stop", "skip"] = "stop"


class Backbone(Section):
    backbone: BackboneName = "resnet18"
    width: Count = 64
    stages: Annotated[int, _Number, Field(ge=1, le=4)] = 4
    output_stride: Literal[8, 16, 32] = 32
    frozen_batch_norm: bool = False
    dropout: Fraction = 0.0

    def build(self) -> ResNet:
        return ResNet(
            self.backbone, **self.model_dump(include={"width", "stages", "output_stride", "frozen_batch_norm"})
        )


class Augment(Section):
    flip: Chance = 0.5
    brightness: Amount = 0.2
    contrast: Amount = 0.2
    saturation: Amount = 0.2

    def transform(self) -> Transform:
        jitter = transforms.ColorJitter(self.brightness, self.contrast, self.saturation)
        return transforms.Compose(transforms.HorizontalFlip(self.flip), jitter)


class ClassWeights(Section):
    class_weights: list[Amount] | None = None
    balance: Amount = 0.0


class Loss(ClassWeights):
    label_smoothing: Fraction = 0.0


class Group(Section):
    pattern: str
    lr_scale: Amount = 1.0
    weight_decay: Amount | None = None
    milestones: list[Length] = Field(default_factory=list)
    gamma: Amount = 0.1


class Optimizer(Section):
    name: Literal["adamw", "adam", "sgd"] = "adamw"
    weight_decay: Amount = 0.01
    momentum: Fraction = 0.9
    nesterov: bool = False
    backbone_lr_scale: Amount = 1.0
    head_lr_scale: Amount = 1.0
    groups: list[Group] = Field(default_factory=list)
    freeze: list[str] = Field(default_factory=list)
    base_batch_size: Count | None = None


class Schedule(Section):
    name: Literal["cosine", "polynomial", "multistep", "constant"] = "cosine"
    warmup: Length = 0
    warmup_start: Chance = 0.01
    power: Amount = 0.9
    milestones: list[Length] = Field(default_factory=list)
    gamma: Amount = 0.1
    floor: Amount = 0.0


class Evaluation(Section):
    enabled: bool = True
    every: Length | None = "1ep"
    at_start: bool = False
    batch_size: Count | None = None
    max_batches: Count | None = None
    train_samples: Natural = 0
    average_decay: Fraction | None = None
    precise_batch_norm: Natural = 0


class Pictures(Section):
    every: Count = 1
    count: Natural = 4


class Checkpoints(Section):
    keep: Count | None = 2
    best: str | None = None
    keep_best: Natural = 1
    keep_every: Count | None = None


class Stop(Section):
    patience: Count | None = None
    target: float | None = None
    time: str | None = None


class Trackers(Section):
    csv: bool = False
    clearml: str | None = None


class Config(Section):
    backend: str | None = None
    epochs: Count = 10
    steps: Natural | None = None
    batch_size: Count = 32
    lr: Amount = 1e-3
    seed: Natural = 0
    precision: str = "fp32"
    accumulate: Count = 1
    clip_norm: Positive | None = None
    pretrained: bool | str = True
    weights: str | None = None
    log_every: Length = 50
    checkpoint_every: Length | None = "1ep"
    device: str = "auto"
    strategy: str = "auto"
    sync_batch_norm: bool = False
    compile: bool | Literal["cuda-graphs"] | None = None
    loss_scale: Positive | None = None
    tf32: bool = True
    deterministic: bool = False
    profile_at: Natural | None = None

    data: Data = Field(default_factory=Data)
    loss: Loss = Field(default_factory=Loss)
    optimizer: Optimizer = Field(default_factory=Optimizer)
    schedule: Schedule = Field(default_factory=Schedule)
    eval: Evaluation = Field(default_factory=Evaluation)
    pictures: Pictures = Field(default_factory=Pictures)
    checkpoints: Checkpoints = Field(default_factory=Checkpoints)
    stop: Stop = Field(default_factory=Stop)
    trackers: Trackers = Field(default_factory=Trackers)
