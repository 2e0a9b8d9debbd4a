"""Finds out how the processes' data is divided, so that each row counts once."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Iterator, Sized
from itertools import chain, islice, zip_longest
from typing import TYPE_CHECKING, Any

import numpy as np

from polytrain.data.loading import device_tensors, generators, holdings
from polytrain.data.loading.batch import Opaque, Shard
from polytrain.data.loading.collation import ArrayReader, Reader, as_pair
from polytrain.errors import PolytrainError
from polytrain.utils import tree
from polytrain.utils.arrays import as_numpy
from polytrain.utils.tree import Tree

if TYPE_CHECKING:
    from polytrain.data.loading.sources import Reading

# How many samples are compared between the processes, of arrays and of a data set, which may be slow to read.
_COMPARED_ROWS, _COMPARED_SAMPLES = 64, 4
# If a part of each sample is random, the rest may be only a label.
_COMPARED_RANDOM_SAMPLES = 24


def checksum(pair: Any) -> int:
    """The same for the same rows in any order."""
    return sum(zlib.crc32(row.tobytes()) for own in arrays_of(pair) for row in np.atleast_1d(own))


def arrays_of(batch: Tree) -> list[np.ndarray]:
    return [own for leaf in tree.leaves(batch) for own in _arrays(leaf)]


def _arrays(leaf: Any) -> list[np.ndarray]:
    if not isinstance(leaf, Opaque):
        array = as_numpy(leaf)
        return [np.vectorize(_text_checksum, [np.int64])(array) if array.dtype.hasobject else array]
    parts: Any = leaf.value if isinstance(leaf.value, tuple) else getattr(leaf.value, "to_dict", dict)()
    return [as_numpy(part) for part in tree.leaves(parts) if hasattr(part, "__array__")]


def _text_checksum(text: Any) -> int:
    return zlib.crc32(text if isinstance(text, bytes) else str(text).encode(errors="replace"))


def _is_same(values: list[Any]) -> bool:
    return all(value == values[0] for value in values)


def require_same_samples(reader: Reader, reading: Reading) -> None:
    """Each process takes its share of arrays or a data set, so of data that is split already it would miss most."""
    way_out = "Give each process all of it, or batch each part in a loader and pass data.Loader(loader, sharded=True)."
    if reading.sharded:
        raise PolytrainError(
            f"{reading.name} has sharded=True, but polytrain splits arrays and data sets among the processes itself. "
            f"{way_out}"
        )
    is_arrays = isinstance(reader, ArrayReader)

    def read(samples: int) -> list[Tree]:
        indices = _spread(reader.length, _COMPARED_ROWS if is_arrays else samples)
        return (
            [reader.eval_shards(indices)[0][:2]]
            if is_arrays
            else [reader.probe(at, 0) for at in indices.tolist()]
        )

    lengths = reading.gather(reader.length)
    if not _is_same(lengths):
        cause = f"has {min(lengths)} samples on one process and {max(lengths)} on another"
    elif reading.sharded is None and not _are_same_samples(read, reading):
        cause = "differs between the processes"
        way_out += " If it may differ, as random data does, pass data.Loader(data, sharded=False)."
    else:
        return
    raise PolytrainError(
        f"{reading.name} {cause}. Each reads only its share of what it is given, so rows would be missed. {way_out}"
    )


def _spread(length: int, number: int) -> np.ndarray:
    return np.unique(np.linspace(0, length - 1, number).astype(int))


def _are_same_samples(read: Callable[[int], list[Tree]], reading: Reading) -> bool | None:
    """Whether `read` gives the same samples on all processes. None if all that would tell is random.

    A fault is left to be reported when training or evaluation reads that sample.
    """

    def digests(samples: int) -> list[list[list[float]]] | None:
        try:
            return [list(map(_digest, arrays_of(sample))) for sample in read(samples)]
        except Exception:
            return None

    for samples in (_COMPARED_SAMPLES, _COMPARED_RANDOM_SAMPLES):
        firsts = reading.gather(first := digests(samples))
        if None in firsts or not (
            differing := set().union(*(_differing(firsts[0], other) for other in firsts[1:]))
        ):
            return True
    # A data set may augment with a generator that cannot be found. Then it does not repeat itself either.
    random = set().union(*(_differing(first, digests(samples) or []) for _ in range(2)))
    if not differing <= (random := set().union(*reading.gather(sorted(random)))):
        return False
    varying = _differing(firsts[0][1:], firsts[0][:-1])
    return True if varying - random else None


def _digest(array: np.ndarray) -> list[float]:
    values = np.nan_to_num(array.ravel()[:: array.size // 2**16 + 1].astype(np.float64), posinf=0, neginf=0)
    return [float(values @ np.cos(np.arange(values.size))), float(np.abs(values).sum())]


def _differing(first: Any, second: Any) -> set[int]:
    """Which of a sample's arrays differ in any sample, by more than two machines may round differently."""
    pairs: Iterable[Any] = zip_longest(first, second, fillvalue=[])
    return {
        number
        for pair in pairs
        for number, (one, other) in enumerate(zip_longest(*pair, fillvalue=[np.nan, np.nan]))
        if not np.allclose(one, other, rtol=0, atol=np.nan_to_num(1e-6 * one[1]))
    }


