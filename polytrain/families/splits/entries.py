"""The samples of a run's splits, by their names and digests."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from polytrain.data.io import files
from polytrain.data.listing import index
from polytrain.data.listing.splits import source_of
from polytrain.data.loading.prefetch import prefetch
from polytrain.families.splits.split_record import Entry

_CHUNK = 256


class Entries:
    """Each `Entry` is made when it is asked for, as a million of them would take half a gigabyte."""

    def __init__(self, datasets: Mapping[str, Any], folders: Sequence[str], workers: int) -> None:
        self._datasets, self._folders = datasets, folders
        self._groups: dict[tuple[str, int], str] = {}
        self._digests = {side: self._read(side, own, workers) for side, own in datasets.items()}
        index.save()

    def _read(self, side: str, samples: Any, workers: int) -> np.ndarray:
        """Each sample's content and label."""
        if not hasattr(samples, "fingerprint"):
            return np.zeros((len(samples), 2), "S1")

        def read(start: int) -> np.ndarray:
            found = {at: samples.fingerprint(at) for at in range(start, min(start + _CHUNK, len(samples)))}
            self._groups.update({(side, at): own.group for at, own in found.items() if own.group})
            return np.array([[(part or "").encode() for part in own[:2]] for own in found.values()])

        return np.concatenate(
            [np.zeros((0, 2), "S1"), *prefetch(read, range(0, len(samples), _CHUNK), workers)]
        )

    def names(self, side: str) -> Iterator[str]:
        samples = self._datasets[side]
        paths = getattr(samples, "names", None) or getattr(samples, "paths", None)
        if hasattr(paths, "names"):  # they are relative already
            return (relative(name, ()) for name in paths.names)  # type: ignore[union-attr]
        return (
            relative(str(paths[at]) if paths else f"sample {at}", self._folders) for at in range(len(samples))
        )

    def __iter__(self) -> Iterator[Entry]:
        for side, digests in self._digests.items():
            for at, (name, (content, label)) in enumerate(zip(self.names(side), digests, strict=True)):
                group = self._groups.get((side, at)) or source_of(name)
                yield Entry(name, side, content.decode() or None, label.decode() or None, group)


def folders_of(data: Mapping[str, Any]) -> list[str]:
    """Those that names are relative to, so that the data can be moved."""
    given = [Path(data[key]) for key in ("root", "images", "sbd") if data.get(key)]
    return [
        str(
            files.data_folder(path)
            if path.is_file()
            else path.parent
            if path.suffix.lower() in files.LIST_SUFFIXES
            else path
        )
        for path in given
    ]


def relative(name: str, folders: Sequence[str]) -> str:
    """The same in every locale."""
    inner = next((name.removeprefix(f"{own}/") for own in folders if name.startswith(f"{own}/")), name)
    return inner.encode(errors="surrogateescape").decode(errors="surrogateescape")
