"""Things that all replicas must do together."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from polytrain.errors import PolytrainError
from polytrain.native.models import NativeModel
from polytrain.program import Program
from polytrain.protocols import Strategy

T = TypeVar("T")


def on_chief(strategy: Strategy, work: Callable[[], T]) -> T:
    """Do `work` on the chief alone. Every process gets its result, or its error."""
    if strategy.processes == 1:
        return work()
    result, error = None, None
    if strategy.rank == 0:
        try:
            result = work()
        except PolytrainError as raised:
            error = raised
    result, error = strategy.broadcast((result, error))
    if error is not None:
        raise error
    return result


def require_same(strategy: Strategy, settings: Mapping[str, Any]) -> None:
    chiefs, *others = strategy.gather(settings)
    for rank, own in enumerate(others, 1):
        for name, value in chiefs.items():
            if own.get(name) != value:
                raise PolytrainError(
                    f"The processes differ in {name}: {value} on replica 0, and {own.get(name)} on replica {rank}. "
                    "Give each the same data and settings; polytrain splits the data itself."
                )


def share_buffers(strategy: Strategy, program: Program) -> None:
    """Give every replica the first one's buffers, as unsynchronised batch norm lets them drift apart."""
    if strategy.processes * strategy.local_replicas == 1:
        return
    if names := [name for name, entry in program.entries.items() if entry.is_buffer]:
        strategy.set_weights(on_chief(strategy, lambda: strategy.weights(names)))


def share_start(strategy: Strategy, program: Program) -> None:
    """Each process has drawn a native model's weights for itself."""
    if strategy.processes > 1 and isinstance(program.model, NativeModel):
        strategy.set_weights(on_chief(strategy, strategy.weights))
