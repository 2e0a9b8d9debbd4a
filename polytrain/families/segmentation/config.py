"""The keys of the segmentation recipes."""

from typing import Annotated, Literal

from pydantic import Field

from polytrain.families.common import config
from polytrain.families.common.settings import Implies

_DEEPLAB = Implies("model.decoder", "aspp")
_Byte = Annotated[int, Field(ge=0, le=255)]
_Colour = tuple[_Byte, _Byte, _Byte]


class _Data(config.ImageKeys):
    sbd: str | None = None
    """The folder of SBD, whose images and masks are added to training, except those in VOC's validation split.
    """
    train_split: str = "train"
    """The name of the list of training images in `ImageSets/Segmentation/`, without `.txt`."""
    val_split: str = "val"
    """The name of the list of validation images in `ImageSets/Segmentation/`, without `.txt`."""
    images: str | None = None
    """The folder of the images that polygons belong to, if they are not below `data.root`."""
    ignore_index: config.Natural = 255
    """The label of pixels that count neither in the loss nor in the scores."""
    colours: list[_Colour] | None = None
    """The RGB colour of each class, in the order of their labels, for colour masks that have no legend."""
    ignore_colours: list[_Colour] = Field(default_factory=list)
    """The RGB colours of pixels to ignore, when `data.colours` is given."""
    remap: dict[config.Natural, config.Natural] | None = None
    """Labels to change as masks are read, such as `{100: 1, 200: 2}`."""
    val_share: config.Fraction = 0.2
    """The share of the images that is held out for validation when the files make no split."""
    pad_to_multiple: config.AtLeastOne = 16
    """Evaluation pads each side of an image to a multiple of this, so that there are few distinct sizes. The
    padding is not scored.
    """


class _Model(config.BackboneKeys):
    decoder: Literal["pyramid", "aspp"] = "pyramid"
    """What follows the backbone: a feature `pyramid`, or DeepLabV3's `aspp`."""
    aspp_width: Annotated[config.AtLeastOne, _DEEPLAB] = 64
    """The number of channels in each branch of the atrous spatial pyramid pooling (ASPP)."""
    rates: Annotated[list[config.AtLeastOne], _DEEPLAB] = Field(default_factory=lambda: [2, 4, 6])
    """The dilation rates of the ASPP, which has a 3x3 branch for each."""
    pool_norm: Annotated[bool, _DEEPLAB] = False
    """Whether the ASPP's pooled branch has batch norm. It sees one value for each sample, so small batches do
    better without.
    """
    skip_width: Annotated[config.Natural, _DEEPLAB] = 32
    """The number of channels that the decoder takes from the backbone's first stage, as in DeepLabV3+. With 0,
    the network is plain DeepLabV3.
    """
    head_width: config.AtLeastOne = 48
    """The number of channels in the last convolution before the classifier."""
    input_scale: config.Positive = 1.0
    """The factor by which the network resizes its input, which makes large images cheaper. Its output has the
    original size.
    """


class _Augment(config.AugmentKeys):
    crop: config.AtLeastOne = 160
    """The side of the square crop that is trained on, in pixels. With the `pyramid` decoder, these are the pixels after
    `model.input_scale`.
    """
    scale: config.Range = (0.9, 1.4)
    """The smallest and the largest factor by which an image is resized before it is cropped."""
    foreground: config.Chance = 0.5
    """The share of crops that are placed on one of the image's classes. The class is drawn evenly, which
    favours small ones.
    """


class _Evaluation(config.EvaluationKeys):
    tile: Annotated[config.AtLeastOne, Field(ge=64)] | None = 2048
    """An image with more pixels than a square of this side is scored and predicted in tiles, which bounds the memory.
    With `null`, each is taken whole.
    """


class SegmentationConfig(config.ImageConfig):
    data: _Data = Field(default_factory=_Data)
    model: _Model = Field(default_factory=_Model)
    augment: _Augment = Field(default_factory=_Augment)
    eval: _Evaluation = Field(default_factory=_Evaluation)
