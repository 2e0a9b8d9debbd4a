"""The files of a checkpoint, wherever they are kept. See docs/guides/checkpoints.md."""

import hashlib
import json
from collections.abc import Callable, Iterable
from functools import partial
from typing import IO, Any, TypeVar

import numpy as np

from polytrain.checkpoint import shards, tensors
from polytrain.checkpoint.shards import Listing, Opener, ShardSet
from polytrain.errors import PolytrainError
from polytrain.migration.checkpoints import migrate_checkpoint
from polytrain.storage.values import Json
from polytrain.version import __version__

T = TypeVar("T")

FORMAT = 2
"""The newest that is read. It is written only by a checkpoint that is sharded, or that needs a file beside it."""
MANIFEST = "manifest.json"
_STATE, _WEIGHTS, _TRAINING = "state.json", "weights.safetensors", "training.safetensors"
FILES = (_WEIGHTS, _TRAINING, _STATE, MANIFEST)
WEIGHTS, TRAINING = "weights", "training"
"""The two parts of a checkpoint's arrays."""

PartRows = Callable[[str, str, tuple[int, ...]], range | None]
"""From an array's part, name and shape, the rows of it to read. None stands for the whole array."""
Arrays = dict[str, np.ndarray]
Chunks = Iterable[bytes | memoryview]


class DamagedCheckpoint(PolytrainError):
    """A checkpoint is not as it was written. A resume warns of it, and takes the checkpoint before it."""


def hashed(chunks: Chunks, listing: Listing) -> Chunks:
    """Once they are all taken, `listing` is filled in."""
    digest, size = hashlib.sha256(), 0
    for chunk in chunks:
        digest.update(chunk)
        size += len(chunk)
        yield chunk
    listing |= {"bytes": size, "sha256": digest.hexdigest()}


def write(
    write_file: Callable[[str, Chunks], None],
    state: dict[str, Json],
    weights: Arrays,
    training: Arrays,
    needs: dict[str, Listing] | None = None,
    sharded: list[ShardSet] | None = None,
) -> None:
    """The manifest is written last. `needs` lists the files beside the checkpoint, and `sharded` the sets of shards."""
    files: dict[str, Listing] = {}
    for name, chunks in (
        (_WEIGHTS, tensors.to_chunks(weights)),
        (_TRAINING, tensors.to_chunks(training)),
        (_STATE, [json.dumps(state, indent=1, allow_nan=False).encode()]),
    ):
        write_file(name, hashed(chunks, files.setdefault(name, {})))
    manifest = {"format": 1, "polytrain": __version__, "files": files}
    manifest |= {"format": 2, "needs": needs} if needs else {}
    manifest |= {"format": 2, "sharded": sharded} if sharded else {}
    write_file(MANIFEST, [json.dumps(manifest, indent=1).encode()])


def read(
    open_file: Opener, label: str, with_training: bool = True, select: PartRows | None = None
) -> tuple[int, dict[str, Json], Arrays, Arrays]:
    """The fields of a snapshot. `label` names the checkpoint in errors."""
    try:
        with open_file(MANIFEST)[0] as stream:
            manifest = json.loads(stream.read())
        if manifest["format"] > FORMAT:
            raise PolytrainError(
                f"{label} has the checkpoint format {manifest['format']}, and polytrain {__version__} reads formats "
                f"up to {FORMAT}. Upgrade polytrain to {manifest.get('polytrain', 'a later version')}."
            )
        state = _read(open_file, _STATE, manifest["files"], lambda stream, size: json.loads(stream.read(size)))
        weights = _read_part(open_file, manifest, WEIGHTS, select)
        training = _read_part(open_file, manifest, TRAINING, select) if with_training else {}
        migrate_checkpoint(state, weights, manifest["polytrain"])
        return state["step"], state, weights, training
    except FileNotFoundError as error:
        raise DamagedCheckpoint(f"{label} is damaged: {error} is missing.") from None
    except (ValueError, LookupError, TypeError, AttributeError, ZeroDivisionError, RecursionError) as error:
        cause = error if isinstance(error, tensors.Mismatch) else f"its files cannot be parsed ({error!r})"
        raise DamagedCheckpoint(f"{label} is damaged: {cause}.") from None


def _read_part(open_file: Opener, manifest: dict[str, Json], part: str, select: PartRows | None) -> Arrays:
    select_rows = select and partial(select, part)
    parse = partial(tensors.read, select=select_rows)
    arrays = _read(open_file, f"{part}.safetensors", manifest["files"], parse)
    if manifest["format"] == 1:
        return arrays
    sets, needs = manifest.get("sharded", []), manifest.get("needs", {})
    if not sets and not needs:
        raise ValueError("its manifest lists neither shards nor other files")
    for name in needs if part == WEIGHTS and not sets else ():
        arrays |= _read(open_file, name, needs, parse)
    for listed in sets:
        if listed["part"] == part:
            arrays |= shards.read(open_file, listed, select_rows)
    return arrays


class _Hashing:
    """A stream that hashes what is read from it."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self.digest = stream, hashlib.sha256()

    def read(self, count: int) -> bytes:
        self.digest.update(content := self._stream.read(count))
        return content

    def seek(self, count: int, whence: int) -> None:
        """Forward only, through what the hash must cover."""
        for start in range(0, count, 2**20):
            self.read(min(2**20, count - start))


def _read(open_file: Opener, name: str, files: dict[str, Listing], parse: Callable[[Any, int], T]) -> T:
    listed = files[name]
    stream, size = open_file(name)
    with stream:
        hashing = _Hashing(stream)
        try:
            content = parse(hashing, size)
        except ValueError as error:
            raise tensors.Mismatch(f"{name} does not match its checksum ({error})") from None
    if hashing.digest.hexdigest() != listed["sha256"]:
        raise tensors.Mismatch(f"{name} does not match its checksum")
    return content
