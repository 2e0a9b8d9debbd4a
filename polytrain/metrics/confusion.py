"""The confusion matrix, and the scores that follow from it."""

import math
from collections.abc import Sequence
from operator import itemgetter
from typing import ClassVar

import numpy as np

from polytrain import ops
from polytrain.errors import PolytrainError, require_choice, require_count
from polytrain.metrics.base import mean_of_seen
from polytrain.metrics.classes import OverClasses
from polytrain.metrics.figures import Matrix
from polytrain.ops import Tensor
from polytrain.utils.labels import LAST_AXIS, check_labels
from polytrain.utils.tree import Tree

_BYTES = 256
Pairs = Sequence[np.ndarray]
"""The predicted classes and the labels."""


def _margins(matrix: np.ndarray) -> np.ndarray:
    """Each class's hits, labels and predictions."""
    return np.stack([np.diag(matrix), matrix.sum(1), matrix.sum(0)])


def class_scores(margins: np.ndarray) -> dict[str, np.ndarray]:
    """A class in neither truth nor prediction is NaN. One that is in either and is never hit scores 0."""
    hits, truth, predicted = margins
    ratios = {
        "iou": (hits, truth + predicted - hits),
        "dice": (2 * hits, truth + predicted),
        "precision": (hits, predicted),
        "recall": (hits, truth),
    }
    seen = truth + predicted > 0
    return {
        name: np.where(seen, top / np.where(bottom, bottom, 1), np.nan)
        for name, (top, bottom) in ratios.items()
    }


class _Counts(OverClasses):
    def __init__(
        self,
        classes: int | Sequence[str],
        *,
        ignore_index: int | None = None,
        class_axis: int = LAST_AXIS,
        from_logits: bool | None = None,
    ) -> None:
        """The predicted class is the one with the highest score.

        Args:
            classes: The number of classes, or their names in the order of their labels.
            ignore_index: A label that is not counted.
            class_axis: The axis of the outputs that holds the classes. A torch model's pixels need 1.
            from_logits: Where the model gives a single score for two classes, whether that is a logit or a
                probability. By default it is a logit, unless all scores lie between 0 and 1.
        """
        names = classes if isinstance(classes, Sequence) else range(require_count("classes", classes))
        self.classes = [str(name) for name in names]
        super().__init__(ignore_index=ignore_index, class_axis=class_axis, from_logits=from_logits)

    def _reduce(self, outputs: Tensor, targets: Tensor, class_axis: int) -> tuple[Tensor, Tensor]:
        if outputs.shape[class_axis] != len(self.classes):
            raise PolytrainError(
                f"{type(self).__name__} has {len(self.classes)} classes, but the model's scores on axis {class_axis} stand "
                f"for {outputs.shape[class_axis]}. Mend its classes or its class_axis. A single score stands for 2."
            )
        return ops.astype(ops.argmax(outputs, class_axis), "int32"), targets

    def _counted(self, pairs: Pairs, weights: np.ndarray | None) -> tuple[np.ndarray, np.ndarray, Tree]:
        """The predictions, the labels and any weights, of all labels that are not ignored."""
        predicted, labels = (part.ravel() for part in pairs)
        check_labels(labels, len(self.classes), self.ignore_index, type(self).__name__)
        kept = slice(None) if self.ignore_index is None else labels != self.ignore_index
        return predicted[kept], labels[kept].astype(np.intp), None if weights is None else weights.ravel()[kept]

    def _is_large(self, pairs: Pairs) -> bool:
        """Otherwise a new matrix for each batch would cost more than the batch."""
        return pairs[1].size >= len(self.classes) ** 2

    def _matrix(self, pairs: Pairs, weights: np.ndarray | None) -> np.ndarray:
        (predicted, labels), classes = (part.ravel() for part in pairs), len(self.classes)
        is_mask = weights is None and labels.dtype.kind in "iu" and labels.size > _BYTES * classes
        if not (is_mask and labels.min() >= 0 and labels.max() < _BYTES):
            predicted, labels, weights = self._counted(pairs, weights)
            return np.bincount(labels * classes + predicted, weights, classes**2).reshape(classes, classes)
        # With a row for every byte, ignored and bad labels are told apart afterwards, and not pixel by pixel.
        cells = np.multiply(labels, classes, dtype=np.intp, casting="unsafe")
        cells += predicted
        table = np.bincount(cells, minlength=max(_BYTES, classes) * classes).reshape(-1, classes)
        check_labels(np.flatnonzero(table.any(1)), classes, self.ignore_index, type(self).__name__)
        return table[:classes] * (np.arange(classes) != self.ignore_index)[:, None]

    def _count_margins(self, pairs: Pairs, weights: np.ndarray | None = None) -> np.ndarray:
        if self._is_large(pairs):
            return _margins(self._matrix(pairs, weights))
        predicted, labels, weights = self._counted(pairs, weights)
        is_hit = labels == predicted
        hits = labels[is_hit], None if weights is None else weights[is_hit]
        parts = hits, (labels, weights), (predicted, weights)
        return np.stack([np.bincount(found, counts, len(self.classes)) for found, counts in parts])


