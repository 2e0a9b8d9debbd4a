"""The files of a sharded checkpoint. Each has checksums by the block, so that a part of it can be read and verified."""

from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, TypedDict

import numpy as np

from polytrain.checkpoint import tensors
from polytrain.storage.values import Json
from polytrain.utils.sharding import ArrayShard, rows_of

_BLOCK_BYTES, _MOST_BLOCKS_AT_ONCE = 2**18, 64

Opener = Callable[[str], tuple[IO[bytes], int]]
"""Gives the stream and the size of a file, or raises FileNotFoundError."""
Listing = dict[str, Json]
"""What a manifest says of a file: its size and its checksums."""


class ShardSet(TypedDict):
    """As a manifest lists it: the arrays of one part that are split over the same files."""

    part: str
    shapes: dict[str, tuple[int, ...]]
    files: dict[str, Listing]


def _checksum(block: bytes) -> str:
    import google_crc32c

    return f"{google_crc32c.value(block):08x}"


def checksummed(chunks: Iterable[bytes | memoryview], listing: Listing) -> Iterator[bytes]:
    """The same bytes in blocks. Once they are all taken, `listing` is filled in."""
    sums, size = [], 0
    for block in _blocks(chunks):
        sums.append(_checksum(block))
        size += len(block)
        yield block
    listing |= {"bytes": size, "block": _BLOCK_BYTES, "crc32c": "".join(sums)}


def _blocks(chunks: Iterable[bytes | memoryview]) -> Iterator[bytes]:
    block = b""
    for given in chunks:
        chunk = memoryview(given)
        while chunk:
            room = _BLOCK_BYTES - len(block)
            block, chunk = block + bytes(chunk[:room]), chunk[room:]
            if len(block) == _BLOCK_BYTES:
                yield block
                block = b""
    if block:
        yield block


class _Verified:
    """Fetches the blocks that are asked for, and no others."""

    def __init__(self, name: str, stream: IO[bytes], size: int, listing: Listing) -> None:
        if size != listing["bytes"]:
            raise tensors.Mismatch(f"{name} does not match its checksum")
        self._name, self._stream, self._sums, self._block = name, stream, listing["crc32c"], listing["block"]
        self._held, self._held_from = memoryview(b""), 0
        self.aim(0, 0)

    def aim(self, start: int, stop: int) -> None:
        """The next reads begin at `start`, and go on to `stop`. A store is then asked for many blocks at once."""
        self._position, self._stop = start, stop

    def read(self, count: int) -> bytes:
        pieces = []
        while count:
            if not 0 <= self._position - self._held_from < len(self._held):
                self._fetch(max(self._stop, self._position + count))
            pieces.append(piece := self._held[self._position - self._held_from :][:count])
            if not piece:
                raise tensors.Mismatch(f"{self._name} ends too soon")
            self._position, count = self._position + len(piece), count - len(piece)
        return b"".join(pieces)

    def _fetch(self, stop: int) -> None:
        first = self._position // self._block
        count = min(-(-stop // self._block) - first, _MOST_BLOCKS_AT_ONCE)
        self._stream.seek(first * self._block)
        content = self._stream.read(count * self._block)
        sums = "".join(_checksum(content[at : at + self._block]) for at in range(0, len(content), self._block))
        if sums != self._sums[8 * first : 8 * (first + count)]:
            raise tensors.Mismatch(f"{self._name} does not match its checksum")
        self._held, self._held_from = memoryview(content), first * self._block


def read(open_file: Opener, shard_set: ShardSet, select: tensors.RowChoice | None) -> dict[str, Any]:
    """Its arrays: each whole, or the rows that `select` gives."""
    shapes, files = {name: tuple(shape) for name, shape in shard_set["shapes"].items()}, shard_set["files"]
    chosen = {name: select(name, shape) if select else None for name, shape in shapes.items()}
    pieces: dict[str, list[np.ndarray]] = {name: [] for name in shapes}
    for index, (file, listing) in enumerate(files.items()):
        needs = {}
        for name, shape in shapes.items():
            held, wanted = rows_of(shape[0], index, len(files)), chosen[name]
            wanted = held if wanted is None else wanted
            if rows := range(
                max(wanted.start, held.start) - held.start, min(wanted.stop, held.stop) - held.start
            ):
                needs[name] = (len(held), *shape[1:]), rows
        if needs:
            stream, size = open_file(file)
            with stream:
                for name, piece in _read_rows(_Verified(file, stream, size, listing), size, needs):
                    pieces[name].append(piece)
    arrays: dict[str, Any] = {}
    for name, shape in shapes.items():
        found, wanted = pieces.pop(name) or [np.empty((0, *shape[1:]), np.float32)], chosen[name]
        values = found[0] if len(found) == 1 else np.concatenate(found)
        arrays[name] = values if wanted is None else ArrayShard(values, wanted.start, shape)
    return arrays


def _read_rows(
    stream: Any, size: int, needs: dict[str, tuple[tuple[int, ...], range]]
) -> Iterator[tuple[str, np.ndarray]]:
    """`needs` has the shape that each array must have in this file, and the rows of it to read."""
    layout = tensors.read_layout(stream, size)
    for name in sorted(needs, key=lambda name: layout[name].start):
        (shape, rows), location = needs[name], layout[name]
        if location.shape != shape:
            raise tensors.Mismatch(f"{name} does not have the shape that the manifest gives")
        stream.aim(
            location.start + rows.start * location.row_bytes, location.start + rows.stop * location.row_bytes
        )
        yield name, tensors.read_array(stream, (len(rows), *shape[1:]), location)
