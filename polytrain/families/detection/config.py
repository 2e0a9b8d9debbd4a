"""The keys of the detection recipes."""

from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from polytrain.data.transforms import FitInside
from polytrain.families.common import config
from polytrain.families.common.settings import Implies
from polytrain.families.detection.anchors import make_anchors

_RETINANET = Implies("model.detector", "retinanet")
_Side = Annotated[config.AtLeastOne, Field(ge=4)]


class _Data(config.ImageKeys):
    images: str | None = None
    """The folder of the images, if they are not below `data.root`."""
    category_ids: list[int] | None = None
    """The COCO category id of each class, which results files use. With `null`, the ids are taken from the
    data, or count from 1.
    """
    size: tuple[config.AtLeastOne, config.AtLeastOne] = (240, 320)
    """The height and width of the network's input. Images are resized to fit it, and padded."""
    remap: dict[str, str | None] | None = None
    """Classes to rename as boxes are read, such as `{truck: car, bird: null}`, where `null` drops a class."""
    stretch: bool = False
    """Whether images are stretched to `data.size`, in place of keeping their proportions."""
    max_boxes: config.AtLeastOne | None = None
    """The number of boxes that each image's targets are padded to. A training image with more is an error. With
    `null`, it fits the data.
    """
    val_share: config.Chance = 0.2
    """The share of the images that is held out for validation when the files make no split."""

    def fit(self) -> FitInside:
        return FitInside(self.size, self.stretch)


class _Model(config.BackboneKeys):
    detector: Literal["anchor-free", "retinanet"] = "anchor-free"
    """The network and its loss: `anchor-free` or `retinanet`."""
    strides: list[config.AtLeastOne] = Field(default_factory=lambda: [8, 16, 32], min_length=1)
    """The stride of each level of the anchor-free detector's feature pyramid. Each is twice the one before."""
    output_stride: Literal[32] = 32
    """The largest factor by which the backbone shrinks an image. The feature pyramid needs `32`."""
    anchor_sizes: Annotated[list[_Side], _RETINANET] = Field(default=[18, 40, 90])
    """The side of RetinaNet's smallest anchor, in pixels, at each level of the feature pyramid from P3 on. The run
    warns if many boxes fit no anchor.
    """
    anchor_ratios: Annotated[list[config.Positive], _RETINANET] = Field(default=[0.5, 1.0, 2.0], min_length=1)
    """RetinaNet's anchors' ratios of height to width."""
    pyramid_width: config.AtLeastOne = 48
    """The number of channels in the feature pyramid and in both heads."""
    head_depth: config.Natural = 2
    """The number of hidden convolutions in each head."""
    head_groups: Annotated[config.Natural, _RETINANET] = 8
    """The number of groups in the group norm of RetinaNet's heads. With 0, the heads have no norm."""


class _Augment(config.AugmentKeys):
    scale: config.Range = (0.85, 1.15)
    """The smallest and the largest factor by which an image is resized, after it was fitted to `data.size`."""
    crop: Annotated[config.AtLeastOne, Field(ge=32)] | None = None
    """The side of the square window that the anchor-free detector is trained on. With `null`, the window is `data.size`."""
    mosaic: config.Chance = 0.0
    """The probability that the anchor-free detector's window is put together from parts of four images."""
    foreground: config.Chance = 0.0
    """The share of crops that are placed on a box. Its class is drawn evenly, which favours rare ones."""
    visible: config.Chance = 0.3
    """The share of a box's area that must be left after cropping for the box to be kept."""


class _Loss(config.ClassWeightKeys):
    alpha: config.Chance = 0.25
    """The weight in RetinaNet's focal loss for positive targets. Negative ones weigh `1 - alpha`."""
    gamma: config.Amount = 2.0
    """The focal loss's exponent. A higher one gives less weight to anchors that are already classified well."""
    box_weight: config.Amount = 4.0
    """The weight of the boxes' loss, beside that of the classes. It is a GIoU loss, or RetinaNet's L1 loss."""
    softmax_weight: config.Amount = 0.0
    """The weight of a softmax cross-entropy that helps the anchor-free detector to tell the classes apart."""
    background_iou: config.Chance = 0.4
    """An anchor whose IoU with every box is below this is trained as background."""
    foreground_iou: Annotated[config.Chance, Field(gt=0)] = 0.5
    """An anchor whose IoU with a box is this or more is trained on that box, and so is each box's best anchor.
    Other anchors between the two thresholds are ignored.
    """


class _Evaluation(config.EvaluationKeys):
    engine: Literal["hotcoco", "pycocotools"] = "hotcoco"
    """The library that computes COCO's scores: `hotcoco` or `pycocotools`."""
    background: bool = False
    """Whether scores are computed in another process while training goes on. They are logged under the step
    that they belong to, the best checkpoint is that step's, and the run waits for the last ones.
    """
    results: str | None = None
    """A file to write the validation detections to, in COCO's results format."""
    candidates: config.AtLeastOne = 1000
    """The number of best detections that are kept before non-maximum suppression, by RetinaNet at each level. Unless you
    set it, it is raised with `eval.max_detections`.
    """
    threshold: config.Fraction = 0.05
    """The score that a detection must exceed to be kept."""
    nms_iou: config.Chance = 0.6
    """Non-maximum suppression drops a box whose IoU with a better box of its class is above this."""
    max_detections: config.AtLeastOne = 100
    """The most detections that are kept for one image. Unless you set it, it is raised for data with more objects."""


class _Predict(config.Section):
    tile: Annotated[config.AtLeastOne, Field(ge=32)] | None = None
    """The side of the overlapping tiles in which `predict` searches a large image, in its own pixels. Set it to about
    the size of the training images. With `null`, each image is shrunk to fit `data.size`.
    """


class _Pictures(config.PictureKeys):
    threshold: config.Chance = 0.4
    """The lowest score of a detection that is drawn."""


class _Trackers(config.TrackerKeys):
    mlperf: Literal["open", "closed"] | None = None
    """The division, `open` or `closed`, for which to write MLPerf's training log to `mlperf/`. It needs the
    extra `mlperf`.
    """
    organisation: str = "unknown"
    """The submitting organisation that the MLPerf log names."""
    platform: str = "unknown"
    """The platform that the MLPerf log names."""


class DetectionConfig(config.ImageConfig):
    data: _Data = Field(default_factory=_Data)
    model: _Model = Field(default_factory=_Model)
    augment: _Augment = Field(default_factory=_Augment)
    loss: _Loss = Field(default_factory=_Loss)  # type: ignore[assignment]
    eval: _Evaluation = Field(default_factory=_Evaluation)
    predict: _Predict = Field(default_factory=_Predict)
    pictures: _Pictures = Field(default_factory=_Pictures)
    trackers: _Trackers = Field(default_factory=_Trackers)

    @property
    def is_anchor_free(self) -> bool:
        return self.model.detector == "anchor-free"

    def anchors(self) -> np.ndarray:
        return make_anchors(self.data.size, self.model.anchor_sizes, self.model.anchor_ratios)