class ConfusionMatrix(_Counts):
    """Counts how often each class is predicted as each other, and gives all the scores that follow from that.

    These are `accuracy`, the means over classes `miou`, `dice`, `precision` and `recall`, and the matrix
    itself, which trackers draw. A class that is in neither the truth nor the predictions scores NaN, and is
    left out of the means.

    Args:
        classes: The number of classes, or their names in the order of their labels.
        ignore_index: A label that is not counted.
        class_axis: The axis of the outputs that holds the classes. A torch model's pixels need 1.
        per_class: Which of `"iou"`, `"dice"`, `"precision"` and `"recall"` are also given for each class, under
            keys such as `iou/CLASS`.
        from_logits: Where the model gives a single score for two classes, whether that is a logit or a
            probability. By default it is a logit, unless all scores lie between 0 and 1.

    Examples:
        >>> scores, labels = np.array([[1.0, 0.0], [1.0, 0.0], [0.0, 1.0]]), np.array([0, 1, 1])
        >>> trainer = Trainer(nn.Identity(), metrics={"pets": metrics.ConfusionMatrix(["cat", "dog"])})
        >>> found = trainer.evaluate((scores, labels))
        >>> found["pets/recall"], found["pets/iou/cat"]
        (0.75, 0.5)
    """

    def __init__(
        self,
        classes: int | Sequence[str],
        *,
        ignore_index: int | None = None,
        class_axis: int = LAST_AXIS,
        per_class: Sequence[str] = ("iou",),
        from_logits: bool | None = None,
    ) -> None:
        super().__init__(classes, ignore_index=ignore_index, class_axis=class_axis, from_logits=from_logits)
        for score in per_class:
            require_choice("per_class score", score, ("iou", "dice", "precision", "recall"))
        self.per_class = tuple(per_class)

    def empty(self) -> np.ndarray:
        return np.zeros((len(self.classes), len(self.classes)), np.int64)

    def _update(self, state: np.ndarray, reduced: Pairs, weights: np.ndarray | None) -> np.ndarray:
        if self._is_large(reduced):
            return state + self._matrix(reduced, weights)
        predicted, labels, weights = self._counted(reduced, weights)
        state = state if weights is None else state.astype(np.float64, copy=False)
        np.add.at(state, (labels, predicted), 1 if weights is None else weights)
        return state

    def _compute(self, state: np.ndarray) -> dict[str, Tree]:
        scores = class_scores(_margins(state))
        values = {"miou" if name == "iou" else name: mean_of_seen(scores[name]) for name in scores}
        values["accuracy"] = float(np.trace(state) / state.sum()) if state.any() else math.nan
        for name in self.per_class:
            values |= {f"{name}/{label}": float(v) for label, v in zip(self.classes, scores[name], strict=True)}
        return values | {"confusion": Matrix(state, self.classes)}


class _MeanOverClasses(_Counts):
    """Keeps three counts a class, as a matrix would grow with the square of the classes."""

    score: ClassVar[str]

    def empty(self) -> np.ndarray:
        return np.zeros((3, len(self.classes)), np.int64)

    def _update(self, state: np.ndarray, reduced: Pairs, weights: np.ndarray | None) -> np.ndarray:
        return state + self._count_margins(reduced, weights)

    def _compute(self, state: np.ndarray) -> float:
        return mean_of_seen(class_scores(state)[self.score])


class IoU(_MeanOverClasses):
    """The intersection over union, `TP / (TP + FP + FN)`, averaged over the classes that are labelled or predicted."""

    score = "iou"


