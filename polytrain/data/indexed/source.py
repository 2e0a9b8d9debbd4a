"""Arrays or a data set, as streams of batches for this process."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from functools import cached_property
from itertools import count, islice

import numpy as np

from polytrain.data.indexed.plan import BatchPlan
from polytrain.data.indexed.read_ahead import ReadAhead
from polytrain.data.indexed.readers import ArrayReader, RowReader
from polytrain.data.loading import device_tensors, fingerprints, holdings
from polytrain.data.loading.batch import Batch, Shard
from polytrain.data.loading.collation import empty_error
from polytrain.data.loading.loader import Loader
from polytrain.data.loading.prefetch import Job, Output
from polytrain.data.loading.source import DEFAULT_BATCH_SIZE, BatchSource, Reading, ReplicaLayout
from polytrain.errors import PolytrainError, require_count
from polytrain.utils.origins import is_polytrains


class PlannedSource(BatchSource):
    """polytrain orders, batches and splits it itself."""

    loader: Loader
    batch_size: int

    def __init__(self, reader: RowReader, loader: Loader, reading: Reading) -> None:
        self.reader, self.loader, self.reading = reader, loader, reading
        if not reader.length:
            raise empty_error(reading.name)
        if reading.layout.processes > 1:
            self._require_same_samples()
        size = DEFAULT_BATCH_SIZE if reading.batch_size is None else reading.batch_size
        self.batch_size = require_count("batch_size", size)
        self.plan = self._plan()
        self.steps_per_epoch, self.all_targets = self.plan.steps_per_epoch, reader.targets
        self.windows, self.advice = loader.windows, reader.advice
        self._is_watched = False
        self._epoch: int | None = None

    def _require_same_samples(self) -> None:
        """Each process takes its share, so of data that is split already it would miss most."""
        reading = self.reading
        way_out = "Give each process all of it, or batch each part in a loader and pass data.Loader(loader, sharded=True)."
        if reading.sharded:
            raise PolytrainError(
                f"{reading.name} has sharded=True, but polytrain splits arrays and data sets among the processes itself. "
                f"{way_out}"
            )
        if len(set(lengths := reading.gather(self.reader.length))) > 1:
            cause = f"has {min(lengths)} samples on one process and {max(lengths)} on another"
        elif reading.sharded is False or fingerprints.are_same_everywhere(
            self.reader.compared_samples, reading.gather
        ):
            return
        else:
            cause = "differs between the processes"
            way_out += " If it may differ, as random data does, pass data.Loader(data, sharded=False)."
        raise PolytrainError(
            f"{reading.name} {cause}. Each reads only its share of what it is given, so rows would be missed. {way_out}"
        )

    def _plan(self) -> BatchPlan:
        reading, order = self.reading, getattr(self.loader.data, "order", None)
        return BatchPlan(
            self.reader.length,
            self.batch_size,
            reading.seed,
            reading.shuffle,
            reading.drop_last,
            order if callable(order) else None,
            self.loader.epoch_parts,
        )

    def identity(self) -> dict[str, object]:
        return {
            "batch_size": self.batch_size,
            "data length": self.plan.length,
            "shuffle": self.reading.shuffle,
            "drop_last": self.reading.drop_last,
            "epoch_parts": self.plan.parts if self.plan.parts > 1 else None,
        }

    @cached_property
    def fingerprint(self) -> fingerprints.Fingerprint | None:
        is_by_epoch = self.reading.epoch and holdings.with_set_epoch(self.loader)
        return None if is_by_epoch else self.reader.fingerprint()

    def begin_fit(self, previous: BatchSource | None, position: int, is_saved: bool, is_watched: bool) -> None:
        self._is_watched = is_watched

    def batches(self, step: int, epoch: int, position: int) -> Generator[Batch, None, None]:
        layout = ReplicaLayout() if self.trains_whole else self.reading.layout
        copies = self.reading.layout.local_replicas // layout.local_replicas
        if self.loader.on_device:
            shards, rows, _ = self.reader.train_step(next(self.plan.steps(layout, 0, 0)))
            shards = [shards[0] * copies] if copies > 1 else shards
            for number, planned in enumerate(self.plan.steps(layout, epoch, position), step):
                yield Batch(number, shards, rows, planned.ends_epoch, repeats=True)
        is_fixed, numbers = self._is_fixed(), count(step)
        with closing(ReadAhead(self.reader, self.reader.train_step, self.loader, self.reading.name)) as ahead:
            for current in count(epoch):
                self._set_epoch(current)
                self.reader.refresh()
                plan = self._plan()
                if (left := plan.steps_per_epoch - position) <= 0:
                    raise PolytrainError(
                        f"The run stopped {position} steps into an epoch, but {self.reading.name.lower()} now has only "
                        f"{plan.steps_per_epoch}. If a hook changes its length, let the hook's on_start do so again."
                    )
                # The next epoch is not read before this one has ended, as the data may be changed then.
                steps = islice(plan.steps(layout, current, position), None if is_fixed else left)
                with closing(ahead.read(steps, is_last=is_fixed)) as read:
                    for shards, rows, ends_epoch in read:
                        shards = [shards[0] * copies] if copies > 1 else shards
                        # A collate function may make any number of rows.
                        yield Batch(next(numbers), shards, rows, ends_epoch, self.reading.collate is None)
                position = 0

    def _is_fixed(self) -> bool:
        """Whether nothing but polytrain's own code has the data in hand."""
        is_arrays = isinstance(self.reader, ArrayReader)
        if is_arrays and not self.loader.workers:
            return True
        is_plain = is_arrays or is_polytrains(type(self.loader.data))
        return is_plain and not (self._is_watched or holdings.with_set_epoch(self.loader))

    def _set_epoch(self, epoch: int) -> None:
        if epoch != self._epoch and not isinstance(self.reader, ArrayReader):
            holdings.set_epoch(self.loader, epoch)
        self._epoch = epoch

    def first_shard(self, training: bool) -> Shard | None:
        if self.reading.epoch is not None and self._epoch is None:
            self._set_epoch(self.reading.epoch)
        with self.reader.draws.looking():
            if training:
                shard = self.reader.train_shard(next(self.plan.steps(self.reading.layout, 0, 0)).rows[0][0])
            else:
                shard = self.reader.eval_shards(np.arange(min(self._eval_rows(), self.reader.length)))[0]
        return device_tensors.on_host(shard)

    def eval_shards(self) -> Generator[tuple[int, Shard], None, None]:
        self.reader.refresh()
        layout, rows, length = self.reading.layout, self._eval_rows(), self.reader.length
        starts = range(layout.rank * rows, length, layout.processes * rows)
        jobs = (np.arange(start, min(start + rows, length)) for start in starts)
        with closing(self._read(self.reader.eval_shards, jobs)) as read:
            for start, shards in zip(starts, read, strict=True):
                yield from enumerate(shards, start)

    def batch_of(self, number: int) -> int:
        return number // (self.loader.batch_size or self.batch_size)

    @property
    def parts_of_batch(self) -> int:
        return self._shards_of_batch() if self.evaluates_whole else 1

    def _shards_of_batch(self) -> int:
        layout = self.reading.layout
        return layout.replicas * (1 if self.loader.batch_size else layout.accumulate)

    def _eval_rows(self) -> int:
        rows = self.loader.batch_size or self.batch_size
        return rows if self.evaluates_whole else math.ceil(rows / self._shards_of_batch())

    def dealt_shards(self, batches: int, rank: int, processes: int) -> Iterator[Shard]:
        steps = self.plan.steps(ReplicaLayout(), 0, 0)
        share = islice(steps, rank, min(batches, self.plan.steps_per_epoch), processes)
        return self._read(self.reader.train_shard, (step.rows[0][0] for step in share))

    def _read(self, work: Callable[[Job], Output], jobs: Iterable[Job]) -> Generator[Output, None, None]:
        with closing(ReadAhead(self.reader, work, self.loader, self.reading.name)) as ahead:
            yield from ahead.read(jobs)
