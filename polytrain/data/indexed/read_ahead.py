"""Reads arrays or a data set as far ahead of the step as leaves each sample's random draws repeatable."""

from collections.abc import Callable, Generator, Hashable, Iterable
from contextlib import closing
from functools import partial
from itertools import tee
from typing import Generic

from polytrain.data.indexed.draws import HeldDraw
from polytrain.data.indexed.readers import RowReader
from polytrain.data.loading import global_draws, holdings
from polytrain.data.loading.frameworks import UnseededDraw
from polytrain.data.loading.loader import Loader
from polytrain.data.loading.prefetch import Job, Output, WorkerProcesses, prefetch
from polytrain.errors import warn

# A thread cannot tell its own draws from those of a step or a hook. After this many alarms, it stops trying.
_MOST_ALARMS = 3


class ReadAhead(Generic[Job, Output]):
    """Runs `work`, a method of `reader`. Each call of `read` sees the data as it is then."""

    def __init__(self, reader: RowReader, work: Callable[[Job], Output], loader: Loader, name: str) -> None:
        self._reader, self._work, self._loader, self._name = reader, work, loader, name
        self._processes: WorkerProcesses[Job, Output] | None = None
        self._copied: list[Hashable] | None = None

    def read(self, jobs: Iterable[Job], is_last: bool = True) -> Generator[Output, None, None]:
        if not (self._loader.processes and self._loader.workers):
            return self._in_threads(jobs)
        if self._processes is not None and holdings.summary(self._loader) != self._copied:
            self.close()
        if self._processes is None:
            self._processes = WorkerProcesses(self._work, self._loader.workers)
            self._copied = None if is_last else holdings.summary(self._loader)
        return self._processes.map(jobs)

    def close(self) -> None:
        if self._processes is not None:
            self._processes.close()
            self._processes = None

    def _in_threads(self, jobs: Iterable[Job]) -> Generator[Output, None, None]:
        """Threads share the generators with each other and with the step, so they draw only from the data's own."""
        draws, alarms = self._reader.draws, 0
        watched = partial(draws.watched, self._work)
        while draws.needs_watching and not draws.uses_global:
            (ahead, jobs), given = tee(jobs), 0
            try:
                with global_draws.watched(), closing(prefetch(watched, ahead, self._threads())) as outputs:
                    for output in outputs:
                        next(jobs)
                        given += 1
                        yield output
                return
            except HeldDraw:
                draws.seed_held()
            except UnseededDraw:
                # No step runs while the first job is read, so a draw then is the data set's.
                alarms += 1
                draws.uses_global = not given or alarms >= _MOST_ALARMS
        yield from prefetch(self._work, jobs, self._threads())

    def _threads(self) -> int:
        draws, workers = self._reader.draws, self._loader.workers
        if self._reader.is_on_device:
            return 0  # another thread's kernels would break the capture of a CUDA graph
        most = 0 if draws.uses_global else 1 if draws.uses_held else workers
        if workers > max(most, 1):
            warn(
                f"{self._name} is not read in parallel, as its threads would share a random generator that is in use. "
                "Set processes=True, or augment with the rng of a sample(index, rng) method."
            )
        return min(workers, most)
