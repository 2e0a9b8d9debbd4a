"""Opens a recipe's files under its keys, and keeps an account of them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from polytrain.data.datasets.decoding import VIDEO_SUFFIXES
from polytrain.data.io import files, nifti
from polytrain.data.io.bands import Bands
from polytrain.data.listing import account, choices, index
from polytrain.errors import PolytrainError, warn

_MEDIA = (*files.IMAGE_SUFFIXES, *files.UNREAD_SUFFIXES, *VIDEO_SUFFIXES, *nifti.SUFFIXES)
_LABELS = (*files.LIST_SUFFIXES, ".txt", ".mat", ".names")
_MOST_MEASURED = 200


def _folder(data: Any) -> Path | None:
    with suppress(PolytrainError):
        return None if data.root is None or data.synthetic else files.data_folder(data.root)
    return None


@contextmanager
def reading(data: Any, kept: account.Account | None) -> Iterator[None]:
    """`data` is the recipe's section of keys."""
    labels = [data.labels] if isinstance(data.labels, str) else data.labels or []
    if folder := _folder(data):
        index.open_for(str(folder))
    places = [((folder or Path()) / Path(own).expanduser()).absolute() for own in labels]
    if lost := next((path for path in places if not path.exists()), None):
        raise PolytrainError(
            f"data.labels names {lost}, which does not exist. Give files or folders within the data."
        )
    chosen = choices.Choices(data.repeats == "keep", data.format, places, data.columns or {})
    with choices.using(chosen), account.keeping(kept):
        yield
    index.save()


def report(data: Any, kept: account.Account) -> dict[str, Any]:
    """The layout, and what became of the files. Nothing, for data that polytrain's readers did not open on a disk."""
    if (folder := _folder(data)) is None or kept.layout is None:
        return {}
    roots = [
        folder,
        *(Path(own) for own in [getattr(data, "images", None)] if own and not Path(own).is_relative_to(folder)),
    ]

    def found() -> Iterator[tuple[str, list[str]]]:
        for parent, names in (own for root in roots for own in files.walk(root, with_copies=True)):
            yield parent, sorted(name for name in names if name.lower().endswith(_MEDIA + _LABELS))

    with account.keeping(None):
        return kept.report(folder, found(), _MEDIA)


def settle_pixels(config: Any, samples: Any, may_change: bool) -> None:
    """Decide from the training images whether they keep their bands, and measure them if so."""
    data = config.data
    is_readable = hasattr(samples, "image_file") and len(samples)
    if data.pixels == "bands" and data.mean is None and not is_readable:
        raise PolytrainError(
            "data.pixels=bands needs image files, and one of polytrain's readers. Leave it out."
        )
    if data.pixels == "rgb" or (data.pixels == "auto" and not (is_readable and may_change)):
        data.pixels = "rgb"
        return
    if data.mean is None or data.std is None or data.dtype is None:
        paths = [samples.image_file(at) for at in range(0, len(samples), len(samples) // _MOST_MEASURED + 1)]
        if data.pixels == "auto" and not _are_deep(paths):
            data.pixels, data.dtype = "rgb", "uint8"
            return
        measured = Bands.measured(paths)
        data.dtype, data.mean, data.std = measured.dtype, data.mean or measured.mean, data.std or measured.std
        if data.pixels == "auto":
            warn(
                f"The images have {len(measured.mean)} band(s) of {data.dtype}, which are kept, and standardised by the "
                "training data's data.mean and data.std."
            )
    if len(data.mean) != len(data.std):
        raise PolytrainError(
            "data.mean and data.std differ in length. Give a number for each band, or leave both out."
        )
    data.pixels, config.model.bands = "bands", len(data.mean)


def require_visible(data: Any, paths: Iterable[Path]) -> None:
    """For a run that has chosen RGB by itself. One that was given `data.pixels=rgb` has no `data.dtype`."""
    if getattr(data, "pixels", None) == "rgb" and data.dtype == "uint8":
        for path in paths:
            files.require_visible(path)


def _are_deep(paths: list[Path]) -> bool:
    """A few 16-bit files among photographs are read as photographs."""
    is_any = False
    for path in paths:
        with suppress(PolytrainError):  # reported when it is read as a sample
            if not (is_any := files.is_deep(path)):
                return False
    return is_any
