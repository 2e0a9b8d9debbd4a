"""The keys that every recipe takes.

The docstring under a key is its description, which `polytrain recipes NAME` prints. After changing one, run
`python scripts/recipe_keys.py` to bring the manual up to date.
"""

from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from polytrain.data import transforms
from polytrain.data.samples import Transform
from polytrain.errors import PolytrainError
from polytrain.families import backbones, convnext
from polytrain.families.common.settings import Implies
from polytrain.utils import durations


def _not_a_flag(value: int | str) -> int | str:
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    return value


def _length(value: int | str) -> int | str:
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
AtLeastOne = Annotated[int, _Number, Field(ge=1)]
Natural = Annotated[int, _Number, Field(ge=0)]
Amount = Annotated[float, _Number, Field(ge=0)]
Positive = Annotated[float, _Number, Field(gt=0)]
Chance = Annotated[float, _Number, Field(ge=0, le=1)]
Fraction = Annotated[float, _Number, Field(ge=0, lt=1)]
Range = Annotated[tuple[Positive, Positive], AfterValidator(ascending)]
Length = Annotated[int | str, BeforeValidator(_length)]
_RESNET = Implies("model.backbone", "resnet18")


class Section(BaseModel):
    """A group of keys. Unknown keys and numbers that are not finite are refused."""

    model_config = ConfigDict(
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        defer_build=True,
        use_attribute_docstrings=True,
    )


class DataKeys(Section):
    root: str | None = None
    """The data set's folder, or its CSV, COCO, CVAT or `data.yaml` file. The flag `--data` sets it."""
    classes: list[str] | None = None
    """The names of the classes, in the order of their labels. With `null`, they are taken from the data."""
    synthetic: Natural = 0
    """The number of made-up samples to train on in place of files. A quarter as many more are made for
    validation. With 0, the files are read.
    """
    balanced: bool = False
    """Whether to draw training samples with replacement, so that each class has an equal share."""
    workers: Natural | None = None
    """The number of threads that prepare batches ahead of the step. With `null`, it is half of the cores, and
    at most 8. With 0, the training loop prepares them itself.
    """
    processes: bool = False
    """Whether the workers are processes in place of threads, which helps when reading holds Python's GIL."""
    on_device: bool = False
    """Whether to repeat one batch that stays on the device, which times the step alone. It needs
    `data.synthetic`.
    """
    epoch_parts: AtLeastOne = 1
    """The number of epochs that one pass over the training data is cut into."""
    damaged: Literal["stop", "skip"] = "stop"
    """What a file that cannot be decoded does: `stop` ends the run with its name, and `skip` leaves it out and
    counts it in `data/skipped_files`.
    """
    split: Literal["recorded", "current"] = "recorded"
    """Which split a run uses when it is resumed or evaluated: `recorded` is the one in its `split.json`, and
    `current` is the one that the data has now. The choice lasts for one command.
    """
    format: str | None = None
    """The format to read where a folder holds several, such as `coco`, `voc`, `yolo`, `labelme`, `cvat`, `csv`, `masks`
    or `folders`. With `null`, it is found from the files.
    """
    labels: str | list[str] | None = None
    """The only files or folders that labels are read from, within the data's folder. With `null`, all are."""
    columns: (
        dict[
            Literal["image", "label", "mask", "split", "group", "xmin", "ymin", "xmax", "ymax"], str | list[str]
        ]
        | None
    ) = None
    """The headings of a CSV file's columns, by their meaning, such as `{image: id, label: breed}`. For columns of 0
    and 1, `label` is a list of them.
    """
    repeats: Literal["check", "keep"] = "check"
    """With `check`, a sample that is named twice counts once, backups and copies of validation samples are left out of
    training, and duplicates stay on one side of a split that polytrain makes. `keep` keeps all copies.
    """

    def folders(self) -> dict[str, str]:
        """The keys that say where the data is, and that are set."""
        return self.model_dump(include={"root", "images", "sbd"}, exclude_none=True)


