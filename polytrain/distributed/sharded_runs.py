"""Saves and reads a sharded run, with each process moving its own shards."""

import json
import math
import os
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TypeVar

import numpy as np

from polytrain.checkpoint import format, shards, tensors
from polytrain.checkpoint.folders import CheckpointReader, read_checkpoint, receipt_name, shard_name
from polytrain.checkpoint.format import DamagedCheckpoint
from polytrain.checkpoint.frozen import SharingSnapshot
from polytrain.checkpoint.shards import Listing, ShardSet
from polytrain.checkpoint.snapshot import Snapshot
from polytrain.checkpoint.store import FolderStore, ShardedSnapshot, save_error
from polytrain.distributed import progress
from polytrain.distributed.replicas import on_all, on_chief
from polytrain.errors import PolytrainError
from polytrain.step.strategies.capabilities import FullStrategy
from polytrain.storage.paths import AnyPath, read_json
from polytrain.storage.writing import with_retries
from polytrain.utils.sharding import ArrayShard, local_values
from polytrain.weights import reading
from polytrain.weights.reading import FoundWeights

T = TypeVar("T")

# A network file system may show another host's new file this late.
VISIBLE_WITHIN_SECONDS = 90


class ShardedSave:
    """One save. All processes make it together, and then each goes on in a thread that uses no collective.

    A process leaves a receipt once its files are whole. The chief writes the manifest when it has seen all receipts.
    """

    def __init__(self, strategy: FullStrategy, store: FolderStore, snapshot: Snapshot) -> None:
        self._store, self._rank, self._count = store, strategy.rank, strategy.shard_count
        self._folder, self._deadline = store.being_written(snapshot.step), math.inf

        def begin() -> str:
            with self._explaining():
                store.begin(snapshot.step)
            # An earlier try at this step may have left receipts.
            return secrets.token_hex(8)

        self._token = on_chief(strategy, begin)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each store's client has errors of its own
            raise save_error(
                f"Replica {self._rank} could not save its part of {self._folder}", error
            ) from error

    def write(self, snapshot: Snapshot) -> Snapshot | None:
        """On the chief, this waits for the others, and gives what is left for the store to write."""
        if self._rank >= self._count:  # its shards are copies of another's
            return None
        with self._explaining():
            sets = with_retries(lambda: self._write_shards(snapshot))
            if self._rank:
                return None
            for rank in range(1, self._count):
                for shard_set, files in zip(sets, self._await_receipt(rank), strict=True):
                    shard_set["files"] |= files
        return ShardedSnapshot(
            snapshot.step, snapshot.state, _whole(snapshot.weights), _whole(snapshot.training), sets
        )

    def _write_shards(self, snapshot: Snapshot) -> list[ShardSet]:
        """The sets, with this process's file of each."""
        sets = []
        for part, arrays in (
            (format.WEIGHTS, _split(snapshot.weights)),
            (format.TRAINING, _split(snapshot.training)),
        ):
            file, listing = shard_name(part, self._rank, self._count), Listing()
            with (self._folder / file).writing() as stream:
                chunks = tensors.to_chunks({name: shard.values for name, shard in arrays.items()})
                stream.writelines(shards.checksummed(chunks, listing))
            shapes = {name: shard.shape for name, shard in arrays.items()}
            sets.append(ShardSet(part=part, shapes=shapes, files={file: listing}))
        if isinstance(snapshot, SharingSnapshot):
            files = self._store.frozen.store(snapshot, shards.checksummed)
            sets.append(ShardSet(part=format.WEIGHTS, shapes=snapshot.shapes, files=files))
        if self._rank:
            receipt = {"token": self._token, "files": [shard_set["files"] for shard_set in sets]}
            with (self._folder / receipt_name(self._rank)).writing() as stream:
                stream.write(json.dumps(receipt).encode())
        return sets

    def _await_receipt(self, rank: int) -> list[dict[str, Listing]]:
        file, pause = self._folder / receipt_name(rank), 0.002
        while True:
            is_late = time.monotonic() > self._deadline
            # Listing the folder refreshes what a network file system remembers of it.
            receipt = read_json(file) if file.name in self._folder.names() else None
            if receipt and receipt["token"] == self._token:
                file.remove()
                return receipt["files"]
            if is_late:
                raise OSError(f"the part of replica {rank} did not appear")
            time.sleep(pause := min(1.5 * pause, 0.5))

    def wait_at_most(self, seconds: float) -> None:
        """For the receipts that are still missing."""
        self._deadline = min(self._deadline, time.monotonic() + seconds)


