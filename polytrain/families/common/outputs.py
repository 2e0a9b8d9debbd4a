"""Keeps a run's folder, and the files that commands write beside it, from taking the place of data."""

from pathlib import Path

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from polytrain.data.datasets.decoding import VIDEO_SUFFIXES
from polytrain.data.io import nifti
from polytrain.data.io.images import IMAGE_SUFFIXES
from polytrain.data.listing.folders import SHEET_MAKER, data_files, is_sheet
from polytrain.errors import PolytrainError
from polytrain.families.common.config import DataKeys
from polytrain.migration.folders import is_unmarked_sheet
from polytrain.storage.contents import is_run
from polytrain.storage.paths import AnyPath

_DATA_SUFFIXES = (
    *IMAGE_SUFFIXES, *VIDEO_SUFFIXES, *nifti.SUFFIXES,
    ".tfrecord", ".tfrecords", ".mat", ".xml", ".json", ".csv", ".tsv", ".txt",
)  # fmt: skip


def require_no_data_in(out: str, data: DataKeys) -> None:
    """Readers pass over a run's folder, so one that holds samples would take them out of the data."""
    run = AnyPath.of(out)
    if is_run(run):
        return
    for given in data.folders().values():
        root = AnyPath.of(given)
        if root.is_local and root.is_file():
            root = AnyPath.of(Path(root.path).resolve().parent)
        if run.is_inside(root) and (found := next(filter(_may_be_data, data_files(run)), None)):
            raise PolytrainError(
                f"--out is {out}, which is part of the data: it holds {found}. Give the run a folder of its own, such "
                "as runs/first."
            )


def _may_be_data(name: str) -> bool:
    """A shell may already have made the file that the command's output goes to."""
    is_log = name.endswith(".txt") and "/" not in name and any(word in name for word in ("log", "out", "err"))
    return name.lower().endswith(_DATA_SUFFIXES) and not is_log


def require_free_for_sheet(path: Path, way_out: str) -> None:
    if path.is_file() and not (is_sheet(path) or is_unmarked_sheet(path)):
        raise PolytrainError(f"The sheet of samples would replace {path}, which is no earlier sheet. {way_out}")


def save_sheet(path: Path, picture: np.ndarray) -> None:
    notes = PngInfo()
    notes.add_text("Software", SHEET_MAKER)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(path, compress_level=3, pnginfo=notes, comment=SHEET_MAKER)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise PolytrainError(f"Cannot write {path}: {cause}. Choose another path.") from None