class ImageKeys(DataKeys):
    pixels: Literal["auto", "rgb", "bands"] = "auto"
    """How images are read: `rgb` gives 8 bits and three colours, and `bands` keeps their depth and all their bands.
    `auto` keeps them if the training images have more than RGB holds.
    """
    dtype: str | None = None
    """With `bands`, the type of the files' values. It is taken from the data."""
    mean: list[float] | None = None
    """With `bands`, the mean of each band. With `null`, it is measured on up to 200 training images."""
    std: list[Positive] | None = None
    """With `bands`, the standard deviation of each band. With `null`, it is measured likewise."""
    cache_gb: Amount = 1.0
    """The memory in which training images are kept once they are decoded and shrunk, in GiB."""


class BackboneKeys(Section):
    backbone: Annotated[str, AfterValidator(backbones.checked_name)] = "resnet18"
    """The network that extracts features: `convnext_atto`, `convnext_tiny`, `resnet18`, `resnet34`, `resnet50`,
    `resnet101`, `resnext50_32x4d`, or any model of timm, such as `timm/convnext_atto.d2_in1k`.
    """
    width: Annotated[AtLeastOne, _RESNET] = 64
    """The number of channels in a ResNet's stem. Each later stage is twice as wide as the one before.
    Pretrained weights need 64. Other backbones have their own.
    """
    stages: Annotated[int, _Number, Field(ge=1, le=4)] = 4
    """How many of the backbone's four stages are built."""
    trainable_stages: Natural | None = None
    """How many of the backbone's stages are trained, counted from the last. The stem counts as one. With `null`,
    all are.
    """
    output_stride: Annotated[Literal[8, 16, 32], _RESNET] = 32
    """The largest factor by which the backbone shrinks an image: `8`, `16` or `32`. Stages past it use dilated
    convolutions in place of a stride.
    """
    frozen_batch_norm: Annotated[bool, _RESNET] = False
    """Whether the backbone's batch norms keep their statistics and weights as they were loaded."""
    dropout: Fraction = 0.0
    """The probability with which dropout zeroes a value before the network's head."""
    bands: AtLeastOne | None = None
    """The number of standardised bands that the network takes, or `null` for RGB. It follows from `data.pixels`."""

    def build(self, seed: int = 0, *, side: int | None = None, pooled: bool = False) -> backbones.Backbone:
        """The seed and the images' side matter to a model of timm. `pooled` says that a classifier follows."""
        options = self.model_dump(include={"output_stride", "frozen_batch_norm", "bands"})
        if self.backbone.startswith(backbones.TIMM):
            return backbones.TimmBackbone(self.backbone, seed, None if pooled else self.stages, side, **options)
        if self.backbone in convnext.SHAPES:
            if 2 << self.stages > self.output_stride:
                raise PolytrainError(
                    f"{self.backbone} has no dilated stages, so model.output_stride cannot be {self.output_stride}. "
                    "Set it to 32, or lower model.stages."
                )
            return convnext.ConvNeXt(self.backbone, stages=self.stages, pooled=pooled, bands=self.bands)
        return backbones.ResNet(self.backbone, width=self.width, stages=self.stages, **options)

    def partly_frozen(self, backbone: backbones.Backbone) -> backbones.Backbone:
        if self.trainable_stages is not None:
            backbone.freeze(self.stages + 1 - self.trainable_stages)
        return backbone


class AugmentKeys(Section):
    flip: Chance = 0.5
    """The probability of a horizontal flip."""
    brightness: Amount = 0.2
    """The largest relative change of brightness: 0.2 means up to 20% either way."""
    contrast: Amount = 0.2
    """The largest relative change of contrast: 0.2 means up to 20% either way."""
    saturation: Amount = 0.2
    """The largest relative change of saturation: 0.2 means up to 20% either way."""

    def transform(self) -> Transform:
        jitter = transforms.ColorJitter(self.brightness, self.contrast, self.saturation)
        return transforms.Compose(transforms.HorizontalFlip(self.flip), jitter)