class Dice(_MeanOverClasses):
    """The Dice or F1 score, `2 TP / (2 TP + FP + FN)`, averaged over the classes that are labelled or predicted."""

    score = "dice"


class Precision(_MeanOverClasses):
    """The precision, `TP / (TP + FP)`, averaged over the classes that are labelled or predicted.

    A class that is labelled and never predicted scores 0.
    """

    score = "precision"


class Recall(_MeanOverClasses):
    """The recall, `TP / (TP + FN)`, averaged over the classes that are labelled or predicted.

    A class that is predicted and never labelled scores 0.
    """

    score = "recall"


class F1(_MeanOverClasses):
    """The F1 score, `2 TP / (2 TP + FP + FN)`, as scikit-learn's `f1_score` computes it.

    Args:
        classes: The number of classes, or their names in the order of their labels.
        average: `"macro"` is the mean over the classes that are labelled or predicted, and `"weighted"` weighs each by
            its labels. `"micro"` pools the counts of all classes. `"binary"` scores the second of two classes alone.
        ignore_index: A label that is not counted.
        class_axis: The axis of the outputs that holds the classes. A torch model's pixels need 1.
        from_logits: Where the model gives a single score for two classes, whether that is a logit or a
            probability. By default it is a logit, unless all scores lie between 0 and 1.

    Examples:
        >>> scores, labels = np.array([[1.0, 0.0], [1.0, 0.0], [0.0, 1.0], [0.0, 1.0]]), np.array([0, 1, 1, 1])
        >>> Trainer(nn.Identity(), metrics={"f1": metrics.F1(2, average="binary")}).evaluate((scores, labels))
        {'f1': 0.8}
    """

    def __init__(
        self,
        classes: int | Sequence[str],
        *,
        average: str = "macro",
        ignore_index: int | None = None,
        class_axis: int = LAST_AXIS,
        from_logits: bool | None = None,
    ) -> None:
        super().__init__(classes, ignore_index=ignore_index, class_axis=class_axis, from_logits=from_logits)
        require_choice("average", average, ("macro", "weighted", "micro", "binary"))
        if average == "binary" and len(self.classes) != 2:
            raise PolytrainError(
                f'F1 has {len(self.classes)} classes, and "binary" needs 2. Use average="macro".'
            )
        self.average = average

    def _compute(self, state: np.ndarray) -> float:
        if not state.any():
            return math.nan
        scores = class_scores(state.sum(1, keepdims=True) if self.average == "micro" else state)["dice"]
        if self.average == "weighted":
            return float(np.average(np.nan_to_num(scores), weights=state[1]))
        return float(np.nan_to_num(scores[1])) if self.average == "binary" else mean_of_seen(scores)


class SampleOverlap(_Counts):
    """Dice and IoU of masks, computed within each sample and then averaged over the samples.

    `dice` and `iou` are means over the classes other than 0. `dice_with_background` and `iou_with_background`
    include class 0, and `dice/CLASS` and `iou/CLASS` are for one class. In a sample, a class that neither the
    true nor the predicted mask holds is left out.
    """

    def empty(self) -> np.ndarray:
        """Returns the totals and counts of Dice and IoU, for each class and for the two means."""
        return np.zeros((2, 2, len(self.classes) + 2))

    def _update(self, state: np.ndarray, reduced: Pairs, weights: np.ndarray | None) -> np.ndarray:
        weights = (np.ones(len(reduced[0])) if weights is None else weights).reshape(len(reduced[0]), -1)
        if (weights != weights[:, :1]).any():
            raise PolytrainError("SampleOverlap scores whole samples. Give one sample weight for each row.")
        for *pairs, weight in zip(*reduced, weights[:, 0], strict=True):
            scores = itemgetter("dice", "iou")(class_scores(self._count_margins(pairs)))
            values = np.array([[*row, mean_of_seen(row[1:]), mean_of_seen(row)] for row in scores])
            state = state + weight * np.stack([np.nan_to_num(values), ~np.isnan(values)])
        return state

    def _compute(self, state: np.ndarray) -> dict[str, float]:
        dice, iou = (state[0] / np.where(state[1], state[1], np.nan)).tolist()
        means = {"dice": dice, "iou": iou}.items()
        values = {name: row[-2] for name, row in means}
        values |= {f"{name}_with_background": row[-1] for name, row in means}
        values |= {f"{name}/{label}": row[at] for name, row in means for at, label in enumerate(self.classes)}
        return values
