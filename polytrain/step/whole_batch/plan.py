"""Which steps are joined, and how their rows lie over micro-batches and replicas."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import starmap
from typing import Any, NamedTuple

from polytrain.data.loading.batch import Batch, Shard
from polytrain.step.whole_batch import pieces
from polytrain.step.whole_batch.pieces import Form, Sizes
from polytrain.utils import tree


class Split(NamedTuple):
    """One step, as all replicas know it."""

    rows: Sizes
    """Padding has none."""
    is_ragged: bool
    """Whether some part of the batch cannot be joined, as its micro-batches differ in more than their rows."""
    has_rows: bool
    """Whether all its parts have one row for each sample, which the nodes of joined graphs do not."""


@dataclass
class Plan:
    """What the Trainer has found out about the loss and the data."""

    is_opaque: bool = False
    """Whether the loss must see the whole batch."""
    evaluates_whole: bool = False
    """Whether it must in evaluation."""
    may_go_by_parts: bool = False
    """Whether it added up over the parts of one batch. That serves where there is no whole batch to see."""
    communicates: bool = False
    """Whether it has collectives of its own, and so expects one replica's rows."""
    evaluates_together: bool = False
    """Whether it has those in evaluation."""
    has_given_parts: bool = False
    """Whether the user's loader or collate function makes each micro-batch."""
    evaluation_parts: int = 1
    """The parts in which the model takes an evaluation's batch."""
    needs_gradients: bool = False
    """Whether the user's code differentiates in evaluation too."""
    is_trial: bool = False
    """Whether a batch is scored only to compare its loss with that of its parts."""

    @property
    def shares_draws(self) -> bool:
        """Whether all replicas must draw alike outside the model, as each calls the loss on the same batch."""
        return self.is_opaque and not self.communicates

    @contextmanager
    def evaluating_in(self, parts: int) -> Iterator[None]:
        before, self.evaluation_parts = self.evaluation_parts, parts
        try:
            yield
        finally:
            self.evaluation_parts = before

    @contextmanager
    def trying(self) -> Iterator[None]:
        self.is_trial = True
        try:
            yield
        finally:
            self.is_trial = False

    def split_of(self, batch: Batch, gather: Callable[[Any], list[Any]]) -> Split | None:
        """None where each micro-batch gets a loss of its own. All processes call this together."""
        if not self.is_opaque:
            return None
        described = [list(map(_described, replica)) for replica in zip(*batch.shards, strict=True)]
        replicas = [list(starmap(_Part, replica)) for process in gather(described) for replica in process]
        parts = [part for replica in replicas for part in replica if part.rows]
        if len(replicas[0]) * (1 if self.communicates else len(replicas)) == 1:
            return None
        are_targets_ragged = not pieces.can_join([part.targets for part in parts])
        if are_targets_ragged and self.may_go_by_parts:
            return None
        return Split(
            tuple(tuple(part.rows for part in micro_batch) for micro_batch in zip(*replicas, strict=True)),
            are_targets_ragged or not pieces.can_join([part.inputs for part in parts]),
            all(_has_rows((*part.inputs, *part.targets)) for part in parts),
        )


class _Part(NamedTuple):
    rows: int
    inputs: list[Form]
    targets: list[Form]


def _described(shard: Shard) -> tuple[int, list[Form], list[Form]]:
    inputs = [] if type(shard.inputs) is tree.Whole else pieces.forms(shard.inputs)
    return tree.count_rows(shard.inputs) if shard.valid else 0, inputs, pieces.forms(shard.targets)


def _has_rows(forms: Sequence[Form]) -> bool:
    return len({form and form[0] for form in forms}) == 1 and None not in forms