class ClassWeightKeys(Section):
    class_weights: list[Amount] | None = None
    """A weight in the loss for each class. With `null`, the weights follow from `loss.balance`."""
    balance: Amount = 0.0
    """How strongly rare classes are favoured when `loss.class_weights` is `null`. A class weighs its share of
    the labels to the power `-balance`, so 0 weighs all labels alike and 1 makes all classes count the same.
    """


class LossKeys(ClassWeightKeys):
    label_smoothing: Fraction = 0.0
    """The share of each target that the cross-entropy spreads evenly over all classes."""


class GroupKeys(Section):
    pattern: str
    lr_scale: Amount = 1.0
    weight_decay: Amount | None = None
    milestones: list[Length] = Field(default_factory=list)
    gamma: Amount = 0.1


class OptimizerKeys(Section):
    name: Literal["adamw", "adam", "sgd", "rmsprop", "lamb", "lion", "muon"] = "adamw"
    """The optimizer: `adamw`, `adam`, `sgd`, `rmsprop`, `lamb`, `lion` or `muon`. Set `lr` to suit it."""
    weight_decay: Amount = 0.01
    """The weight decay. AdamW, Lion and Muon shrink the weights directly. Adam, SGD and RMSprop add the decay to
    the gradient, and LAMB adds it to its update.
    """
    momentum: Fraction = 0.9
    """The momentum of SGD, RMSprop and Muon."""
    nesterov: bool = False
    """Whether SGD and Muon use Nesterov's momentum."""
    backbone_lr_scale: Amount = 1.0
    """The factor on the learning rate for the backbone's parameters."""
    layer_decay: Annotated[Chance, Field(gt=0)] = 1.0
    """The factor by which each stage of a built-in backbone learns more slowly than the next."""
    head_lr_scale: Amount = 1.0
    """The factor on the learning rate for the parameters outside the backbone."""
    groups: list[GroupKeys] = Field(default_factory=list)
    """Settings for parameters chosen by name, as a list of `{pattern, lr_scale, weight_decay, milestones,
    gamma}`. The first group whose shell pattern matches a parameter applies, in place of the two factors above.
    Its `lr_scale` is multiplied by `gamma` at each of its `milestones`.
    """
    freeze: list[str] = Field(default_factory=list)
    """Shell patterns for the names of parameters that are not trained, such as `backbone.*`."""
    base_batch_size: AtLeastOne | None = None
    """The batch size that `lr` was tuned for. When it is given, the learning rate is multiplied by `batch_size
    / base_batch_size`.
    """


class ScheduleKeys(Section):
    name: Literal["cosine", "polynomial", "multistep", "constant"] = "cosine"
    """How the learning rate falls over the run: `cosine`, `polynomial`, `multistep` or `constant`."""
    warmup: Length = 0
    """The length of the linear warm-up, in steps or epochs."""
    warmup_start: Chance = 0.01
    """The share of the learning rate at which the warm-up starts."""
    power: Amount = 0.9
    """The exponent of the `polynomial` schedule. With 1, the rate falls in a straight line."""
    milestones: list[Length] = Field(default_factory=list)
    """The steps or epochs at which the `multistep` schedule lowers the learning rate."""
    gamma: Amount = 0.1
    """The factor by which the `multistep` schedule multiplies the learning rate at each milestone."""
    floor: Amount = 0.0
    """The learning rate below which the schedule does not fall. The warm-up may start lower."""


