"""Follows one call of a loss, to see what each scalar in it is a mean over.

That weighs the batches of an evaluation, and shows which losses may be computed part by part. Each adapter reports
its framework's operations here.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Literal, NamedTuple

from polytrain import backends
from polytrain.losses.base import UNDIVIDED, Count
from polytrain.losses.counts import Confidence, Counts, Denominator, label_candidates
from polytrain.nn import sizes
from polytrain.ops import Tensor
from polytrain.utils import tree
from polytrain.utils.tree import Tree

Operation = Literal["add", "multiply", "divide", "other"]


class LossCall(NamedTuple):
    """A call of one of the framework's own loss functions."""

    denominator_in: Callable[[Tree], Denominator | None]
    """Finds the call's targets among the parts of a batch."""
    is_trusted: bool
    """Whether the model's library made it, and is known to make nothing else of it."""


class Reduction(NamedTuple):
    """Where a scalar comes from. With neither a divisor nor a total, it mixes several."""

    divisor: Count | None = None
    """What a mean is divided by."""
    total: Tensor | None = None
    """The sum that it is proportional to."""
    call: LossCall | None = None


class Reductions:
    def __init__(self) -> None:
        # The tensors are held, so that no id is used again.
        self._known: dict[int, tuple[Tensor, Reduction]] = {}
        self.is_separable = True
        """Whether its means and sums were only scaled and added, and no data chose how many values they are over."""
        self.ignores_labels = False
        """Whether one of them would leave some labels out."""

    def of(self, value: object) -> Reduction | None:
        return self._known[id(value)][1] if id(value) in self._known else None

    def count_of(self, value: Tensor) -> Count | None:
        """What `value` is a mean over."""
        return (self.of(value) or Reduction()).divisor

    def note(self, result: Tensor, reduction: Reduction) -> None:
        self._known[id(result)] = result, reduction

    def derive(self, operation: Operation, operands: Sequence[object], result: Tensor) -> None:
        """`result` is a scalar that is no mean or sum itself."""
        found = list(map(self.of, operands))
        known = [reduction for reduction in found if reduction is not None]
        if not known:
            return
        first = known[0]
        if operation == "divide" and found[0] is not None and first.total is not None:
            self.is_separable &= len(known) == 1
            return self.note(result, Reduction(operands[1] if len(known) == 1 else known[1].total))
        is_scaled = len(known) == 1 and (operation != "divide" or found[0] is not None)
        self.is_separable &= operation == "add" or (is_scaled and operation != "other")
        if is_scaled:
            return self.note(result, first._replace(call=None) if operation == "other" else first)
        counts = [reduction.divisor for reduction in known if reduction.total is None]
        if operation == "add" and not counts:
            return self.note(result, Reduction(total=result))
        # A sum beside a mean is a penalty on the weights.
        is_one_mean = counts and all(_are_same(count, counts[0]) for count in counts)
        return self.note(result, Reduction(counts[0] if is_one_mean else None))

    def counts(self, terms: Mapping[str, Tensor], batch: Tree) -> Counts:
        """Finds in `batch` what the `terms` that were computed from it are divided by."""
        by_term, calls = {}, []
        for term, value in terms.items():
            count, total, call = self.of(value) or Reduction()
            if total is not None:
                by_term[term] = Denominator(_undivided)
            elif call is not None and (found := call.denominator_in(batch)):
                by_term[term] = found
                calls.append(call)
            elif type(count) is int and count != tree.count_rows(batch):
                parts = [part for part, leaf in label_candidates(batch) if math.prod(leaf.shape) == count]
                if parts:
                    by_term[term] = Denominator(sizes.count, parts[0])
        are_calls = 0 < len(calls) == len(terms)
        if are_calls and all(call.is_trusted for call in calls):
            return Counts(by_term, Confidence.CERTAIN)
        if not self.is_separable:
            return Counts(by_term, Confidence.NONE, len(self._known))
        may_miss_labels = self.ignores_labels and not are_calls
        confidence = Confidence.POSSIBLE if may_miss_labels else Confidence.CERTAIN_AFTER_TRIAL
        return Counts(by_term, confidence, len(self._known))


def _are_same(count: Count, other: Count) -> bool:
    return count is other or (type(count) is type(other) is int and count == other)


def _undivided(batch: Tree) -> int:
    return UNDIVIDED


@contextmanager
def watching(enabled: bool = True) -> Iterator[Reductions]:
    reductions = Reductions()
    with ExitStack() as stack:
        for backend in backends.imported() if enabled else ():
            stack.enter_context(backend.tensor_functions().reporting_reductions(reductions))
        yield reductions
