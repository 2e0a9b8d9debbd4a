"""How wrong a network was on one sample."""

from typing import NamedTuple

import numpy as np


class Judgement(NamedTuple):
    error: float
    """Larger is worse."""
    remark: str
    truth: np.ndarray | None = None
    """Labels, each with its prediction in `predicted`. The label -1 stands for no object."""
    predicted: np.ndarray | None = None


def of_class(label: int, logits: np.ndarray) -> Judgement:
    surprise = float(np.logaddexp.reduce(logits) - logits[label])
    return Judgement(
        surprise, f"{np.exp(-surprise):.0%} for the true class", np.array([label]), np.array([logits.argmax()])
    )


def of_mask(truth: np.ndarray, predicted: np.ndarray, ignore_index: int | None) -> Judgement:
    truth, predicted = (own[truth != ignore_index].astype(np.int64) for own in (truth, predicted))
    classes = max(truth.max(initial=0), predicted.max(initial=0)) + 1
    hits, either = (
        np.bincount(truth[truth == predicted], minlength=classes),
        sum(np.bincount(own, minlength=classes) for own in (truth, predicted)),
    )
    seen = np.flatnonzero(either)
    iou = float(np.mean(hits[seen] / (either - hits)[seen])) if len(seen) else 1.0
    return Judgement(1 - iou, f"mean IoU {iou:.2f}", truth, predicted)


def overlaps(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The IoU of each pair of boxes."""
    shared = np.prod((np.minimum(a[:, None, 2:], b[:, 2:]) - np.maximum(a[:, None, :2], b[:, :2])).clip(0), -1)
    areas = [np.prod(own[:, 2:] - own[:, :2], -1) for own in (a, b)]
    return shared / np.maximum(areas[0][:, None] + areas[1] - shared, 1e-12)


def of_boxes(
    true_boxes: np.ndarray, true_labels: np.ndarray, boxes: np.ndarray, labels: np.ndarray
) -> Judgement:
    """Each detection, best first, takes an object that it overlaps by half: one of its own class if it can."""
    matched, is_free = np.full(len(boxes), -1), np.ones(len(true_boxes), bool)
    for number, row in enumerate(overlaps(boxes, true_boxes)):
        if (merits := (row >= 0.5) * is_free * (row + (true_labels == labels[number]))).any():
            matched[number], is_free[merits.argmax()] = true_labels[merits.argmax()], False
    missed, false = int(is_free.sum()), int((matched != labels).sum())
    return Judgement(
        missed + false,
        f"{missed} missed, {false} wrong",
        np.concatenate([matched, true_labels[is_free]]),
        np.concatenate([labels, np.full(missed, -1)]),
    )
