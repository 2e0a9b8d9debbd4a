"""Counts in any batch what the terms of a loss were seen to be divided by in one."""

from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import NamedTuple

from polytrain.losses.base import Count, Weights
from polytrain.ops import Tensor
from polytrain.utils import tree
from polytrain.utils.tree import Tree


class Denominator(NamedTuple):
    """What a term is divided by: what `counter` gives for one `part` of the batch."""

    counter: Callable[[Tensor], Count]
    part: str | int | None = None
    is_shifted: bool = False
    """Whether each position predicts the next, so that the first label does not count."""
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


class Confidence(IntEnum):
    """How far the denominators that one batch showed hold for all."""

    NONE = 0
    POSSIBLE = 1
    """They could. Only a trial on parts of a batch shows that the loss couples no rows."""
    CERTAIN_AFTER_TRIAL = 2
    """They then do, as no label that is left out can go uncounted."""
    CERTAIN = 3
    """The loss is the very one that the model's library takes over its labels, as Transformers does."""


class Counts(NamedTuple):
    by_term: dict[str, Denominator]
    """Any other term is a mean over rows, if it is a mean at all."""
    confidence: Confidence = Confidence.NONE
    scalars: int = 0
    """How many the loss computed on the way."""

    def summary(self) -> list[object]:
        """Equal on processes that have found the same."""
        parts = [[term, found.part, found.is_shifted] for term, found in self.by_term.items()]
        return [int(self.confidence), self.scalars, parts]

    def weights(self, batch: Tree, rows: Count) -> Weights:
        counted = {term: found.counter(found.labels(batch)) for term, found in self.by_term.items()}
        return counted[""] if "" in counted else counted | {"": rows} if counted else rows


def label_candidates(batch: Tree) -> list[tuple[str | int | None, Tensor]]:
    """The batch's tensors by key. Labels come first, as a language model's inputs may equal them in one batch."""
    parts: list[tuple[str | int | None, Tensor]]
    if isinstance(batch, Mapping):
        parts = sorted(
            batch.items(), key=lambda pair: not ("label" in str(pair[0]) or "target" in str(pair[0]))
        )
    else:
        parts = [*reversed(list(enumerate(batch)))] if isinstance(batch, tuple) else [(None, batch)]
    return [(part, leaf) for part, leaf in parts if getattr(leaf, "ndim", 0)]