def _split(arrays: Mapping[str, object]) -> dict[str, ArrayShard]:
    return {name: array for name, array in arrays.items() if isinstance(array, ArrayShard)}


def _whole(arrays: format.Arrays) -> dict[str, np.ndarray]:
    return {name: array for name, array in arrays.items() if not isinstance(array, ArrayShard)}


def joined(strategy: FullStrategy, snapshot: Snapshot) -> Snapshot:
    """With whole arrays on the chief, for a store of the user's own."""
    for arrays in (snapshot.weights, snapshot.training):
        for name in _split(arrays):
            pieces = strategy.gather(local_values(arrays[name]))[: strategy.shard_count]
            if strategy.rank == 0:
                arrays[name] = np.concatenate(pieces)
    return snapshot


def require_shared_folder(strategy: FullStrategy, store: FolderStore) -> None:
    """Before training, and not at the first save."""

    def leave_sign() -> str:
        with (sign := store.root / f".seen-by-all-{secrets.token_hex(8)}").writing():
            return sign.name

    name = on_chief(strategy, leave_sign)

    def look() -> None:
        deadline = time.monotonic() + VISIBLE_WITHIN_SECONDS
        with progress.excused():
            while name not in store.root.names():
                if time.monotonic() > deadline:
                    raise PolytrainError(
                        f"Replica {strategy.rank} does not see {store.root}, where it must write its shards. Give "
                        "`out` a folder that all hosts share, or an s3:// or gs:// address."
                    )
                time.sleep(0.2)

    try:
        on_all(strategy, look)
    finally:
        if strategy.rank == 0:
            (store.root / name).remove()


def read_together(
    strategy: FullStrategy, select: format.PartRows, find: Callable[[CheckpointReader], T]
) -> tuple[T, Snapshot | None]:
    """Run `find` on the chief, which decides what to read. Each process reads its own rows of each such checkpoint.

    Returns what `find` gave, and this process's part of the last checkpoint that was read. Damage that one process
    meets is damage to all, so they go back to an earlier checkpoint together.
    """
    last: Snapshot | None = None

    def read_rows(location: str, with_training: bool) -> Snapshot:
        nonlocal last
        last = None
        last = on_all(strategy, lambda: _read_visible(strategy.rank, location, with_training, select))
        return last

    def read(folder: AnyPath, with_training: bool) -> Snapshot:
        return read_rows(*strategy.broadcast((str(folder), with_training)))

    def lead() -> T:
        try:
            return find(read)
        finally:
            strategy.broadcast(None)

    while strategy.rank and (request := strategy.broadcast(None)):
        with suppress(PolytrainError):  # the chief has it too, and decides
            read_rows(*request)
    return on_chief(strategy, lead), last


def _read_visible(rank: int, location: str, with_training: bool, select: format.PartRows) -> Snapshot:
    folder = AnyPath.of(location)
    try:
        with progress.excused():
            return read_checkpoint(folder, with_training, select)
    except DamagedCheckpoint:
        if rank and not folder.exists():
            raise PolytrainError(
                f"Replica {rank} does not see {folder}, where it must read its shards. Put the run where all hosts see it."
            ) from None
        raise


def read_weights(
    strategy: FullStrategy, source: reading.WeightSource, best: bool, select: tensors.RowChoice
) -> FoundWeights:
    """On all processes, each of which reads only the rows that `select` gives, where the source allows that."""
    if not isinstance(source, (str, os.PathLike)):
        return on_chief(strategy, lambda: reading.read(source, best))
    name = os.fspath(source)
    if all(strategy.gather(bool(files := on_all(strategy, lambda: reading.files_of(source))))):
        return FoundWeights(name, on_all(strategy, lambda: reading.read_files(files, select)))
    phase, snapshot = read_together(
        strategy,
        lambda part, *array: select(*array),
        lambda read: reading.find_checkpoint(AnyPath.of(name), with_training=False, best=best, read=read).state[
            "phase"
        ],
    )
    assert snapshot is not None
    model_state = on_chief(strategy, lambda: reading.model_state_of(name, best, snapshot))
    return FoundWeights(name, snapshot.weights, phase, model_state)
