"""The confusion matrix, and the scores that follow from it."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from polytrain import ops
from polytrain.errors import PolytrainError, require_choice, require_count
from polytrain.labels import check_label_shape, check_labels
from polytrain.metrics.figures import Matrix
from polytrain.ops import Tensor

_ROWS = 256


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
    return {name: np.where(seen, top / np.maximum(bottom, 1), np.nan) for name, (top, bottom) in ratios.items()}


def mean_of_seen(scores: np.ndarray) -> float:
    seen = scores[~np.isnan(scores)]
    return float(seen.mean()) if seen.size else math.nan


class _Counts:
    def __init__(
        self, classes: int | Sequence[str], *, ignore_index: int | None = None, class_axis: int = -1
    ) -> None:
        names = classes if isinstance(classes, Sequence) else range(require_count("classes", classes))
        self.classes = [str(name) for name in names]
        self.ignore_index, self.class_axis = ignore_index, class_axis

    def reduce(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        name = type(self).__name__
        check_label_shape(outputs, targets, self.class_axis, name)
        if outputs.shape[self.class_axis] != len(self.classes):
            raise PolytrainError(
                f"{name} has {len(self.classes)} classes, but the model gives {outputs.shape[self.class_axis]} "
                f"scores on axis {self.class_axis}. Mend its classes or its class_axis."
            )
        return ops.astype(ops.argmax(outputs, self.class_axis), "int32"), targets

    def empty(self) -> np.ndarray:
        return np.zeros((len(self.classes), len(self.classes)), np.int64)

    def update(self, state: np.ndarray, reduced: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        predicted, labels = (part.ravel() for part in reduced)
        classes = len(self.classes)
        if (
            labels.dtype.kind in "iu"
            and labels.size > _ROWS * classes
            and labels.min() >= 0
            and labels.max() < _ROWS
        ):
            # With a row for every byte, ignored and bad labels are told apart afterwards, and not pixel by pixel.
            cells = np.multiply(labels, classes, dtype=np.intp, casting="unsafe")
            table = np.bincount(
                np.add(cells, predicted, out=cells), minlength=max(_ROWS, classes) * classes
            ).reshape(-1, classes)
            check_labels(np.flatnonzero(table.any(1)), classes, self.ignore_index, type(self).__name__)
            return state + table[:classes] * (np.arange(classes) != self.ignore_index)[:, None]
        check_labels(labels, classes, self.ignore_index, type(self).__name__)
        cells = labels.astype(np.intp) * classes + predicted
        if self.ignore_index is not None:
            cells[labels == self.ignore_index] = classes**2
        if cells.size < classes**2:
            # With many classes, a new matrix for each batch would cost more than the batch.
            np.add.at(state.reshape(-1), cells[cells < classes**2], 1)
            return state
        return state + np.bincount(cells, minlength=classes**2 + 1)[:-1].reshape(classes, classes)

    def merge(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return a + b

    def _count_margins(self, reduced: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        """Through a matrix only where that is no larger than the batch."""
        predicted, labels = (part.ravel() for part in reduced)
        classes = len(self.classes)
        if labels.size >= classes**2:
            return _margins(_Counts.update(self, _Counts.empty(self), reduced))
        check_labels(labels, classes, self.ignore_index, type(self).__name__)
        counted = labels != self.ignore_index
        predicted, labels = predicted[counted], labels[counted].astype(np.intp)
        hits = labels[labels == predicted]
        return np.stack([np.bincount(own, minlength=classes) for own in (hits, labels, predicted)])


class ConfusionMatrix(_Counts):
    """All that one matrix gives: `accuracy`, the means `miou`, `dice`, `precision` and `recall`, each class's
    score under `iou/CLASS` and so on for those named in `per_class`, and the matrix itself for trackers.
    """

    def __init__(
        self,
        classes: int | Sequence[str],
        *,
        ignore_index: int | None = None,
        class_axis: int = -1,
        per_class: Sequence[str] = ("iou",),
    ) -> None:
        super().__init__(classes, ignore_index=ignore_index, class_axis=class_axis)
        for score in per_class:
            require_choice("per_class score", score, ("iou", "dice", "precision", "recall"))
        self.per_class = tuple(per_class)

    def compute(self, state: np.ndarray) -> dict[str, Any]:
        scores = class_scores(_margins(state))
        values: dict[str, Any] = {
            "miou" if name == "iou" else name: mean_of_seen(each) for name, each in scores.items()
        }
        values["accuracy"] = float(np.trace(state) / state.sum()) if state.any() else math.nan
        for name in self.per_class:
            values |= {f"{name}/{label}": float(v) for label, v in zip(self.classes, scores[name], strict=True)}
        return values | {"confusion": Matrix(state, self.classes)}


class _MeanOverClasses(_Counts):
    """Keeps three counts a class, as a matrix would grow with the square of the classes."""

    score: ClassVar[str]

    def empty(self) -> np.ndarray:
        return np.zeros((3, len(self.classes)), np.int64)

    def update(self, state: np.ndarray, reduced: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        return state + self._count_margins(reduced)

    def compute(self, state: np.ndarray) -> float:
        return mean_of_seen(class_scores(state)[self.score])


class IoU(_MeanOverClasses):
    """The mean over classes of TP / (TP + FP + FN)."""

    score = "iou"


class Dice(_MeanOverClasses):
    """The mean over classes of 2 TP / (2 TP + FP + FN), which is F1."""

    score = "dice"


class Precision(_MeanOverClasses):
    """The mean over classes of TP / (TP + FP)."""

    score = "precision"


class Recall(_MeanOverClasses):
    """The mean over classes of TP / (TP + FN)."""

    score = "recall"


class SampleOverlap(_Counts):
    """Dice and IoU within each sample, averaged over samples: `dice` and `iou` without class 0, the same
    `_with_background`, and `dice/CLASS` and `iou/CLASS`. A class is left out where neither mask holds it.
    """

    def empty(self) -> np.ndarray:
        """Totals and counts, of Dice and IoU, for each class and the two means."""
        return np.zeros((2, 2, len(self.classes) + 2))

    def update(self, state: np.ndarray, reduced: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        for pair in zip(*reduced, strict=True):
            scores = class_scores(self._count_margins(pair))
            values = np.array(
                [[*own, mean_of_seen(own[1:]), mean_of_seen(own)] for own in (scores["dice"], scores["iou"])]
            )
            state = state + np.stack([np.nan_to_num(values), ~np.isnan(values)])
        return state

    def compute(self, state: np.ndarray) -> dict[str, float]:
        means = dict(
            zip(("dice", "iou"), (state[0] / np.where(state[1], state[1], np.nan)).tolist(), strict=True)
        )
        values = {name: own[-2] for name, own in means.items()}
        values |= {f"{name}_with_background": own[-1] for name, own in means.items()}
        return values | {
            f"{name}/{label}": own[at] for name, own in means.items() for at, label in enumerate(self.classes)
        }
