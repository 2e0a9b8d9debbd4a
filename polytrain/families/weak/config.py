"""The keys of the weak supervision recipes."""

from typing import Annotated

from pydantic import Field

from polytrain.families.common import config


class _Data(config.ImageKeys):
    size: config.AtLeastOne = 128
    """The side of the square image that the network sees, in pixels."""
    from_masks: bool = False
    """Whether to take each image's classes from its mask, even where `ImageSets/Main/` lists them."""
    sbd: str | None = None
    """The folder of SBD, whose images are added to training, except those in VOC's validation split. The
    training images' classes are then taken from their masks.
    """
    train_split: str = "train"
    """The name of the training split in the file names of VOC's lists."""
    val_split: str = "val"
    """The name of the validation split in the file names of VOC's lists."""
    ignore_index: config.Natural = 255
    """The label of pixels that are not scored, and that stand for no class."""


class _Model(config.BackboneKeys):
    decoder_width: config.AtLeastOne = 32
    """The number of channels in the decoder."""
    skip_width: config.AtLeastOne = 16
    """The number of channels that the decoder takes from the backbone's first stage."""
    rates: list[config.AtLeastOne] = Field(default_factory=lambda: [2])
    """The dilation rates of the atrous spatial pyramid pooling, which has a 3x3 branch for each."""
    gate: config.Fraction = 0.3
    """The probability with which the stochastic gate swaps a deep feature for a shallow one in training."""
    focal_power: Annotated[config.Amount, Field(ge=1)] = 3.0
    """The exponent in the penalty on small masks, which adds `(1 - area) ** focal_power * log(focal_offset +
    area)` to a class's score.
    """
    focal_offset: config.Positive = 0.01
    """The offset in the penalty on small masks. A smaller one punishes an empty mask harder."""


class _Masks(config.Section):
    start: config.Length = "1ep"
    """The step or epoch from which refined masks teach the network too. Until then it only learns to classify.
    """
    dilations: list[config.AtLeastOne] = Field(default_factory=lambda: [1, 2, 4, 8], min_length=1)
    """The distances, in pixels of the mask, at which the refinement looks at a pixel's eight neighbours."""
    iterations: config.Natural = 10
    """How many times the refinement replaces a pixel's scores by a weighted mean of its neighbours'."""
    foreground: config.Chance = 0.6
    """A pixel joins a class's pseudo mask when its score is above this share of the class's highest score in
    the image.
    """
    background: config.Chance = 0.7
    """A pixel joins the pseudo mask's background when its score is above this share of the background's highest
    score in the image.
    """
    floor: config.Chance = 0.2
    """The score that a pixel must exceed to join a pseudo mask, however low the class's highest score is."""


class _Augment(config.AugmentKeys):
    area: config.Range = (0.6, 1.0)
    """The smallest and the largest share of an image's area that a random crop covers."""


class _Loss(config.ClassWeightKeys):
    mask_weight: config.Amount = 2.0
    """The weight of the pseudo masks' cross-entropy, beside the loss of the image's classes."""


class _Evaluation(config.EvaluationKeys):
    threshold: config.Fraction = 0.1
    """A class is left out of a predicted mask unless the network finds it more likely than this to be in the
    image.
    """
    background_power: config.Positive = 3.0
    """The power to which the background's score is raised before each pixel takes its best class. A higher one
    lets objects grow.
    """


class WeakConfig(config.ImageConfig):
    data: _Data = Field(default_factory=_Data)
    model: _Model = Field(default_factory=_Model)
    masks: _Masks = Field(default_factory=_Masks)
    augment: _Augment = Field(default_factory=_Augment)
    loss: _Loss = Field(default_factory=_Loss)  # type: ignore[assignment]
    eval: _Evaluation = Field(default_factory=_Evaluation)
