"""Frozen weights, which the checkpoints of a run share in one file beside them."""

import hashlib
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from polytrain.checkpoint import format, tensors
from polytrain.checkpoint.format import Arrays
from polytrain.checkpoint.snapshot import Snapshot
from polytrain.storage.paths import AnyPath
from polytrain.utils.sharding import ArrayShard, local_values

NAME = re.compile(r"frozen-[0-9a-f]{16}\.safetensors")
_PARTIAL, _MARK = ".partial-", {"polytrain": "frozen weights"}
_MOST_VALUES_AT_ONCE = 2**26


@dataclass
class SharingSnapshot(Snapshot):
    """Its `weights` lack the frozen ones. Only a folder of checkpoints can hold it."""

    file: str
    frozen: Arrays | None
    """None if the folder has that file already."""
    shapes: dict[str, tuple[int, ...]]
    """Those of the whole weights, of which `frozen` may hold one process's rows."""


class FrozenFiles:
    """Those in one folder of checkpoints. A file is named after its content."""

    def __init__(self, root: AnyPath) -> None:
        self.root = root

    def sharing(
        self,
        snapshot: Snapshot,
        shapes: dict[str, tuple[int, ...]],
        read: Callable[[list[str]], Arrays],
        shard: int,
    ) -> Snapshot:
        """Anything may have changed a frozen weight, so each save reads them all, a few at a time."""
        import google_crc32c

        def described(arrays: Arrays) -> list[Any]:
            return [
                [name, own.dtype.str, own.shape, google_crc32c.value(np.ravel(own).view(np.uint8)), *place]
                for name, array in arrays.items()
                for own, place in [(local_values(array), [shard] if isinstance(array, ArrayShard) else [])]
            ]

        sizes = {name: math.prod(shape) for name, shape in shapes.items()}
        contents = [own for names in _grouped(sizes) for own in described(read(names))]
        file, frozen = (
            f"frozen-{hashlib.sha256(json.dumps(contents).encode()).hexdigest()[:16]}.safetensors",
            None,
        )
        if self._listing(file) is None:
            frozen = {
                name: tensors.narrowed(local_values(own))
                for names in _grouped(sizes)
                for name, own in read(names).items()
            }
        return SharingSnapshot(**vars(snapshot), file=file, frozen=frozen, shapes=shapes)

    def store(
        self, snapshot: SharingSnapshot, listed: Callable[..., format.Chunks] = format.hashed
    ) -> dict[str, Any]:
        """Write the file unless it is there, and give the entry by which a manifest names it."""
        if (listing := self._listing(snapshot.file)) is None:
            if snapshot.frozen is None:
                raise OSError(f"{snapshot.file} was removed meanwhile")
            # An object store shows a file only once it is whole.
            file = self.root / (_PARTIAL * self.root.is_local + snapshot.file)
            with file.writing() as stream:
                stream.writelines(listed(tensors.to_chunks(snapshot.frozen, _MARK), listing := {}))
            if self.root.is_local:
                file.move(self.root / snapshot.file)
        return {snapshot.file: listing}

    def _listing(self, name: str) -> dict[str, Any] | None:
        file, listing = self.root / name, self._needed()[0].get(name)
        return listing if listing and file.is_file() and file.size() == listing["bytes"] else None

    def _needed(self) -> tuple[dict[str, Any], bool]:
        """By every checkpoint here, whatever it is called, and whether all their manifests could be read."""
        needed: dict[str, Any] = {}
        is_sure = True
        for name in self.root.names():
            if not (self.root / name).is_file() and (manifest := self.root / name / format.MANIFEST).is_file():
                try:
                    needed |= json.loads(manifest.read()).get("needs", {})
                except (OSError, ValueError, TypeError, AttributeError, RecursionError):
                    is_sure = False
        return needed, is_sure

    def names(self) -> list[str]:
        return [name for name in self.root.names() if NAME.fullmatch(name.removeprefix(_PARTIAL))]

    def remove_unneeded(self) -> None:
        """Only the run that holds the folder may call this, and not during a save."""
        if not (names := self.names()):
            return
        needed, is_sure = self._needed()
        for file in (self.root / name for name in names if name not in needed and is_sure):
            with suppress(OSError):
                if not file.is_link() and (file.name.startswith(_PARTIAL) or _is_own(file)):
                    file.remove()


def _is_own(file: AnyPath) -> bool:
    with suppress(ValueError), file.streaming() as stream:
        return _MARK.items() <= tensors.read_metadata(stream, file.size()).items()
    return False


def _grouped(sizes: Mapping[str, int]) -> Iterator[list[str]]:
    group: list[str] = []
    total = 0
    for name, size in sizes.items():
        if group and total + size > _MOST_VALUES_AT_ONCE:
            yield group
            group, total = [], 0
        group, total = [*group, name], total + size
    yield group
