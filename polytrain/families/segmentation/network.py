"""DeepLabV3 (Chen et al., 2017), with the decoder of DeepLabV3+ by request."""

from collections.abc import Sequence

from polytrain import nn, ops
from polytrain.families.backbones import Backbone, ImageNetInput, conv_block
from polytrain.nn import sizes
from polytrain.ops import Tensor


class ASPP(nn.Module):
    """Batch norm on the pooled branch sees one value a sample, so small batches do better without `pool_norm`."""

    def __init__(self, inputs: int, width: int, rates: Sequence[int], pool_norm: bool) -> None:
        self.branches = nn.ModuleList(
            [conv_block(inputs, width, 1), *(conv_block(inputs, width, 3, rate) for rate in rates)]
        )
        self.pooled = (
            conv_block(inputs, width, 1) if pool_norm else nn.Sequential(nn.Conv2d(inputs, width, 1), nn.ReLU())
        )
        self.project = conv_block((len(rates) + 2) * width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        parts = [branch(x) for branch in self.branches]
        pooled = self.pooled(ops.mean(x, (1, 2), keepdims=True))
        is_free = None in tuple(x.shape[1:])
        spread = pooled + ops.zeros_like(parts[0]) if is_free else ops.broadcast_to(pooled, parts[0].shape)
        return self.project(ops.concat([*parts, spread], -1))


class DeepLabV3(nn.Module):
    """DeepLabV3 (Chen et al., 2017), with the decoder of DeepLabV3+ if you ask for it.

    It takes RGB images with values from 0 to 255, and returns a logit for each pixel and class.

    Args:
        backbone: The network that extracts features. In a recipe, `self.config.model.build()` makes one.
        classes: The number of classes.
        aspp_width: The number of channels in each branch of the atrous spatial pyramid pooling (ASPP).
        rates: The dilation rates of the ASPP's 3×3 branches.
        pool_norm: Whether the ASPP's pooled branch has batch norm. Small batches do better without.
        skip_width: The number of channels that are taken from the backbone's first stage to sharpen the result,
            as in DeepLabV3+. With 0, none are.
        head_width: The number of channels in the last convolution before the classifier.
        dropout: The probability with which dropout zeroes a value after the ASPP.
        input_scale: The factor by which images are resized inside the network. The logits have the original
            size.
    """

    def __init__(
        self,
        backbone: Backbone,
        classes: int,
        *,
        aspp_width: int = 256,
        rates: Sequence[int] = (12, 24, 36),
        pool_norm: bool = True,
        skip_width: int = 0,
        head_width: int = 256,
        dropout: float = 0.5,
        input_scale: float = 1.0,
    ) -> None:
        self.input, self.backbone, self.input_scale = ImageNetInput(backbone), backbone, input_scale
        self.aspp, self.dropout = ASPP(backbone.channels[-1], aspp_width, rates, pool_norm), nn.Dropout(dropout)
        self.skip = conv_block(backbone.channels[0], skip_width, 1) if skip_width else None
        self.head = nn.Sequential(
            conv_block(aspp_width + skip_width, head_width, 3), nn.Conv2d(head_width, classes, 1)
        )

    def forward(self, images: Tensor) -> Tensor:
        x, size = self.input(images), sizes.sides(images)
        if self.input_scale != 1:
            x = ops.resize(x, [sizes.scaled(side, self.input_scale) for side in size])
        features = self.backbone(x)
        x = self.dropout(self.aspp(features[-1]))
        if self.skip is not None:
            x = ops.concat([self.skip(features[0]), ops.resize(x, sizes.sides(features[0]))], -1)
        return ops.resize(self.head(x), size)
