"""RetinaNet's loss."""

from collections.abc import Sequence
from dataclasses import dataclass

from polytrain import ops
from polytrain.families.detection.anchors import Matcher, encode
from polytrain.losses import Loss
from polytrain.ops import Tensor
from polytrain.utils.tree import Tree


@dataclass
class RetinaLoss(Loss):
    """The focal loss of the classes and the L1 loss of the offsets, each over its image's number of matched anchors.

    Targets hold `boxes`, padded with zeros, and their `labels`.
    """

    matcher: Matcher
    alpha: float = 0.25
    gamma: float = 2.0
    box_weight: float = 1.0
    class_weights: Sequence[float] | None = None

    def sums(self, outputs: Tree, targets: Tree) -> dict[str, Tensor]:
        logits, offsets = outputs["logits"], outputs["offsets"]
        matches = self.matcher(targets["boxes"])
        is_matched, box = matches >= 0, ops.clip(matches, min=0)
        labels = ops.where(is_matched, ops.take_along_axis(targets["labels"], box), matches)
        counts = ops.astype(ops.clip(ops.sum(is_matched, 1), min=1), logits.dtype)

        weights = None
        if self.class_weights is not None:
            weights = ops.take(ops.asarray(self.class_weights, like=logits), ops.clip(labels, min=0))
        focal = ops.focal_loss(logits, labels, alpha=self.alpha, gamma=self.gamma, weights=weights)

        anchors, is_matched = ops.asarray(self.matcher.anchors, like=offsets), is_matched[..., None]
        boxes = ops.take_along_axis(targets["boxes"], ops.broadcast_to(box[..., None], offsets.shape), 1)
        # An anchor without a box stands in for it, as padding has no logarithm.
        wanted = encode(ops.where(is_matched, boxes, anchors), anchors)
        distance = ops.sum(ops.where(is_matched, ops.abs(offsets - wanted), 0.0), (1, 2))
        return {"classes": ops.sum(focal / counts), "boxes": self.box_weight * ops.sum(distance / counts)}
