"""A segmentation network whose decoder adds up all stages of the backbone, as a feature pyramid does."""

from polytrain import nn, ops
from polytrain.families.backbones import Backbone, ImageNetInput, conv_block
from polytrain.nn import sizes
from polytrain.ops import Tensor


class PyramidSegmenter(nn.Module):
    """A segmentation network that refines the backbone's last stage with each earlier one in turn.

    It takes RGB images with values from 0 to 255, and returns a logit for each pixel and class.

    Args:
        backbone: The network that extracts features. In a recipe, `self.config.model.build()` makes one.
        classes: The number of classes.
        head_width: The number of channels at the finest level. The coarser ones have twice as many.
        dropout: The probability with which dropout zeroes a value before the classifier.
        input_scale: The factor by which images are resized inside the network. The logits have the original size.
        takes_scaled_crops: Whether the images of training were resized by that factor already, which saves time.
    """

    def __init__(
        self,
        backbone: Backbone,
        classes: int,
        *,
        head_width: int = 48,
        dropout: float = 0.0,
        input_scale: float = 1.0,
        takes_scaled_crops: bool = False,
    ) -> None:
        self.input, self.backbone = ImageNetInput(backbone), backbone
        self.input_scale, self.takes_scaled_crops = input_scale, takes_scaled_crops
        # Pixels that the backbone drops would shift the mask against the image.
        self.multiple = getattr(backbone, "multiple", 1)
        # Bilinear sampling skips pixels once it shrinks by over half.
        self.pool = nn.AvgPool2d(int(1 / input_scale)) if input_scale < 0.5 else nn.Identity()
        widths = [head_width * (2 if stage > 1 else 1) for stage in range(len(backbone.channels))]
        self.lateral = nn.ModuleList(
            conv_block(*pair, 1) for pair in zip(backbone.channels, widths, strict=True)
        )
        finer = [head_width, *widths[:-1]]
        self.smooth = nn.ModuleList(conv_block(*pair, 3) for pair in zip(widths, finer, strict=True))
        self.dropout, self.head = nn.Dropout(dropout), nn.Conv2d(head_width, classes, 1)

    def forward(self, images: Tensor) -> Tensor:
        x, size = self.input(images), sizes.sides(images)
        scale = 1 if self.training and self.takes_scaled_crops else self.input_scale
        inner = [sizes.scaled(side, scale, self.multiple) for side in size]
        is_known = all(type(side) is int for side in size)
        if scale != 1 or (inner != size if is_known else self.multiple > 1):
            x = ops.resize(x if scale == 1 else self.pool(x), inner)
        merged = None
        for stage, features in reversed(list(enumerate(self.backbone(x)))):
            x = self.lateral[stage](features)
            merged = self.smooth[stage](x if merged is None else x + ops.resize(merged, sizes.sides(x)))
        return ops.resize(self.head(self.dropout(merged)), size)
