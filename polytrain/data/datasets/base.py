"""What the readers of files on a disk share."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from polytrain.data.io.images import image_size, read_image
from polytrain.data.listing.context import DataContext
from polytrain.data.listing.fingerprints import SampleDigests, file_digest
from polytrain.data.samples import SampleSet


class FileReader(SampleSet):
    """The samples of one split, with a file for each."""

    paths: Sequence[Path]
    classes: list[str]
    is_split_made = False
    """Whether the files had no split of their own."""
    _groups: Mapping[Path, str | None] = {}

    def __init__(self, context: DataContext) -> None:
        self._cache = context.cache

    def __len__(self) -> int:
        return len(self.paths)

    def fingerprint(self, index: int) -> SampleDigests:
        """Returns digests of the sample at `index`, by which a run knows it after its files were renamed."""
        path = self.paths[index]
        return SampleDigests(file_digest(path, self._cache), self._label_digest(index), self._groups.get(path))

    def _label_digest(self, index: int) -> str | None:
        raise NotImplementedError


class ImageReader(FileReader):
    decode: Callable[[Path], np.ndarray] = staticmethod(read_image)
    """Reads an image. A recipe replaces it for images that keep their bands."""

    def image_file(self, index: int) -> Path:
        """Returns the file of the image at `index`."""
        return self.paths[index]

    def image_size(self, index: int) -> tuple[int, int]:
        """Returns the height and width of the image at `index`, without decoding it."""
        return image_size(self.paths[index], self._cache)
