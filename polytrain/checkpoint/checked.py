"""Holds a store that a user wrote to the `Checkpoint` protocol."""

import copy
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from polytrain.checkpoint.base import Checkpoint
from polytrain.checkpoint.format import DamagedCheckpoint
from polytrain.checkpoint.snapshot import Snapshot
from polytrain.errors import PolytrainError, listing
from polytrain.migration.checkpoints import migrate_checkpoint
from polytrain.storage.values import decode

_METHODS = [name for name in vars(Checkpoint) if not name.startswith("_")]


class CheckedStore:
    """Each failure of the store becomes a PolytrainError that names it, which reaches every process."""

    def __init__(self, store: Any) -> None:
        missing = [name for name in _METHODS if not callable(getattr(store, name, None))]
        if isinstance(store, type) or missing == _METHODS:
            raise PolytrainError(
                f"{store!r} is not a checkpoint store. Give an object as polytrain.protocols.Checkpoint describes, or "
                "give a folder as `out`."
            )
        self.store, self.name = store, type(store).__name__
        if missing:
            raise PolytrainError(
                f"{self} lacks {listing(missing)}. Add what polytrain.protocols.Checkpoint describes."
            )

    def __str__(self) -> str:
        return f"The checkpoint store {self.name}"

    @contextmanager
    def _calling(self, call: str) -> Iterator[None]:
        try:
            yield
        except DamagedCheckpoint as error:
            raise DamagedCheckpoint(f"{self.name}.{call}: {error}") from error
        except Exception as error:
            cause = str(error) if isinstance(error, PolytrainError) else f"{type(error).__name__}: {error}"
            raise PolytrainError(
                f"{self} failed in {call}: {cause.rstrip('.')}. Mend that, then start or resume the run."
            ) from error

    def steps(self) -> list[int]:
        with self._calling("steps()"):
            return sorted({operator.index(step) for step in self.store.steps()})

    def save(self, snapshot: Snapshot) -> str:
        with self._calling(f"save() at step {snapshot.step}"):
            location = self.store.save(snapshot)
            # Older checkpoints are deleted next.
            if snapshot.step not in self.store.steps():
                raise PolytrainError("steps() does not list that step afterwards")
        return str(location or self.name)

    def load(self, step: int) -> Snapshot:
        with self._calling(f"load({step})"):
            found = self.store.load(step)
            if not isinstance(found, Snapshot):
                raise PolytrainError(f"it gave a {type(found).__name__}, and not a protocols.Snapshot")
            if {found.step, found.state["step"]} != {step}:
                raise PolytrainError("it gave the snapshot of another step")
            decode(found.state, found.training)  # raises if an array is missing
            # Training may go on in the memory of these arrays, which the store may still hold.
            snapshot = Snapshot(step, *copy.deepcopy((found.state, found.weights, found.training)))
            migrate_checkpoint(snapshot.state, snapshot.weights)
            return snapshot

    def delete(self, step: int) -> None:
        with self._calling(f"delete({step})"):
            self.store.delete(step)
            self._require_gone(step)

    def set_aside(self, step: int) -> str:
        with self._calling(f"set_aside({step})"):
            location = self.store.set_aside(step)
            self._require_gone(step)
        return str(location or self.name)

    def _require_gone(self, step: int) -> None:
        """A later resume would take it for the run's last."""
        if step in self.store.steps():
            raise PolytrainError("steps() still lists that step afterwards")
