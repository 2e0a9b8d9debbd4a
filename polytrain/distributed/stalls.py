"""Tells from the processes' heartbeats whether a job hangs, and which process holds it up."""

import sys
import sysconfig
import traceback
from pathlib import Path
from typing import NamedTuple

from polytrain.distributed import progress
from polytrain.errors import TRACEBACK, listing

_MOST_FRAMES = 20
_PACKAGES = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"), str(Path(__file__).parents[1]))


class Beat(NamedTuple):
    marks: int
    ticks: int
    is_excused: bool
    is_in_call: bool
    is_in_package: bool
    """Whether it is in an installed package's code, as a process that waits for another is."""
    stack: str | None
    """None stands for that of the last beat."""
    pause: float = 0.0
    """The seconds until the next, which are more while it is in a call with a longer limit."""


def current_beat(thread: int | None) -> Beat:
    """`thread` is the one that is in a call of the Trainer, if any."""
    frame = None if thread is None else sys._current_frames().get(thread)
    frames = traceback.extract_stack(frame, _MOST_FRAMES) if frame else traceback.StackSummary()
    made, is_in_package = progress.current, bool(frames) and frames[-1].filename.startswith(_PACKAGES)
    is_excused = made.excuses > 0 or made.is_starting
    return Beat(made.marks, made.ticks, is_excused, thread is not None, is_in_package, "".join(frames.format()))


class StallDetector:
    """Time counts only as `passed` is told of it, so a job that was suspended as a whole has not hung."""

    def __init__(self) -> None:
        self._beats: dict[int, Beat] = {}
        self._silences: dict[int, float] = {}
        self._standstill = 0.0

    def hear(self, rank: int, beat: Beat) -> None:
        last = self._beats.get(rank)
        if last is None or last[:4] != beat[:4]:
            self._standstill = 0.0
        self._beats[rank] = beat._replace(stack=last.stack) if last and beat.stack is None else beat
        self._silences[rank] = 0.0

    def restart(self) -> None:
        """Time that passed under another limit does not count against this one."""
        self._standstill, self._silences = 0.0, dict.fromkeys(self._silences, 0.0)

    def passed(self, seconds: float) -> None:
        self._standstill += seconds
        for rank, beat in self._beats.items():
            self._silences[rank] = self._silences[rank] + seconds if beat.is_in_call else 0

    def culprit(self, limit: float, processes: int) -> tuple[int, str] | None:
        """The rank to blame, and the cause. Only a detector that hears all `processes` can tell more than silence."""
        for rank, seconds in self._silences.items():
            if seconds > max(limit, 3 * self._beats[rank].pause):
                return rank, (
                    f"Replica {rank} has given no sign of life for {limit:g} seconds: it was stopped, or its host is "
                    f"frozen. This is where it was last seen.{self._stack(rank)}"
                )
        if self._standstill <= limit or len(self._beats) < processes:
            return None
        fewest = min(beat.marks for beat in self._beats.values())
        behind = sorted(rank for rank, beat in self._beats.items() if beat.marks == fewest)
        if any(self._beats[rank].is_excused or not self._beats[rank].is_in_call for rank in behind):
            return None
        behind = [rank for rank in behind if not self._beats[rank].is_in_package] or behind
        # Those that only wait are mostly in one place.
        stacks = [self._beats[rank].stack for rank in behind]
        first = min(behind, key=lambda rank: stacks.count(self._beats[rank].stack))
        others = listing([str(rank) for rank in behind if rank != first])
        return first, (
            f"Replica {first} has stalled, and the job has made no progress for {limit:g} seconds."
            + (f" These replicas have come no further either: {others}." if others else "")
            + self._stack(first)
        )

    def _stack(self, rank: int) -> str:
        return f"{TRACEBACK}\n{(self._beats[rank].stack or '').rstrip()}"
