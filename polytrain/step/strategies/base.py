"""The default of each member that a strategy may leave out."""

import copy
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol, TypeVar

import numpy as np

from polytrain.errors import PolytrainError
from polytrain.nn.twins import Built
from polytrain.step.program import Program
from polytrain.step.values import Scored, ScoredStep
from polytrain.utils.sharding import ArrayShard
from polytrain.utils.tree import Tree

T = TypeVar("T")


class Peers(Protocol):
    """Passes values between the processes."""

    def gather(self, value: T) -> list[T]: ...

    def broadcast(self, value: T) -> T: ...


class BaseStrategy:
    """One replica in one process, which holds all weights. `FullStrategy` says what each member means."""

    backend = ""
    rank, processes, local_replicas, shard_count = 0, 1, 1, 1
    static_shapes = is_sharded = takes_tensors = splits_calls = traces_steps = undoes_steps = False
    runs_python = can_score = True
    timeout = 1800.0
    built: Built
    _channel: Peers | None = None

    def setup(self, program: Program) -> None:
        if "program" in vars(self):
            raise PolytrainError(f"This {type(self).__name__} already serves a Trainer. Make one for each.")
        self.program = program

    def model_scope(self, training: bool) -> AbstractContextManager[None]:
        return nullcontext()

    def native_rates(self, optimizer: str) -> list[float]:
        return []

    def read_scores(self) -> list[ScoredStep]:
        return []

    def to_host(self, scores: list[Scored]) -> list[Scored]:
        return scores

    def running_statistics(self) -> list[str]:
        return self.built.running_statistics()

    def verify(self, inputs: Tree, outputs: Tree, targets: Tree, phase: str | None) -> None:
        pass

    def traced_shapes(self) -> list[object]:
        return []

    def set_traced_shapes(self, saved: Sequence[object]) -> None:
        pass

    def gather(self, value: T) -> list[T]:
        return [value] if self._channel is None else self._channel.gather(value)

    def broadcast(self, value: T) -> T:
        return value if self._channel is None else self._channel.broadcast(value)

    def share_buffers(self) -> None:
        pass

    def weights(self, names: Sequence[str] | None = None) -> dict[str, np.ndarray]:
        raise NotImplementedError

    def weight_shards(self, names: Sequence[str] | None = None) -> dict[str, np.ndarray | ArrayShard]:
        return dict(self.weights(names))

    def shard_rows(self, name: str) -> range | None:
        return None

    def initialise(self) -> None:
        pass

    def unsharded_model(self) -> Any:
        return copy.deepcopy(self.built.root)

    def peak_memory(self) -> int | None:
        return None

    def is_out_of_memory(self, error: BaseException) -> bool:
        return False

    def describe(self) -> dict[str, object]:
        return {"backend": self.backend, "strategy": type(self).__name__}
