"""Which steps are joined, and how their rows lie over micro-batches and replicas."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import starmap
from typing import NamedTuple

from polytrain.data.loading.batch import Batch, Shard
from polytrain.step.whole_batch import pieces
from polytrain.step.whole_batch.pieces import PieceLengths
from polytrain.step.whole_batch.replica import Form
from polytrain.utils import tree
from polytrain.utils.tree import Tree


class Split(NamedTuple):
    """One step, as all replicas know it."""

    rows: PieceLengths
    """Padding has none."""
    is_ragged: bool
    """Whether some part of the batch cannot be joined, as its micro-batches differ in more than their rows."""
    has_rows: bool
    """Whether all its parts have one row for each sample, which the nodes of joined graphs do not."""
    samples: PieceLengths | None = None
    """If its parts differ in length, the lengths of the shortest."""
    is_whole: bool = False
    """Whether each replica has read all of the batch. `rows` then tells only how many parts there are."""


@dataclass
class WholeBatchPlan:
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
    differentiates: bool = False
    """Whether it takes gradients itself, as a gradient penalty does."""
    mixes_rows: bool | None = None
    """Whether the model was seen to give one row outputs that depend on the others."""
    whole_split: Split | None = None
    """Set where each replica collates the whole batch, as what that makes of a micro-batch may not be joined."""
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

    def split_of(self, batch: Batch, gather: Callable[[Tree], list[Tree]]) -> Split | None:
        """None where each micro-batch gets a loss of its own. All processes call this together."""
        if not self.is_opaque or self.whole_split is not None:
            return self.whole_split
        described = [list(map(_described, replica)) for replica in zip(*batch.shards, strict=True)]
        replicas = [list(starmap(_Part, replica)) for process in gather(described) for replica in process]
        parts = [part for replica in replicas for part in replica if part.rows]
        if len(replicas[0]) * (1 if self.communicates else len(replicas)) == 1:
            return None
        are_targets_ragged = not pieces.can_join([part.targets for part in parts])
        if are_targets_ragged and self.may_go_by_parts:
            return None
        by_micro_batch = list(zip(*replicas, strict=True))
        return Split(
            tuple(tuple(part.rows for part in micro_batch) for micro_batch in by_micro_batch),
            are_targets_ragged or not pieces.can_join([part.inputs for part in parts]),
            all(_has_rows(part.forms) for part in parts),
            _shortest(by_micro_batch, parts),
        )


class _Part(NamedTuple):
    rows: int
    inputs: list[Form]
    targets: list[Form]

    @property
    def forms(self) -> list[Form]:
        return [*self.inputs, *self.targets]


def _described(shard: Shard) -> tuple[int, list[Form], list[Form]]:
    inputs = [] if type(shard.inputs) is tree.WholeBatch else pieces.forms(shard.inputs)
    return tree.count_rows(shard.inputs) if shard.valid else 0, inputs, pieces.forms(shard.targets)


def _shortest(by_micro_batch: Sequence[Sequence[_Part]], parts: Sequence[_Part]) -> PieceLengths | None:
    """Of the leaves that could be joined, if they differ in length."""
    places = range(min(len(part.forms) for part in parts))
    lengths = {
        tuple(tuple(part.rows and (part.forms[at] or (0,))[0] for part in row) for row in by_micro_batch)
        for at in places
        if pieces.can_join([[part.forms[at]] for part in parts])
    }
    return min(lengths, key=lambda sizes: (sum(map(sum, sizes)), sizes)) if len(lengths) > 1 else None


def _has_rows(forms: Sequence[Form]) -> bool:
    return len({form and form[0] for form in forms}) == 1 and None not in forms
