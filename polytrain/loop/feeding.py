"""Takes the training batches from their source, each when the loop needs it."""

import time
from collections.abc import Generator

from polytrain.data.iterables.source import IterableSource
from polytrain.data.loading.batch import Batch
from polytrain.data.loading.sources import Source
from polytrain.loop.interrupts import CtrlC
from polytrain.state import RunState


class Feed:
    """A loader of the user's own shows that its epoch has ended only when it is asked for another batch."""

    def __init__(self, source: Source, state: RunState, ctrl_c: CtrlC) -> None:
        self._state, self._ctrl_c = state, ctrl_c
        self._is_loader = isinstance(source, IterableSource)
        self._has_length = source.steps_per_epoch is not None
        read = source.epochs if isinstance(source, IterableSource) else source.batches
        self._batches: Generator[Batch | None, None, None] = read(state.step, state.epoch, state.position)
        self._waiting: Batch | None = None
        self.has_failed = False
        """Whether a signal has ended the loader's workers too. Several processes could not agree on that in time."""

    def next(self) -> Batch | None:
        """None if the epoch has ended, or if the loader has failed."""
        batch, self._waiting = self._waiting, None
        if batch is not None or self.has_failed:
            return batch
        started = time.perf_counter()
        try:
            self._ctrl_c.is_loading = True
            return next(self._batches)
        except Exception:
            self.has_failed = bool(self._state.requests.signal) and self._state.strategy.processes == 1
            if self.has_failed:
                return None
            raise
        finally:
            self._ctrl_c.is_loading = False
            self._state.data_seconds += time.perf_counter() - started

    def advance(self, batch: Batch) -> None:
        """Counts a step. After what should be a loader's last batch, the loader is run to its end, as a loop would."""
        if not (self._is_loader and batch.ends_epoch):
            return self._state.advance(batch)
        self._state.advance(batch._replace(ends_epoch=False))
        if self._is_at_end():
            self._state.epoch, self._state.position = self._state.epoch + 1, 0

    def ends_unannounced(self) -> bool:
        """Whether a loader without a length has just given its last batch. It reads the next to find out."""
        return not self._has_length and self._state.position > 0 and self._is_at_end()

    def _is_at_end(self) -> bool:
        self._waiting = self.next()
        return self._waiting is None and not self.has_failed

    def close(self) -> None:
        self._batches.close()
