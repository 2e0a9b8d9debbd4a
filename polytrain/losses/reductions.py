"""Follows one call of a loss, to see what each scalar in it is a mean over.

That weighs the batches of an evaluation, and shows which losses may be computed part by part. Each adapter reports
its framework's operations here.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, NamedTuple

from polytrain import ops
from polytrain.ops import Tensor

Operation = Literal["add", "multiply", "divide", "other"]


class Call(NamedTuple):
    """A call of one of the framework's own loss functions."""

    function: Callable[..., Tensor]
    """With its options bound."""
    targets: Tensor
    is_in_transformers: bool


class Reduction(NamedTuple):
    """Where a scalar comes from. With neither a count nor a total, it mixes several."""

    count: Any = None
    """What a mean is divided by."""
    total: Tensor | None = None
    """The sum that it is proportional to."""
    call: Call | None = None


_MIXED = Reduction()


class Reductions:
    def __init__(self) -> None:
        # The tensors are held, so that no id is used again.
        self._known: dict[int, tuple[Tensor, Reduction]] = {}
        self.is_linear = True
        """Whether its means and sums were only scaled and added."""
        self.selects = False
        """Whether the data decided how many values one of them is over, as a mask does."""
        self.ignores_labels = False
        """Whether one of them would leave some labels out."""

    def __len__(self) -> int:
        return len(self._known)

    def of(self, value: Any) -> Reduction | None:
        return self._known[id(value)][1] if id(value) in self._known else None

    def note(self, result: Tensor, reduction: Reduction) -> None:
        self._known[id(result)] = result, reduction

    def derive(self, operation: Operation, operands: Sequence[Any], result: Tensor) -> None:
        """`result` is a scalar that is no mean or sum itself."""
        found = list(map(self.of, operands))
        known = [reduction for reduction in found if reduction is not None]
        if not known:
            return
        first = known[0]
        if operation == "divide" and found[0] is not None and first.total is not None:
            self.selects |= len(known) > 1
            count = operands[1] if len(known) == 1 else known[1].total
            return self.note(result, Reduction(count))
        is_scaled = len(known) == 1 and (operation != "divide" or found[0] is not None)
        self.is_linear &= operation == "add" or (is_scaled and operation != "other")
        if is_scaled:
            return self.note(result, first._replace(call=None) if operation == "other" else first)
        counts = [reduction.count for reduction in known if reduction.total is None]
        if operation == "add" and not counts:
            return self.note(result, Reduction(total=result))
        # A sum beside a mean is a penalty on the weights.
        is_one_mean = counts and all(_are_same(count, counts[0]) for count in counts)
        return self.note(result, Reduction(counts[0]) if is_one_mean else _MIXED)

    def count_of(self, value: Any) -> Any:
        """What `value` is a mean over, or None."""
        return (self.of(value) or _MIXED).count


def _are_same(count: Any, other: Any) -> bool:
    return count is other or (type(count) is type(other) is int and count == other)


@contextmanager
def watching(enabled: bool = True) -> Iterator[Reductions]:
    reductions = Reductions()
    with ExitStack() as stack:
        for adapter in ops._adapters if enabled else ():
            stack.enter_context(adapter.reporting_reductions(reductions))
        yield reductions