class Contents:
    """What one pass over a loader has given."""

    def __init__(self) -> None:
        self._total = self._in_order = 0
        self._downloads = device_tensors.Downloads(self._add)

    def _add(self, pair: Tree) -> None:
        self._total += (value := checksum(pair))
        self._in_order = hash((self._in_order, value))

    def noting(self, shards: Iterable[Shard]) -> Iterator[Shard]:
        for shard in shards:
            self._downloads(shard[:2])
            yield shard

    def is_same_everywhere(self, reading: Reading, in_order: bool = False) -> bool:
        self._downloads.finish()
        return _is_same(reading.gather(self._in_order if in_order else self._total))


class IndexedLoader:
    """A loader that reads the same data set by index on each process. All of them make the same calls."""

    def __init__(self, loader: Any, adapter: Any, reading: Reading) -> None:
        self._loader, self._adapter, self._reading = loader, adapter, reading
        self._batch_sampler = adapter.batch_sampler(loader)
        self._sampler = getattr(self._batch_sampler, "sampler", None)
        self._is_distributed = getattr(self._sampler or self._batch_sampler, "num_replicas", 1) > 1
        self.is_whole = False
        """Whether each process would read all of it."""

    @classmethod
    def open(cls, loader: Any, reading: Reading) -> IndexedLoader | None:
        adapters = [own for own in generators.loading_modules() if isinstance(own.batch_sampler(loader), Sized)]
        found = cls(loader, adapters[0], reading) if adapters else None
        marks = reading.gather(found and found._marks())
        if found is None or None in marks or not _is_same([data for data, _ in marks]):
            return None
        is_split = found._is_distributed or not _is_same([indices for _, indices in marks])
        if not found._is_distributed and reading.sharded is None:
            are_same = _are_same_samples(found._samples, reading)
            if are_same is False:
                return None
            if are_same is None and not is_split:
                raise PolytrainError(
                    f"{reading.name} does not repeat its samples, so the processes cannot tell whether they have the "
                    "same. If each has all of the data, pass data.Loader(loader, sharded=False). If each has a part of "
                    "its own, pass sharded=True."
                )
        found.is_whole = not (is_split if reading.sharded is None else reading.sharded)
        return found

    def _marks(self) -> tuple[int, int] | None:
        """The data set's length, and a checksum of the indices that are read, with all that is random made the same."""
        try:
            with generators.borrowed(self._loader) as sources:
                generators.seed_all(sources, 0)
                # Some samplers have a length, and no end.
                sampler = self._sampler or self._batch_sampler
                drawn = list(islice(sampler, len(sampler) + 1))
                if len(drawn) > len(sampler):
                    return None
                indices = np.fromiter(drawn if self._sampler else chain.from_iterable(drawn), np.int64)
                return len(self._loader.dataset), zlib.crc32(np.sort(indices).tobytes())
        except Exception:  # it is then read as any other loader is, which reports a fault in its place
            return None

    def set_draws_apart(self) -> None:
        """Each process has a copy of the data set's generators. Those that may choose the epoch's samples stay alike."""
        data, rank = self._loader.dataset, self._reading.layout.rank
        ordering = {
            id(source.generator) for source in generators.held_by(self._batch_sampler, but=data).values()
        }
        held = generators.held_by((data, self._loader.collate_fn))
        if rank and not holdings.with_set_epoch(data):
            generators.set_apart(
                {path: source for path, source in held.items() if id(source.generator) not in ordering}, rank
            )

    def _samples(self, samples: int) -> list[Tree]:
        loader, reading = self._loader, self._reading
        with generators.borrowed(loader) as sources:
            generators.seed_all(sources, 0)
            indices = _spread(len(loader.dataset), samples).tolist()
            batches = (loader.collate_fn([loader.dataset[index]]) for index in indices)
            return [
                as_pair(own, reading.float_type, reading.needs_targets, "", reading.parts) for own in batches
            ]

    def dealt(self) -> Iterable[Any]:
        """This process's batches of one pass, in the order that the chief draws."""
        layout = self._reading.layout
        batches = self._drawn(by_all=False)[0]
        return self._reading_only(batches[layout.rank :: layout.processes])

    def without_repeats(self) -> tuple[Iterable[Any], np.ndarray]:
        """This process's batches less a distributed sampler's padding, and the index of each row of all processes."""
        everyones = self._drawn(by_all=True)
        if self._is_distributed:
            seen: set[int] = set()
            for batches in everyones:
                for at, batch in enumerate(batches):
                    batches[at] = [index for index in dict.fromkeys(batch) if index not in seen]
                    seen.update(batch)
                batches[:] = filter(None, batches)
        in_turn = (batch for turn in zip_longest(*everyones, fillvalue=[]) for batch in turn)
        indices = np.fromiter(chain.from_iterable(in_turn), np.int64)
        return self._reading_only(everyones[self._reading.layout.rank]), indices

    def _drawn(self, by_all: bool) -> list[list[list[int]]]:
        own = list(self._batch_sampler) if by_all or not self._reading.layout.rank else []
        packed = (
            np.fromiter(chain.from_iterable(own), np.int64),
            np.cumsum([len(batch) for batch in own], dtype=int),
        )
        return [
            [part.tolist() for part in np.split(flat, ends)[:-1]] for flat, ends in self._reading.gather(packed)
        ]

    def _reading_only(self, batches: list[list[int]]) -> Iterable[Any]:
        return self._adapter.with_batches(self._loader, batches)
