"""What splitting the model's calls needs of a framework."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from polytrain.data.loading.generators import Sources
from polytrain.ops import Tensor
from polytrain.utils.tree import Tree

Replay = Callable[[], AbstractContextManager[Any]]
"""Inside, a module is as it was at some earlier time, and whatever changes in it is dropped."""


class Replica(Protocol):
    index: int
    """Its number among the replicas of all processes."""
    keeps_first: bool
    """Whether a call's first part keeps its activations, or else its last."""
    takes_pieces: bool
    """Whether the model's inputs reach the interception untouched."""

    def random_sources(self) -> Sources:
        """The framework's generators, but for those that `replay` covers."""

    def mode_of(self, module: Any) -> Any:
        """Plain values that differ whenever a call of the module may do something else than it did in its trial."""

    def ignored(self, module: Any) -> set[int]:
        """The ids of its parameters and of batch norm's statistics, which a trial need not look at."""

    def exchange(
        self, forms: list[list[Any]], sizes: Sequence[Sequence[int]], rows: int | None
    ) -> list[list[list[Any]]]:
        """Each replica's shapes for each of its micro-batches. The other arguments are those of `Joiner.join`."""

    def summed(self, x: Tensor) -> Tensor:
        """The sum over the replicas, whose gradient is the sum of theirs."""

    def agree(self, verdict: bool) -> bool:
        """Whether all replicas have come to it."""

    def can_split(self) -> bool:
        """False inside a transformation of the user's own, such as `vmap` or a traced loop."""

    def can_try(self) -> bool:
        """Whether values are at hand, which they are not in a graph."""

    def replay(self, module: Any) -> Replay:
        """Take note of a module's state, such as batch norm's statistics and the seeds of its dropout."""

    def trying(
        self, module: Any, training: bool | None, gradients: bool
    ) -> AbstractContextManager[Callable[[], bool]]:
        """For calls that nobody asked for, in the given mode. It gives what tells if they have changed more
        than a `Rollback` sees.
        """

    def prepared(self, method: Callable[..., Tree]) -> Callable[..., Tree]:
        """A module's method as the parts call it, which may be compiled."""

    def run(
        self,
        module: Any,
        call: Callable[[list[Any]], Tree],
        leaves: list[Any],
        key: Any,
        valid: bool,
        replay: Replay | None,
    ) -> Tree:
        """Make one part's call. With `replay`, keep no activations, and make it again in the backward pass."""

    def is_fatal(self, error: Exception) -> bool:
        """Whether an error in a trial is the step's too, as running out of memory is."""
