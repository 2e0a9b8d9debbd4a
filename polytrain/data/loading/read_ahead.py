"""Reads arrays or a data set as far ahead of the step as leaves each sample's random draws repeatable."""

from collections.abc import Callable, Generator, Hashable, Iterable
from contextlib import closing
from functools import partial
from itertools import tee
from typing import Any

from polytrain.data.loading import generators, global_draws, holdings
from polytrain.data.loading.collation import Reader
from polytrain.data.loading.loader import Loader
from polytrain.data.loading.prefetch import Processes, prefetch
from polytrain.errors import warn

# A thread cannot tell its own draws from those of a step or a hook. After this many alarms, it stops trying.
_MOST_ALARMS = 3


class ReadAhead:
    """Runs `work`, a method of `reader`. Each call of `read` sees the data as it is then."""

    def __init__(self, reader: Reader, work: Callable[[Any], Any], loader: Loader, name: str) -> None:
        self._reader, self._work, self._loader, self._name = reader, work, loader, name
        self._processes: Processes | None = None
        self._copied: list[Hashable] | None = None

    def read(self, jobs: Iterable[Any], is_last: bool = True) -> Generator[Any, None, None]:
        if not (self._loader.processes and self._loader.workers):
            return self._in_threads(jobs)
        if self._processes is not None and holdings.summary(self._loader) != self._copied:
            self.close()
        if self._processes is None:
            self._processes = Processes(self._work, self._loader.workers)
            self._copied = None if is_last else holdings.summary(self._loader)
        return self._processes.map(jobs)

    def close(self) -> None:
        if self._processes is not None:
            self._processes.close()
            self._processes = None

    def _in_threads(self, jobs: Iterable[Any]) -> Generator[Any, None, None]:
        """Threads share the generators with each other and with the step, so they draw only from the data's own."""
        reader, alarms = self._reader, 0
        while reader.may_draw and not reader.draws:
            (ahead, jobs), given = tee(jobs), 0
            work = partial(global_draws.without_draws, partial(reader.watching_held, self._work))
            try:
                with global_draws.watched(), closing(prefetch(work, ahead, self._threads())) as read:
                    for result in read:
                        next(jobs)
                        given += 1
                        yield result
                return
            except generators.HeldDraw:
                reader.seed_held()
            except generators.UnseededDraw:
                # No step runs while the first job is read, so a draw then is the data set's.
                alarms += 1
                reader.draws = not given or alarms >= _MOST_ALARMS
        yield from prefetch(self._work, jobs, self._threads())

    def _threads(self) -> int:
        reader, workers = self._reader, self._loader.workers
        if reader.is_on_device:
            return 0  # another thread's kernels would break the capture of a CUDA graph
        most = 0 if reader.draws else 1 if reader.draws_held else workers
        if workers > max(most, 1):
            warn(
                f"{self._name} is not read in parallel, as its threads would share a random generator that is in use. "
                "Set processes=True, or augment with the rng of a sample(index, rng) method."
            )
        return min(workers, most)
