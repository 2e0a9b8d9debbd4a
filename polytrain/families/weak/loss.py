"""The loss of weak supervision."""

from collections.abc import Sequence
from dataclasses import dataclass

from polytrain import ops
from polytrain.families.weak.refinement import pseudo_masks
from polytrain.losses import Loss
from polytrain.ops import Tensor
from polytrain.utils.tree import Tree


@dataclass
class WeakLoss(Loss):
    """The multi-label soft-margin loss of the scores and, where the network has refined its masks, their
    cross-entropy with the pseudo masks.

    In that, a class weighs (n - its pixels) / (n + 1) of an image's n sure pixels. An image counts only if each of
    its classes has a sure pixel. Targets hold `tags`: a flag for each class, the background too.
    """

    mask_weight: float = 1.0
    class_weights: Sequence[float] | None = None

    def sums(self, outputs: Tree, targets: Tree) -> dict[str, Tensor]:
        scores, tags = outputs["scores"], targets["tags"]
        entropy = ops.softplus(scores) - tags[:, 1:] * scores
        if self.class_weights is not None:
            entropy = entropy * ops.asarray(self.class_weights[1:], like=entropy)
        terms = {"classes": ops.sum(ops.mean(entropy, -1))}
        if "sure" not in outputs:
            return terms
        pseudo = pseudo_masks(outputs["sure"], tags)
        pixels = ops.sum(pseudo, (1, 2))
        total = ops.sum(pixels, -1, keepdims=True)
        surprise = -ops.mean(pseudo * ops.log_softmax(outputs["logits"]), (1, 2))
        balanced = ops.sum(surprise * (total - pixels) / (total + 1), -1)
        lacks_a_class = ops.any((tags > 0) & (pixels == 0), -1)
        return terms | {"masks": self.mask_weight * ops.sum(ops.where(lacks_a_class, 0.0, balanced))}
