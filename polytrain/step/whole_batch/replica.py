"""What splitting the model's calls needs of a framework."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from polytrain.data.loading.frameworks import Sources
from polytrain.ops import Tensor
from polytrain.utils.tree import Tree

AnyLayer = Any
"""A module of the model, of any framework."""
Form = tuple[int, ...] | None
"""The shape of a tensor that has rows."""
Replay = Callable[[], AbstractContextManager[object]]
"""Inside, a module is as it was at some earlier time, and whatever changes in it is dropped."""
PartCall = Callable[[list[Tree]], Tree]
"""Calls a module with the leaves of its arguments."""


class Replica(Protocol):
    index: int
    """Its number among the replicas of all processes."""
    keeps_first: bool
    """Whether a call's first part keeps its activations, or else its last."""
    takes_pieces: bool
    """Whether the model's inputs reach the interception untouched."""

    def random_sources(self) -> Sources:
        """The framework's generators, but for those that `replay` covers."""
        return {}

    def mode_of(self, module: AnyLayer) -> object:
        """Plain values that differ whenever a call of the module may do something else than it did in its trial."""

    def ignored(self, module: AnyLayer) -> set[int]:
        """The ids of its parameters and of batch norm's statistics, which a trial need not look at."""

    def exchange(
        self, forms: list[list[Form]], sizes: Sequence[Sequence[int]], rows: int | None
    ) -> list[list[list[Form]]]:
        """Each replica's shapes for each of its micro-batches. The other arguments are those of `Joiner.join`."""

    def summed(self, x: Tensor) -> Tensor:
        """The sum over the replicas, whose gradient is the sum of theirs."""

    def agree(self, verdict: bool) -> bool:
        """Whether all replicas have come to it."""
        return verdict

    def can_split(self) -> bool:
        """False inside a transformation of the user's own, such as `vmap` or a traced loop."""

    def can_try(self) -> bool:
        """Whether values are at hand, which they are not in a graph."""
        return True

    def is_fatal(self, error: Exception) -> bool:
        """Whether an error in a trial is the step's too, as running out of memory is."""

    def is_variable(self, x: Tensor) -> bool:
        """Whether it is a weight that all replicas have alike, and that no tensor could stand in for."""
        return False

    def copied(self, x: Tensor) -> Tensor:
        """Without its gradient, where a module could change it in place."""
        return x

    def mask_of(self, leaf: object) -> Tensor | None:
        """Which of a tensor's positions count, if it carries that along."""

    def set_mask(self, x: Tensor, mask: Tensor) -> None: ...

    def with_mask(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Applies `function` to `x`, and to its mask."""
        result = function(x)
        if (mask := self.mask_of(x)) is not None:
            self.set_mask(result, function(mask))
        return result

    def replay(self, module: AnyLayer) -> Replay:
        """Take note of a module's state, such as batch norm's statistics and the seeds of its dropout."""

    def trying(
        self, module: AnyLayer, training: bool | None, gradients: bool
    ) -> AbstractContextManager[Callable[[], bool]]:
        """For calls that nobody asked for, in the given mode. It gives what tells if they have changed more
        than a `Rollback` sees.
        """

    def prepared(self, method: Callable[..., Tree]) -> Callable[..., Tree]:
        """A module's method as the parts call it, which may be compiled."""
        return method

    def run(
        self,
        module: AnyLayer,
        call: PartCall,
        leaves: list[Tree],
        key: object,
        valid: bool,
        replay: Replay | None,
    ) -> Tree:
        """Make one part's call. With `replay`, keep no activations, and make it again in the backward pass."""
