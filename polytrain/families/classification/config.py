"""The keys of the recipe `classification`."""

from typing import Literal

from pydantic import Field

from polytrain.families.common import config

CENTRE_SHARE = 0.875
"""The share of an image's shorter side that evaluation crops."""


class _Data(config.ImageKeys):
    size: config.AtLeastOne = 160
    """The side of the square image that the network sees, in pixels."""
    stretch: bool = False
    """Whether a whole image is stretched to the square, in place of having its centre cut out, which scored 0.02
    lower.
    """
    val_share: config.Fraction = 0.2
    """The share of each class that is held out for validation when the files make no split."""
    keep_groups: bool = True
    """Whether files whose names tell of one patient, video or original stay on the same side of a split that
    polytrain makes.
    """
    multi_label: bool | None = None
    """Whether an image may have any number of classes, which a CSV file lists. With `null`, the file shows that."""
    separator: str | None = Field(default=None, min_length=1)
    """What parts the classes in one cell of a CSV file. With `null`, it is found from the file."""


class _Evaluation(config.EvaluationKeys):
    threshold: config.Chance = 0.5
    """With `data.multi_label`, the probability above which an image has a class."""


class _Augment(config.AugmentKeys):
    area: config.Range = (0.35, 1.0)
    """The smallest and the largest share of an image's area that a random crop covers."""


class ClassificationConfig(config.ImageConfig):
    head_init: Literal["random", "linear_probe"] = "random"
    """How the head starts: `random`, or `linear_probe`, fitted to the backbone's features of some training images.
    A random head distorts those features in the first steps, which cost about 0.01 of accuracy.
    """
    data: _Data = Field(default_factory=_Data)
    augment: _Augment = Field(default_factory=_Augment)
    eval: _Evaluation = Field(default_factory=_Evaluation)
