"""The keys of the volume recipes."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from polytrain.data.transforms.volumes import Preparation
from polytrain.families.common import config
from polytrain.families.volume.network import Norm

_Sides = tuple[config.AtLeastOne, config.AtLeastOne, config.AtLeastOne]
_Axis = Annotated[config.Natural, Field(le=2)]


class _Data(config.DataKeys):
    channels: config.AtLeastOne | None = None
    """The number of modalities in each volume. With `null`, it is taken from the data."""
    modalities: list[str] | None = None
    """The endings of the files that one case's modalities are in, in order, such as `[flair, t1]`. They are taken from the
    data, and `predict` joins files by them.
    """
    fold: config.Natural = 0
    """Which split of nnU-Net's `splits_final.json` is used, counted from 0."""
    binary: bool = False
    """Whether all labels above 0 are joined into one foreground class."""
    remap: dict[config.Natural, config.Natural] | None = None
    """Labels to change as masks are read, such as `{100: 1, 200: 2}`."""
    ignore_index: config.Natural | None = None
    """The label of voxels that count neither in the loss nor in the scores. With `null`, it is the data's last label
    if that is called `ignore`, as in nnU-Net.
    """
    window: Annotated[tuple[float, float], AfterValidator(config.ascending)] | None = None
    """The lowest and the highest intensity to keep, as in a CT window, which become -1 and 1. With `null`, each
    channel of each volume is standardised.
    """
    spacing: tuple[config.Positive, config.Positive, config.Positive] | None = None
    """The voxel spacing along each axis that volumes are resampled to. With `null`, they keep their own."""
    val_share: config.Chance = 0.2
    """The share of the volumes that is held out for validation when the files make no split."""
    cache_gb: config.Amount = 2.0
    """The memory in which each split's prepared volumes are kept, in GiB."""

    def preparation(self) -> Preparation:
        return Preparation(self.window, self.spacing, self.binary, self.remap or {})


class _Model(config.Section):
    width: config.AtLeastOne = 8
    """The number of channels at the first level. Each further level has twice as many."""
    depths: list[config.AtLeastOne] = Field(default_factory=lambda: [1, 2, 2], min_length=1)
    """The number of convolutions at each level, in the encoder and again in the decoder."""
    kernel: Literal[1, 3, 5, 7] = 3
    """The side of the convolutions' kernels: `1`, `3`, `5` or `7`."""
    norm: Norm = "batch"
    """The normalisation after each convolution: `batch`, `group`, `instance` or `none`."""
    prelu: bool = False
    """Whether the activation is PReLU in place of ReLU."""
    concatenate: bool = False
    """Whether skip connections are concatenated, as in the paper, in place of being added."""
    dropout: config.Fraction = 0.0
    """The probability with which dropout zeroes a value at the deepest level."""
    predict_slice: bool = False
    """Whether the network predicts only the middle slice of a slab. The side of `augment.crop` along
    `model.slice_axis` must then be odd.
    """
    slice_axis: _Axis = 0
    """The axis, from 0 to 2, along which `model.predict_slice` takes its slices."""

    @property
    def predicted_axis(self) -> int | None:
        """That of which only the middle slice is predicted."""
        return self.slice_axis if self.predict_slice else None


class _Augment(config.Section):
    crop: _Sides = (24, 32, 24)
    """The three sides of the block that is trained on, in voxels."""
    foreground: config.Chance = 0.0
    """The share of blocks that are placed on a foreground class. The class is drawn evenly, which favours small
    ones.
    """
    flips: tuple[config.Chance, config.Chance, config.Chance] = (0.5, 0.0, 0.0)
    """The probability of a flip along each of the three axes."""
    shift: config.Natural = 2
    """The most voxels by which a block is shifted further along each axis, out of the volume too."""
    warp: config.Chance = 0.2
    """The probability that a block is rotated and zoomed."""
    rotate: config.Amount = 10.0
    """The largest rotation about each axis, in degrees."""
    zoom: config.Fraction = 0.1
    """The largest relative zoom: 0.1 means up to 10% either way."""
    brightness: config.Amount = 0.1
    """The largest offset that is added to, or taken from, the normalised intensities."""
    contrast: config.Amount = 0.1
    """The largest relative change of the intensities' scale: 0.1 means up to 10% either way."""
    gamma: config.Amount = 0.0
    """The strength of a random gamma correction, whose exponent lies between `1 / (1 + gamma)` and `1 + gamma`.
    """


class _Loss(config.LossKeys):
    overlap: Literal["dice", "weighted_dice", "tversky", "focal_tversky", "iou"] = "dice"
    """The overlap loss: `dice`, `weighted_dice`, `tversky`, `focal_tversky` or `iou`. `weighted_dice` is Dice
    with `loss.balance=0.5`, unless that key or `loss.class_weights` is set.
    """
    overlap_weight: config.Amount = 1.0
    """The weight of the overlap loss."""
    cross_entropy_weight: config.Amount = 1.0
    """The weight of the cross-entropy that is added to the overlap loss. With 0, it is left out."""
    alpha: config.Amount = 0.3
    """The weight of false positives in the two Tversky losses."""
    beta: config.Amount = 0.7
    """The weight of false negatives in the two Tversky losses."""
    gamma: config.Positive = 0.75
    """The exponent of the focal Tversky loss."""


class _Evaluation(config.EvaluationKeys):
    window: _Sides | None = None
    """The three sides of the windows in which a whole volume is predicted. With `null`, they are
    `augment.crop`.
    """
    overlap: config.Fraction = 0.5
    """The share of its side by which a window overlaps the next."""
    mirror: bool = True
    """Whether each window is also predicted flipped along each axis that training flips, and the results
    averaged.
    """
    results: str | None = None
    """The CSV file that the best checkpoint's scores are appended to at the end. With `null`, it is
    `results.csv` in the run's folder.
    """


class VolumeConfig(config.Config):
    data: _Data = Field(default_factory=_Data)
    model: _Model = Field(default_factory=_Model)
    augment: _Augment = Field(default_factory=_Augment)
    loss: _Loss = Field(default_factory=_Loss)
    eval: _Evaluation = Field(default_factory=_Evaluation)
