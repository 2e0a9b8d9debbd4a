"""Things that all replicas must do together."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from polytrain.errors import PolytrainError
from polytrain.nn.module import Parameter, named_weights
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
    weights = named_weights(program.model).items()
    if names := [name for name, weight in weights if weight.persistent and not isinstance(weight, Parameter)]:
        strategy.set_weights(on_chief(strategy, lambda: strategy.weights(names)))
