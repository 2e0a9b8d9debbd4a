"""Counts in any batch what the terms of a loss were seen to be divided by in one."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from polytrain.losses.base import UNDIVIDED, Loss, Weights
from polytrain.losses.reductions import Call, Reductions
from polytrain.nn import sizes
from polytrain.ops import Tensor
from polytrain.utils import tree
from polytrain.utils.tree import Tree
from polytrain_torch import losses as torch_losses


class Denominator(NamedTuple):
    """What `loss` divides by, for one part of the batch."""

    part: str | int | None
    is_shifted: bool
    """Whether each position predicts the next, so that the first label does not count."""
    loss: Loss
    start: int | None = None
    """The position of the logits that scores the first label, if those of a learned prompt stand in front."""

    def labels(self, batch: Tree) -> Tensor:
        labels = tree.part(batch, self.part, "labels")
        return labels[..., 1:] if self.is_shifted else labels

    def logits(self, logits: Tensor, batch: Tree) -> Tensor:
        """The positions that the labels are scored against."""
        if self.start is None:
            return logits[..., :-1, :]
        return logits[..., self.start : self.start + self.labels(batch).shape[-1], :]

    def __call__(self, batch: Tree) -> Weights:
        return self.loss.weights(self.labels(batch))


class Counts(NamedTuple):
    by_term: dict[str, Denominator]
    """Any other term is a mean over rows, if it is a mean at all."""
    is_possible: bool = False
    """Whether these could hold for every batch. Only a trial on parts of one shows that the loss couples no rows."""
    is_certain: bool = False
    """Whether they then do, as no label that is left out can go uncounted."""
    is_transformers: bool = False
    """Whether the loss is the very one that a model of Transformers has taken over its labels."""
    scalars: int = 0
    """How many it computed on the way."""

    def summary(self) -> list[Any]:
        """Equal on processes that have found the same."""
        return [self[1:], *([term, count.part, count.is_shifted] for term, count in self.by_term.items())]

    def weights(self, batch: Tree, rows: Weights) -> Weights:
        counted = {term: denominator(batch) for term, denominator in self.by_term.items()}
        return counted[""] if "" in counted else counted | {"": rows} if counted else rows


UNKNOWN = Counts({})


class _Summed(Loss):
    def weights(self, targets: Tree) -> Weights:
        return UNDIVIDED


class _OverElements(Loss):
    def weights(self, targets: Tree) -> Weights:
        return sizes.count(targets)


def find(terms: Mapping[str, Tensor], reductions: Reductions, batch: Tree) -> Counts:
    by_term, calls = {}, []
    for term, value in terms.items():
        if (reduction := reductions.of(value)) is None:
            continue
        if reduction.total is not None:
            by_term[term] = Denominator(None, False, _Summed())
        elif reduction.call is not None and (found := _of_call(reduction.call, batch)) is not None:
            by_term[term] = found
            calls.append(reduction.call)
        elif type(reduction.count) is int and (found := _of_size(reduction.count, batch)) is not None:
            by_term[term] = found
    are_calls = 0 < len(calls) == len(terms)
    if are_calls and all(call.is_in_transformers for call in calls):
        return Counts(by_term, True, True, True)
    is_possible = reductions.is_linear and not reductions.selects
    return Counts(
        by_term,
        is_possible,
        is_possible and (are_calls or not reductions.ignores_labels),
        False,
        len(reductions),
    )


def _of_size(count: int, batch: Tree) -> Denominator | None:
    """None unless a part of the batch has as many elements, and they are not its rows."""
    parts = [part for part, leaf in _parts(batch) if math.prod(leaf.shape) == count != tree.count_rows(batch)]
    return Denominator(parts[0], False, _OverElements()) if parts else None


def _of_call(call: Call, batch: Tree) -> Denominator | None:
    """None unless the call's targets are a part of the batch."""
    function: Any = call.function
    loss: Any = torch_losses.adopt(function)
    has_labels = "ignore_index" in function.keywords
    if has_labels and call.targets.is_floating_point():
        return None
    seen, ignored = call.targets.flatten(), function.keywords.get("ignore_index")
    candidates = [
        Denominator(part, is_shifted, loss)
        for part, leaf in _parts(batch)
        for is_shifted in ([False, True] if has_labels and leaf.ndim > 1 else [False])
    ]
    for candidate in candidates:
        labels = candidate.labels(batch)
        if _is_equal(labels.flatten(), seen):
            return candidate
        # Transformers shifts the labels, and fills the last position with the ignored label.
        is_filled = candidate.is_shifted and len(seen) == labels.numel() + labels[..., :1].numel()
        if is_filled and _is_equal(labels, seen.view(*labels.shape[:-1], -1)[..., :-1]):
            return candidate
    # A prompt that is learned puts ignored labels in front.
    for candidate in candidates if has_labels else ():
        labels = candidate.labels(batch)
        if _is_equal(labels[labels != ignored], seen[seen != ignored]):
            return candidate._replace(start=_start_of(labels, seen))
    return None


def _start_of(labels: Tensor, seen: Tensor) -> int | None:
    """Where the labels stand in each row of those that the loss saw."""
    if labels.ndim < 2 or len(seen) % labels[..., 0].numel():
        return None
    rows, length = seen.view(*labels.shape[:-1], -1), labels.shape[-1]
    starts = range(rows.shape[-1] - length + 1)
    return next((start for start in starts if _is_equal(labels, rows[..., start : start + length])), None)


def _parts(batch: Tree) -> list[tuple[Any, Tensor]]:
    """Labels first, as a language model's inputs may equal them in the batch that is watched."""
    if isinstance(batch, Mapping):
        found = sorted(
            batch.items(), key=lambda pair: not any(word in str(pair[0]) for word in ("label", "target"))
        )
    else:
        found = list(enumerate(batch))[::-1] if isinstance(batch, tuple) else [(None, batch)]
    return [(part, leaf) for part, leaf in found if getattr(leaf, "ndim", 0)]


def _is_equal(labels: Tensor, seen: Tensor) -> bool:
    return labels.shape == seen.shape and bool((labels.to(seen) == seen).all())
