"""Opens a recipe's files under its `data` keys, and says what became of them."""

import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Protocol, TypeVar, cast

from polytrain.data.datasets.base import ImageReader
from polytrain.data.datasets.decoding import VIDEO_SUFFIXES
from polytrain.data.io import images, nifti
from polytrain.data.io.bands import Bands
from polytrain.data.io.cache import FileCache
from polytrain.data.io.tables import Headings
from polytrain.data.listing import folders, usage
from polytrain.data.listing.context import DataContext, FaultHandler, ignore_fault, raise_fault
from polytrain.data.samples import SampleSet
from polytrain.errors import PolytrainError, warn
from polytrain.families.common.config import Config, DataKeys, ImageConfig, ImageKeys

_MEDIA = (*images.IMAGE_SUFFIXES, *images.UNREAD_SUFFIXES, *VIDEO_SUFFIXES, *nifti.SUFFIXES)
_REPORTED = (*_MEDIA, *folders.LIST_SUFFIXES, ".txt", ".mat", ".names")
_MOST_MEASURED = 200

T = TypeVar("T")


class DataOwner(Protocol):
    config: Config
    workers: int
    dataset: Callable[[str], SampleSet]


class RecipeFiles:
    def __init__(self, owner: DataOwner) -> None:
        self._owner, self._data, self._usage = owner, owner.config.data, usage.FileUsage()
        self.on_fault: FaultHandler = raise_fault
        self._opened: dict[str, SampleSet] = {}
        self._active: DataContext | None = None
        """While the recipe's `dataset` runs."""

    @cached_property
    def _cache(self) -> FileCache:
        return FileCache(_folder(self._data))

    def _context(self) -> DataContext:
        data = self._data
        labels = [data.labels] if isinstance(data.labels, str) else data.labels or []
        places = [((_folder(self._data) or Path()) / Path(name).expanduser()).absolute() for name in labels]
        if lost := next((path for path in places if not path.exists()), None):
            raise PolytrainError(f"data.labels names {lost}, which does not exist. Give paths within the data.")
        return DataContext(
            keep_copies=data.repeats == "keep",
            format=data.format,
            labels=places,
            columns=cast(Headings, data.columns or {}),
            report=self.on_fault,
            usage=self._usage,
            cache=self._cache,
        )

    def _open(self, split: str, on_fault: FaultHandler | None = None) -> SampleSet:
        if split not in self._opened:
            context = (outer := self._active) or self._context()
            self._active = replace(context, report=on_fault or context.report)
            try:
                self._opened[split] = self._active.call(partial(self._owner.dataset, split))
            finally:
                self._active = outer
        return self._opened[split]

    def _open_if_possible(self, split: str) -> SampleSet:
        # A recipe's own `dataset` may fail in any way for a split that it does not expect to open.
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            return self._open(split, ignore_fault)
        return ()

    def readers(self, kind: type[T]) -> list[T]:
        """Those of polytrain's readers of this kind that are open."""
        return [samples for samples in self._opened.values() if isinstance(samples, kind)]

    def save_cache(self) -> None:
        self._cache.save()

    def file_report(self) -> usage.UsageReport:
        """The layout, and what became of the files. Nothing, for data that polytrain's readers did not open on a disk."""
        if (folder := _folder(self._data)) is None or self._usage.layout is None:
            return {}
        elsewhere = Path(self._data.folders().get("images", folder))
        found = (
            (parent, sorted(name for name in names if name.lower().endswith(_REPORTED)))
            for root in ([folder] if elsewhere.is_relative_to(folder) else [folder, elsewhere])
            for parent, names in folders.walk(root, DataContext(keep_copies=True))
        )
        return self._usage.report(folder, found, _MEDIA)

    def file_lines(self) -> list[str]:
        return usage.as_lines(self.file_report())

    def read_with(self, bands: Bands) -> None:
        for samples in self._opened.values():
            if isinstance(samples, ImageReader):
                samples.decode = bands

    def require_visible(self, paths: Iterable[Path]) -> None:
        """For a run that has chosen RGB by itself. One that was given `data.pixels=rgb` has no `data.dtype`."""
        if isinstance(data := self._data, ImageKeys) and (data.pixels, data.dtype) == ("rgb", "uint8"):
            for path in paths:
                images.require_visible(path, self._cache)

    def resolve_pixels(self, training: Any, may_change: bool) -> None:
        """Decides from the training images whether they keep their bands, and measures them if so."""
        config = cast(ImageConfig, self._owner.config)
        data, count = config.data, len(training) if hasattr(training, "image_file") else 0
        if data.pixels == "bands" and data.mean is None and not count:
            raise PolytrainError("data.pixels=bands needs one of polytrain's image readers. Leave it out.")
        if data.pixels == "rgb" or (data.pixels == "auto" and not (count and may_change)):
            data.pixels = "rgb"
            return
        if data.mean is None or data.std is None or data.dtype is None:
            paths = [training.image_file(at) for at in range(0, count, count // _MOST_MEASURED + 1)]
            if data.pixels == "auto" and not _are_deep(paths):
                data.pixels, data.dtype = "rgb", "uint8"
                return
            bands = Bands.measured(paths)
            data.mean, data.std = data.mean or list(bands.mean), data.std or list(bands.std)
            data.dtype = bands.dtype
            if data.pixels == "auto":
                warn(
                    f"The images have {len(bands.mean)} band(s) of {data.dtype}, which are kept, and standardised by the "
                    "training data's data.mean and data.std."
                )
        if len(data.mean) != len(data.std):
            raise PolytrainError("data.mean and data.std differ in length. Give a number for each band.")
        data.pixels, config.model.bands = "bands", len(data.mean)


def _folder(data: DataKeys) -> Path | None:
    with suppress(PolytrainError):
        return None if data.root is None or data.synthetic else folders.data_folder(data.root)
    return None


def _are_deep(paths: list[Path]) -> bool:
    """A few 16-bit files among photographs are read as photographs."""
    is_any = False
    for path in paths:
        with suppress(PolytrainError):  # reported when it is read as a sample
            if not (is_any := images.is_deep(path)):
                return False
    return is_any
