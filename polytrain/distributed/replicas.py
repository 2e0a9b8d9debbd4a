"""Things that all replicas must do together."""

from collections.abc import Callable, Mapping
from typing import TypeVar, cast

from polytrain.errors import PolytrainError
from polytrain.native.models import NativeModel
from polytrain.step.program import Program
from polytrain.step.strategies.capabilities import FullStrategy

T = TypeVar("T")


def on_chief(strategy: FullStrategy, work: Callable[[], T]) -> T:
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


def on_all(strategy: FullStrategy, work: Callable[[], T]) -> T:
    """Do `work` on every process. Each gets its own result, or all get the first one's error."""
    result, error = None, None
    try:
        result = work()
    except PolytrainError as raised:
        error = raised
    if first := next(filter(None, strategy.gather(error)), None):
        raise first
    return cast(T, result)


def require_same(strategy: FullStrategy, settings: Mapping[str, object]) -> None:
    chiefs, *others = strategy.gather(settings)
    for rank, theirs in enumerate(others, 1):
        for name, value in chiefs.items():
            if theirs.get(name) != value:
                raise PolytrainError(
                    f"The processes differ in {name}: {value} on replica 0, and {theirs.get(name)} on replica {rank}. "
                    "Give each the same data and settings; polytrain splits the data itself."
                )


def share_buffers(strategy: FullStrategy, program: Program) -> None:
    """Give every replica the first one's buffers, as unsynchronised batch norm lets them drift apart."""
    if strategy.processes * strategy.local_replicas == 1:
        return
    strategy.share_buffers()
    if names := [name for name, entry in program.entries.items() if entry.is_buffer]:
        strategy.set_weights(on_chief(strategy, lambda: strategy.weights(names)))


def share_start(strategy: FullStrategy, program: Program) -> None:
    """Each process has drawn a native model's weights for itself. A strategy that shards them has seen to that."""
    if strategy.processes > 1 and isinstance(program.model, NativeModel) and not strategy.is_sharded:
        strategy.set_weights(on_chief(strategy, lambda: strategy.weights(list(program.entries))))
        if program.model.shares_extra_state:
            # Each process may have adapted a layer to its own data.
            program.model.set_extra_state(on_chief(strategy, program.model.extra_state))
