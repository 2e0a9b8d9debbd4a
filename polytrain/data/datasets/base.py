"""What the readers share."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from polytrain.data.io.images import image_size, read_image
from polytrain.data.listing.context import DataContext
from polytrain.data.listing.fingerprints import Fingerprint, file_digest
from polytrain.data.samples import Sample


class FolderReader:
    """The samples of one split of a folder."""

    classes: list[str]
    is_split_made = False
    """Whether the files had no split of their own."""

    def __len__(self) -> int:
        raise NotImplementedError

    def __getitem__(self, index: int) -> Sample:
        raise NotImplementedError

    def fingerprint(self, index: int) -> Fingerprint:
        """Returns digests of the sample at `index`, by which a run knows it after its files were renamed."""
        raise NotImplementedError


class ImageReader(FolderReader):
    """The samples of one split, each with a file of its image."""

    paths: Sequence[Path]
    decode: Callable[[Path], np.ndarray] = staticmethod(read_image)
    """Reads an image. A recipe replaces it for images that keep their bands."""
    _groups: Mapping[Path, str | None] = {}

    def __init__(self, context: DataContext) -> None:
        self._cache = context.cache

    def __len__(self) -> int:
        return len(self.paths)

    def image_file(self, index: int) -> Path:
        """Returns the file of the image at `index`."""
        return self.paths[index]

    def image_size(self, index: int) -> tuple[int, int]:
        """Returns the height and width of the image at `index`, without decoding it."""
        return image_size(self.paths[index], self._cache)

    def fingerprint(self, index: int) -> Fingerprint:
        path = self.paths[index]
        return Fingerprint(file_digest(path, self._cache), self._label_digest(index), self._groups.get(path))

    def _label_digest(self, index: int) -> str | None:
        raise NotImplementedError