class EvaluationKeys(Section):
    enabled: bool = True
    """Whether the run is evaluated on validation data."""
    every: Length | None = "1ep"
    """The interval between evaluations, in steps or epochs. With `null`, only the end is evaluated."""
    at_start: bool = False
    """Whether to evaluate before the first step too."""
    batch_size: AtLeastOne | None = None
    """The batch size in evaluation. With `null`, it is `batch_size`."""
    max_batches: AtLeastOne | None = None
    """The most batches in one evaluation, whose samples are spread evenly over the validation data. With
    `null`, all samples are scored.
    """
    train_samples: Natural = 0
    """The size of a fixed subset of the training data that is scored too, without augmentation. Its scores are
    logged under `train_eval/`.
    """
    average_decay: Fraction | None = None
    """The decay of an exponential moving average of the weights, which is then what is evaluated and saved.
    With `null`, no average is kept.
    """
    precise_batch_norm: Natural = 0
    """The number of training batches from which batch norm's statistics are computed anew before each
    evaluation. With 0, the running statistics are used.
    """


class PictureKeys(Section):
    every: AtLeastOne = 1
    """The number of evaluations from one sheet of predictions to the next. The last one is always drawn."""
    count: Natural = 4
    """The number of validation samples on a sheet of predictions. With 0, none is drawn."""


class CheckpointKeys(Section):
    keep: AtLeastOne | None = 2
    """How many of the latest checkpoints are kept. With `null`, all are."""
    best: str | None = None
    """The metric that picks the best checkpoint, such as `val/loss`. With `null`, it is the recipe's headline
    metric, or in weak supervision `val/loss`.
    """
    keep_best: Natural = 1
    """How many of the best checkpoints are kept, besides the latest ones."""
    keep_every: AtLeastOne | None = None
    """With a number N, every Nth of the checkpoints that `checkpoint_every` schedules by steps or epochs is
    kept for good.
    """


class StopKeys(Section):
    patience: AtLeastOne | None = None
    """The run stops after this many evaluations in a row in which the headline metric has not improved."""
    target: float | None = None
    """The run stops once the headline metric reaches this value."""
    time: str | None = None
    """The run stops after training for this long in one command, such as `90min`. It can be resumed."""


class TrackerKeys(Section):
    csv: bool = False
    """Whether to write the log to `metrics.csv` too."""
    clearml: str | None = None
    """The name of a ClearML project to report the run to."""
    wandb: str | None = None
    """The name of a Weights & Biases project to report the run to."""
    mlflow: str | None = None
    """The name of an MLflow experiment to report the run to. `MLFLOW_TRACKING_URI` names the server."""


class ShardingKeys(Section):
    blocks: list[str] | None = None
    """With `strategy=fsdp`, the modules whose weights are gathered one at a time, by class name or by a path such as
    `backbone.layer1.*`. With `null`, they are the items of the network's lists of modules.
    """
    shard_over: AtLeastOne | Literal["all", "host"] = "all"
    """The processes that share one copy of the weights: `all`, those of one `host`, or a number of them."""
    activation_checkpointing: bool = False
    """Whether each block keeps only its inputs, and runs again in the backward pass, to save memory."""


