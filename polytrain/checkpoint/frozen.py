"""Frozen weights, which the checkpoints of a run share in one file beside them."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, groupby

import numpy as np

from polytrain.checkpoint import format, tensors
from polytrain.checkpoint.folders import FROZEN
from polytrain.checkpoint.format import Arrays, Chunks
from polytrain.checkpoint.shards import Listing
from polytrain.checkpoint.snapshot import Snapshot
from polytrain.storage.contents import checksum_of
from polytrain.storage.paths import PARTIAL, AnyPath, read_json
from polytrain.utils.sharding import ArrayShard, local_values

_MARK = {"polytrain": "frozen weights"}
_VALUES_AT_ONCE = 2**26

WeightShapes = dict[str, tuple[int, ...]]


@dataclass
class SharingSnapshot(Snapshot):
    """Its `weights` lack the frozen ones. Only a folder of checkpoints can hold it."""

    file: str
    frozen: Arrays | None
    """None if the folder has that file already."""
    shapes: WeightShapes
    """Those of the whole weights, of which `frozen` may hold one process's rows."""


class FrozenFiles:
    """Those in one folder of checkpoints. A file is named after its content."""

    def __init__(self, root: AnyPath) -> None:
        self.root = root

    def sharing(
        self, snapshot: Snapshot, shapes: WeightShapes, read: Callable[[list[str]], Arrays], shard: int
    ) -> Snapshot:
        """Anything may have changed a frozen weight, so each save reads them all, a few at a time."""

        def weights() -> Iterator[tuple[str, np.ndarray]]:
            ends = dict(zip(shapes, accumulate(map(math.prod, shapes.values())), strict=True))
            for _, names in groupby(shapes, lambda name: ends[name] // _VALUES_AT_ONCE):
                yield from read(list(names)).items()

        digest = checksum_of(json.dumps([_described(name, array, shard) for name, array in weights()]).encode())
        file, frozen = f"frozen-{digest[:16]}.safetensors", None
        if self._listing(file) is None:
            frozen = {name: tensors.narrowed(local_values(array)) for name, array in weights()}
        return SharingSnapshot(**vars(snapshot), file=file, frozen=frozen, shapes=shapes)

    def store(
        self, snapshot: SharingSnapshot, listed: Callable[[Chunks, Listing], Chunks] = format.hashed
    ) -> dict[str, Listing]:
        """Write the file unless it is there, and give the entry by which a manifest names it."""
        if (listing := self._listing(snapshot.file)) is None:
            if snapshot.frozen is None:
                raise OSError(f"{snapshot.file} was removed meanwhile")
            with (self.root / snapshot.file).replacing() as stream:
                stream.writelines(listed(tensors.to_chunks(snapshot.frozen, _MARK), listing := {}))
        return {snapshot.file: listing}

    def _listing(self, name: str) -> Listing | None:
        file = self.root / name
        listing = next((needs[name] for needs in self._needs() if needs and name in needs), None)
        return listing if listing and file.is_file() and file.size() == listing["bytes"] else None

    def _needs(self) -> list[dict[str, Listing] | None]:
        """Those of every checkpoint here, whatever it is called. None stands for a manifest that cannot be read."""
        files = (
            self.root / name / format.MANIFEST for name in self.root.names() if not (self.root / name).is_file()
        )
        manifests = (read_json(file) for file in files if file.is_file())
        found = (manifest.get("needs", {}) if isinstance(manifest, dict) else None for manifest in manifests)
        return [needs if isinstance(needs, dict) else None for needs in found]

    def remove_unneeded(self) -> None:
        """Only the run that holds the folder may call this, and not during a save."""
        names = {name for name in self.root.names() if FROZEN.fullmatch(name.removeprefix(PARTIAL))}
        for needs in self._needs() if names else ():
            names = set() if needs is None else names - needs.keys()
        for file in (self.root / name for name in names):
            with suppress(OSError, ValueError):
                if not file.is_link() and (file.name.startswith(PARTIAL) or _is_marked(file)):
                    file.remove()


def _described(name: str, array: np.ndarray | ArrayShard, shard: int) -> list[object]:
    import google_crc32c

    values, place = local_values(array), [shard] if isinstance(array, ArrayShard) else []
    return [name, values.dtype.str, values.shape, google_crc32c.value(np.ravel(values).view(np.uint8)), *place]


def _is_marked(file: AnyPath) -> bool:
    with file.streaming() as stream:
        return _MARK.items() <= tensors.read_metadata(stream, file.size()).items()
