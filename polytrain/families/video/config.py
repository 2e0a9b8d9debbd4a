"""The keys of the video recipes."""

from pydantic import Field

from polytrain.families.common import config


class _Data(config.DataKeys):
    frames: config.AtLeastOne = 8
    """The number of frames in a clip."""
    interval: config.AtLeastOne = 4
    """The distance between a clip's frames: 1 takes every frame of the video, and 4 every fourth."""
    size: config.AtLeastOne = 32
    """The side of the square frames that the network sees, in pixels."""
    side: config.AtLeastOne = 40
    """The length of the shorter side at which videos are decoded, in pixels."""
    fold: config.AtLeastOne = 1
    """Which of UCF101's pairs of training and test lists is used."""
    val_share: config.Chance = 0.2
    """The share of the videos that is held out for validation when the files make no split."""
    cache: str | None = None
    """The folder in which decoded frames are cached. With `null`, it is `~/.cache/polytrain/videos`."""
    cache_gb: config.Amount = 8.0
    """The largest size of the cache on disk, in GiB. Videos that do not fit are decoded at each use."""


class _Model(config.Section):
    width: config.AtLeastOne = 16
    """The number of channels in the first stage. The later ones have 2, 4, 8 and 8 times as many."""
    depths: list[config.AtLeastOne] = Field(default_factory=lambda: [1, 1, 1, 1])
    """The number of convolutions in each stage. There may be up to five stages."""
    batch_norm: bool = True
    """Whether each convolution is followed by batch norm."""
    strided: bool = True
    """Whether the first convolution has a stride in place of the first pooling, which is faster."""
    hidden: config.Natural = 0
    """The width of the fully connected layers fc6 and fc7. With 0, a global average takes their place."""
    dropout: config.Fraction = 0.3
    """The probability with which dropout zeroes a value after fc6 and fc7, or after the global average."""
    motion: bool = True
    """Whether each clip's mean frame is subtracted, which keeps a network with little data from learning the
    backgrounds.
    """


class _Augment(config.AugmentKeys):
    scale: config.Range = (0.75, 1.0)
    """The smallest and the largest side of a random square crop, as a share of the frame's shorter side.
    Evaluation crops the centre at the mean of the two.
    """


class _Evaluation(config.EvaluationKeys):
    clips: config.AtLeastOne = 5
    """The number of clips that are scored for each video, spread evenly over its length."""


class VideoConfig(config.Config):
    data: _Data = Field(default_factory=_Data)
    model: _Model = Field(default_factory=_Model)
    augment: _Augment = Field(default_factory=_Augment)
    eval: _Evaluation = Field(default_factory=_Evaluation)
