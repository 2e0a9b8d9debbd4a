"""The network of "Single-Stage Semantic Segmentation from Image Labels" (Araslanov and Roth, 2020)."""

from collections.abc import Sequence

from polytrain import nn, ops
from polytrain.families.backbones import Backbone, ImageNetInput, conv, conv_block
from polytrain.families.segmentation.network import ASPP
from polytrain.families.weak.refinement import Refinement, Thresholds
from polytrain.ops import Tensor

CLASSIFY, MASKS = "classify", "masks"


class GlobalCueInjection(nn.Module):
    """The deep features' maxima over the image scale and shift the normalised shallow ones."""

    def __init__(self, shallow: int, width: int) -> None:
        self.cues, self.mix = conv_block(width, 2 * width, 1), conv_block(width, width, 1)
        self.shallow = nn.Sequential(conv(shallow, width, 1), nn.BatchNorm2d(width, affine=False))

    def forward(self, shallow: Tensor, deep: Tensor) -> Tensor:
        cues, width = ops.max(self.cues(deep), (1, 2), keepdims=True), deep.shape[-1]
        return self.mix(ops.relu(self.shallow(shallow) * (1 + cues[..., :width]) + cues[..., width:]))


class StochasticGate(nn.Module):
    """Training swaps each deep value for the shallow one with the chance `share`, and keeps the deep one's mean."""

    def __init__(self, share: float) -> None:
        self.swap = nn.Dropout(share)

    def forward(self, deep: Tensor, shallow: Tensor) -> Tensor:
        return shallow + self.swap(deep - shallow) if self.training else deep + self.swap.p * (shallow - deep)


class SingleStage(nn.Module):
    """The network of Araslanov and Roth (2020), which learns masks from image labels.

    It takes RGB images with values from 0 to 255, and returns a dict. `scores` holds a logit for each class but
    the background, and `logits` holds the class maps at a quarter of the image's size. Except while training in
    the phase `"classify"`, the dict also holds the `refined` masks, and `sure`, which flags the pixels that are
    confidently of each class.

    Args:
        backbone: The ResNet that extracts features. In a recipe, `self.config.model.build()` makes one.
        classes: The number of classes with the background, whose logit is always 1.
        decoder_width: The number of channels in the decoder.
        skip_width: The number of channels that the decoder takes from the backbone's first stage.
        rates: The dilation rates of the atrous spatial pyramid pooling.
        gate: The probability with which the stochastic gate swaps a deep feature for a shallow one in training.
        dropout: The probability with which dropout zeroes a value before the last convolution.
        focal_power: The exponent in the penalty on small masks, which adds `(1 - area) ** focal_power ×
            log(focal_offset + area)` to a class's score.
        focal_offset: The offset in that penalty.
        refinement: The dilations and iterations of the refinement. The recipes make it from the keys under
            `masks`.
        confidence: The thresholds above which a pixel is sure. The recipes make it from the keys under `masks`.
    """

    def __init__(
        self,
        backbone: Backbone,
        classes: int,
        *,
        decoder_width: int = 256,
        skip_width: int = 48,
        rates: Sequence[int] = (6, 12, 18),
        gate: float = 0.3,
        dropout: float = 0.1,
        focal_power: float = 3.0,
        focal_offset: float = 0.01,
        refinement: Refinement | None = None,
        confidence: Thresholds | None = None,
    ) -> None:
        self.input, self.backbone, shallow = ImageNetInput(backbone), backbone, backbone.channels[0]
        self.aspp = ASPP(backbone.channels[-1], decoder_width, rates, pool_norm=False)
        self.skip = conv_block(shallow, skip_width, 1)
        self.merge = conv_block(decoder_width + skip_width, decoder_width, 3)
        self.cues, self.gate = GlobalCueInjection(shallow, decoder_width), StochasticGate(gate)
        self.head = nn.Sequential(
            conv_block(decoder_width, decoder_width, 3),
            nn.Dropout(dropout),
            nn.Conv2d(decoder_width, classes - 1, 1),
        )
        self.focal_power, self.focal_offset = focal_power, focal_offset
        self.refinement, self.confidence = refinement or Refinement(), confidence or Thresholds()

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        x = self.input(images)
        features = self.backbone(x)
        shallow, size = features[0], features[0].shape[1:3]
        deep = self.merge(ops.concat([ops.resize(self.aspp(features[-1]), size), self.skip(shallow)], -1))
        maps = ops.astype(self.head(self.gate(deep, self.cues(shallow, deep))), x.dtype)
        logits = ops.concat([ops.ones_like(maps[..., :1]), maps], -1)
        masks = ops.softmax(logits)
        outputs = {"scores": self._scores(maps, masks[..., 1:]), "logits": logits}
        if self.training and self.phase == CLASSIFY:
            return outputs
        refined = self.refinement(ops.resize(ops.astype(images, x.dtype), size), ops.stop_gradient(masks))
        return outputs | {"refined": refined, "sure": self.confidence(refined)}

    def _scores(self, maps: Tensor, masks: Tensor) -> Tensor:
        """Normalised global weighted pooling, and the focal penalty on small masks."""
        area = ops.mean(masks, (1, 2))
        pooled = ops.sum(maps * masks, (1, 2)) / (1 + ops.sum(masks, (1, 2)))
        return pooled + (1 - area) ** self.focal_power * ops.log(self.focal_offset + area)