class Config(Section):
    backend: str | None = None
    """The framework that trains: `torch` or `tf`. The flag `--backend` sets it. With `null`, it is
    `POLYTRAIN_BACKEND`, or else the one that is installed, or else torch.
    """
    effort: Literal["quick", "default", "thorough"] | None = None
    """How much work a run is planned for: `quick`, `default` (about ten minutes on a laptop) or `thorough` (for a GPU).
    The plan fits the keys that you leave out to the data. With `null`, as in the full-size recipes, nothing is fitted.
    """
    epochs: AtLeastOne = 10
    """The number of epochs to train, which is also the length of the learning-rate schedule."""
    steps: Natural | None = None
    """The step at which to stop, in place of `epochs`. Stopping early does not shorten the schedule, and
    stopping later lengthens it.
    """
    batch_size: AtLeastOne = 32
    """The number of samples in one update, over all replicas and micro-batches."""
    lr: Amount = 1e-3
    """The learning rate, before the warm-up and the schedule scale it."""
    seed: Natural = 0
    """The seed of the initial weights, the order of the samples, augmentation and dropout."""
    precision: str = "fp32"
    """The floating-point type: `fp32`, `fp16`, `bf16` or `fp64`. `auto` is `bf16` where that is faster, and else `fp32`.
    A form such as `fp16:apex-O1` hands the update to apex.
    """
    accumulate: AtLeastOne | Literal["auto"] = 1
    """The number of micro-batches that each batch is split into, to save memory. `auto` splits it only once memory
    runs out.
    """
    clip_norm: Positive | None = None
    """The largest norm of the whole gradient. A larger gradient is scaled down to it."""
    pretrained: bool | str = True
    """Where the backbone's first weights come from: `true` downloads the backbone's own, `false`
    starts from random ones, and any other value names a file or a model on the Hugging Face hub.
    """
    weights: str | None = None
    """A run or file to start the whole network from, in place of `pretrained`. Weights that do not fit are
    reported and left out. Samples that the earlier run was trained on are not used for validation.
    """
    log_every: Length = 50
    """The interval between lines of the log, in steps or epochs."""
    checkpoint_every: Length | None = "1ep"
    """The interval between checkpoints, in steps, epochs or time (`10min`). The end of a run is always saved.
    """
    device: str = "auto"
    """The device to train on: `auto`, `cpu`, `cuda`, `cuda:N`, `npu`, `npu:N` or `mps`. `auto` is a CUDA GPU if
    there is one, and else the CPU.
    """
    threads: AtLeastOne | None = None
    """The number of CPU threads that one kernel may use. With `null`, the framework chooses."""
    strategy: str = "auto"
    """How replicas share the work: `single`, `ddp`, `fsdp` or `horovod` on torch, and `single`, `mirrored`,
    `multi-worker` or `tpu:NAME` on TensorFlow. `auto` picks one by how the process was started.
    """
    fsdp: ShardingKeys = Field(default_factory=ShardingKeys)
    hang_timeout: str | None = None
    """How long a job of several processes may make no progress before it is ended, such as `5min`. With `null`, it is
    27 minutes.
    """
    sync_batch_norm: bool = False
    """Whether batch norm takes its statistics over all replicas, and not over each one's own rows. A plan turns
    it on, since group norm in its place scored 0.03 to 0.07 lower.
    """
    compile: bool | Literal["cuda-graphs"] | None = None
    """How the step is compiled: `true` uses `torch.compile` or XLA, `cuda-graphs` captures it as CUDA graphs on
    torch, and `false` runs it eagerly. With `null`, torch runs eagerly and TensorFlow in a `tf.function`.
    """
    loss_scale: Positive | None = None
    """A fixed factor on the loss, which keeps small gradients from vanishing in `fp16`. With `null`, `fp16`
    adjusts the factor as it trains.
    """
    tf32: bool | None = None
    """Whether a GPU may round the inputs of float32 products to 10 bits, which is faster. With `null`, the
    framework's setting stands.
    """
    deterministic: bool = False
    """Whether to allow only kernels that give the same result each time."""
    profile_at: Natural | None = None
    """The step from which three steps are traced by the framework's profiler, into `profile/` in the run's
    folder.
    """

    data: DataKeys = Field(default_factory=DataKeys)
    loss: LossKeys = Field(default_factory=LossKeys)
    optimizer: OptimizerKeys = Field(default_factory=OptimizerKeys)
    schedule: ScheduleKeys = Field(default_factory=ScheduleKeys)
    eval: EvaluationKeys = Field(default_factory=EvaluationKeys)
    pictures: PictureKeys = Field(default_factory=PictureKeys)
    checkpoints: CheckpointKeys = Field(default_factory=CheckpointKeys)
    stop: StopKeys = Field(default_factory=StopKeys)
    trackers: TrackerKeys = Field(default_factory=TrackerKeys)


class ImageConfig(Config):
    data: ImageKeys = Field(default_factory=ImageKeys)
    model: BackboneKeys = Field(default_factory=BackboneKeys)
    augment: AugmentKeys = Field(default_factory=AugmentKeys)
