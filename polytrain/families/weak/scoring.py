"""From the network's small maps to masks at an image's own size, and their scores."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from polytrain import metrics, ops
from polytrain.families.common.data import RecipeData
from polytrain.families.common.predicting import sigmoid
from polytrain.families.common.samples import Truth, View
from polytrain.utils.tree import Tree


@dataclass(frozen=True)
class MaskMaker:
    """Leaves out the classes that the network itself finds less likely than `threshold`, so it needs no labels.

    The background's share is raised to `background_power`, which lets objects grow.
    """

    threshold: float
    background_power: float

    def __call__(self, masks: np.ndarray, scores: np.ndarray, size: Sequence[int]) -> np.ndarray:
        labels = np.flatnonzero([True, *(sigmoid(scores) > self.threshold)])
        mask = np.zeros(size[:2], np.min_scalar_type(labels[-1]))
        # One class at a time, as an image may be very large.
        for label in labels.tolist():
            plane = Image.fromarray(masks[..., label].astype(np.float32))
            large = np.asarray(plane.resize((size[1], size[0]), Image.Resampling.BILINEAR))
            if not label:
                best = large**self.background_power
                continue
            mask[large > best] = label
            np.maximum(best, large, out=best)
        return mask


def true_masks(data: RecipeData) -> Truth[np.ndarray | None]:
    return Truth(data.split, _true_mask)


def _true_mask(samples: View, index: int) -> np.ndarray | None:
    return samples.mask(index) if hasattr(samples, "mask") else samples[index].mask


class TagPrecision(metrics.AveragePrecision):
    def reduce(self, outputs: Tree, targets: Tree) -> Tree:  # type: ignore[override]
        return outputs["scores"], targets["tags"][:, 1:]


class MaskScores:
    """`miou` and the rest of a confusion matrix for the refined masks, and `raw_miou` for the class maps.

    Images without a mask are passed over.
    """

    def __init__(self, data: RecipeData, maker: MaskMaker, ignore_index: int) -> None:
        self.truth, self.maker = true_masks(data), maker
        self.matrix = metrics.ConfusionMatrix(data.classes, ignore_index=ignore_index)

    def reduce(self, outputs: Tree, targets: Tree) -> Tree:
        return outputs["refined"], ops.softmax(outputs["logits"]), outputs["scores"], targets["image"]

    def empty(self) -> np.ndarray:
        return np.stack([self.matrix.empty()] * 2)

    def update(self, state: np.ndarray, reduced: Tree) -> np.ndarray:
        for *both, scores, number in zip(*reduced, strict=True):
            if (truth := self.truth[int(number)]) is not None:
                pairs = ((self.maker(masks, scores, truth.shape), truth) for masks in both)
                state = np.stack(list(map(self.matrix.update, state, pairs)))
        return state

    def merge(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return a + b

    def compute(self, state: np.ndarray) -> dict[str, object]:
        refined, raw = map(self.matrix.compute, state)
        return {"miou": refined["miou"], "raw_miou": raw["miou"]} | refined
