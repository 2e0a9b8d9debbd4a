"""Finds out how the processes' loaders divide the data, so that each row counts once."""

import zlib
from collections.abc import Iterable, Iterator, Sized
from itertools import chain, islice, zip_longest
from typing import Any

import numpy as np

from polytrain.data.iterables.user_loader import Sampling, UserLoader
from polytrain.data.loading import device_tensors, fingerprints, generators, holdings
from polytrain.data.loading.batch import Shard
from polytrain.data.loading.source import Reading
from polytrain.errors import PolytrainError
from polytrain.utils.tree import Tree


def checksum_of_rows(pair: Tree) -> int:
    """The same for the same rows in any order."""
    arrays = fingerprints.arrays_of(pair)
    return sum(zlib.crc32(row.tobytes()) for array in arrays for row in np.atleast_1d(array))


class PassContents:
    """What one pass over a loader has given."""

    def __init__(self) -> None:
        self._total = self._in_order = 0
        self._downloads = device_tensors.Downloads(self._add)

    def _add(self, pair: Tree) -> None:
        self._total += (value := checksum_of_rows(pair))
        self._in_order = hash((self._in_order, value))

    def noting(self, shards: Iterable[Shard]) -> Iterator[Shard]:
        for shard in shards:
            self._downloads(shard[:2])
            yield shard

    def is_same_everywhere(self, reading: Reading, in_order: bool = False) -> bool:
        self._downloads.finish()
        return len(set(reading.gather(self._in_order if in_order else self._total))) == 1


class SharedDataset:
    """A data set that each process's loader reads by index. All of them make the same calls."""

    def __init__(self, loader: UserLoader, sampling: Sampling, reading: Reading) -> None:
        self._loader, self._sampling, self._reading = loader, sampling, reading
        self.is_whole = False
        """Whether each process would read all of it."""

    @classmethod
    def find(cls, loader: UserLoader, reading: Reading) -> "SharedDataset | None":
        sampling = loader.sampling
        shared = cls(loader, sampling, reading) if sampling and isinstance(sampling.batches, Sized) else None
        marks = reading.gather(shared and shared._length_and_indices())
        if not shared or not sampling or None in marks or len({length for length, _ in marks}) > 1:
            return None
        is_split = sampling.is_distributed or len({indices for _, indices in marks}) > 1
        if not sampling.is_distributed and reading.sharded is None:
            are_same = fingerprints.are_same_everywhere(shared._samples, reading.gather)
            if are_same is False:
                return None
            if are_same is None and not is_split:
                raise PolytrainError(
                    f"{reading.name} does not repeat its samples, so the processes cannot tell whether they have the "
                    "same. If each has all of the data, pass data.Loader(loader, sharded=False). If each has a part of "
                    "its own, pass sharded=True."
                )
        shared.is_whole = not (is_split if reading.sharded is None else reading.sharded)
        return shared

    def _length_and_indices(self) -> tuple[int, int] | None:
        """The data set's length, and a checksum of the indices that are read, with all that is random made the same."""
        try:
            with generators.left_unchanged(self._loader.data) as sources:
                generators.seed_all(sources, 0)
                sampler: Any = self._sampling.indices or self._sampling.batches
                # Some samplers have a length, and no end.
                drawn = list(islice(sampler, len(sampler) + 1))
                if len(drawn) > len(sampler):
                    return None
                indices = np.fromiter(drawn if self._sampling.indices else chain.from_iterable(drawn), np.int64)
                return len(self._loader.dataset), zlib.crc32(np.sort(indices).tobytes())
        except Exception:  # it is then read as any other loader is, which reports a fault in its place
            return None

    def _samples(self, number: int) -> list[Tree]:
        dataset, collate = self._loader.dataset, self._loader.collate or list
        with generators.left_unchanged(self._loader.data) as sources:
            generators.seed_all(sources, 0)
            indices = fingerprints.spread(len(dataset), number).tolist()
            return [self._reading.as_pair(collate([dataset[index]])) for index in indices]

    def set_draws_apart(self) -> None:
        """Each process has a copy of the data set's generators. Those that may choose the epoch's samples stay alike."""
        dataset, rank = self._loader.dataset, self._reading.layout.rank
        if rank and not holdings.with_set_epoch(dataset):
            ordering = {
                id(source.generator) for source in generators.held_by(self._sampling.batches, dataset).values()
            }
            held = generators.held_by((dataset, self._loader.collate)).items()
            generators.set_apart(
                {path: source for path, source in held if id(source.generator) not in ordering}, rank
            )

    def dealt(self) -> UserLoader:
        """This process's batches of one pass, in the order that the chief draws."""
        layout = self._reading.layout
        return self._sampling.loader_of(self._drawn(by_all=False)[0][layout.rank :: layout.processes])

    def without_repeats(self) -> tuple[UserLoader, np.ndarray]:
        """This process's batches less a distributed sampler's padding, and the index of each row of all processes."""
        everyones = self._drawn(by_all=True)
        seen: set[int] = set()
        for batches in everyones if self._sampling.is_distributed else ():
            for at, batch in enumerate(batches):
                batches[at] = [index for index in dict.fromkeys(batch) if index not in seen]
                seen.update(batch)
            batches[:] = filter(None, batches)
        in_turn = (batch for turn in zip_longest(*everyones, fillvalue=[]) for batch in turn)
        indices = np.fromiter(chain.from_iterable(in_turn), np.int64)
        return self._sampling.loader_of(everyones[self._reading.layout.rank]), indices

    def _drawn(self, by_all: bool) -> list[list[list[int]]]:
        """Each process's batches, which are exchanged as arrays."""
        batches = list(self._sampling.batches) if by_all or not self._reading.layout.rank else []
        sent = (
            np.fromiter(chain.from_iterable(batches), np.int64),
            np.cumsum(list(map(len, batches)), dtype=int),
        )
        return [
            [part.tolist() for part in np.split(flat, ends)[:-1]] for flat, ends in self._reading.gather(sent)
        ]
