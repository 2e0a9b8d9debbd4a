"""What a store of checkpoints is."""

from collections.abc import Callable, Sequence
from typing import Protocol

from polytrain.checkpoint.format import DamagedCheckpoint
from polytrain.checkpoint.snapshot import Snapshot
from polytrain.errors import warn


class Checkpoint(Protocol):
    """A store for the checkpoints of one run, with at most one for each step.

    Pass an object with these five methods as `Trainer(checkpoint=...)`. The Trainer decides when to save, which
    checkpoints to delete and which one to resume from.

    Only the first process calls the store. It makes one call at a time, but not always from the same thread, because
    checkpoints are saved in the background.
    """

    def steps(self) -> list[int]:
        """Return the steps whose saves were completed, oldest first."""

    def save(self, snapshot: Snapshot) -> str:
        """Store all of the snapshot or none of it, replacing any checkpoint of the same step.

        Args:
            snapshot: The run at `snapshot.step`. `snapshot.to_bytes()` gives it as one value.

        Returns:
            Where it was stored, for the log.
        """

    def load(self, step: int) -> Snapshot:
        """Return the snapshot that was saved for a step.

        Args:
            step: One of `steps()`.

        Raises:
            DamagedCheckpoint: If it is not as it was written. The Trainer then takes the one before it.
        """

    def delete(self, step: int) -> None:
        """Delete a checkpoint that is no longer needed.

        Args:
            step: One of `steps()`.
        """

    def set_aside(self, step: int) -> str:
        """Take a checkpoint out of `steps()` without deleting it, because the run goes on from an earlier one.

        Args:
            step: One of `steps()`. The same step may be set aside again later.

        Returns:
            Where it is now, for a warning.
        """


def latest(steps: Sequence[int], load: Callable[[int], Snapshot], *, resumes: bool = True) -> Snapshot | None:
    """The newest checkpoint. A resume may take an older one in place of a damaged one, as it makes up the steps."""
    damage = []
    for step in reversed(steps):
        try:
            snapshot = load(step)
        except DamagedCheckpoint as error:
            damage.append(str(error))
            continue
        if damage and not resumes:
            raise DamagedCheckpoint(
                f"{' '.join(damage)} The checkpoint of step {step} is whole. Load that one by its own path, or resume "
                "the run, which takes the lost steps again."
            )
        for message in damage:
            warn(f"{message} Using the checkpoint of step {step}.")
        return snapshot
    if damage:
        raise DamagedCheckpoint(f"{' '.join(damage)} No other is left: restore a copy, or start the run again.")
    return None
